"""Tables as a model's inputs, against scikit-learn's own predictions."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import tensorway as tw

from support import models

KINDS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "table": lambda frame: pa.concat_tables([pa.table(frame[:7]), pa.table(frame[7:])]),
    "batch": pa.RecordBatch.from_pandas,
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture(scope="module")
def flowers():
    rows, species = load_iris(return_X_y=True, as_frame=True)
    rows = rows.astype(np.float32)
    rows["2nd garden"] = np.array(["north", "süd", ""])[np.arange(150) % 3]
    rows["stems"] = np.arange(150) % 5
    columns = make_column_transformer((StandardScaler(), [0, 1, 2, 3]), (OneHotEncoder(), [4, 5]))
    pipeline = make_pipeline(columns, LogisticRegression()).fit(rows, species)
    return rows, pipeline, to_onnx(pipeline, rows[:1])


@each_kind
@pytest.mark.parametrize("text", [str, object, "category"])
def test_columns_go_to_the_inputs_of_their_names(flowers, kind, text):
    rows, pipeline, proto = flowers
    shuffled = rows.astype({"2nd garden": text}).assign(other=pd.Timestamp(0)).iloc[:, ::-1]
    labels, probabilities = tw.Model(proto)(kind(shuffled))
    assert labels.tolist() == pipeline.predict(rows).tolist()
    assert np.allclose(pd.DataFrame(probabilities), pipeline.predict_proba(rows), atol=1e-5)


@each_kind
def test_a_missing_column_and_a_missing_string_are_named(flowers, kind):
    rows, _, proto = flowers
    model = tw.Model(proto)
    with pytest.raises(tw.InputError, match=r"no column 'stems'.*'2nd garden'"):
        model(kind(rows.drop(columns="stems")))
    for text in (str, "category"):
        holed = rows.assign(**{"2nd garden": rows["2nd garden"].mask(rows.index == 9).astype(text)})
        with pytest.raises(tw.InputError, match=r"2nd_garden.*index \[9\]"):
            model(kind(holed))
    stems = rows["stems"].to_numpy()[:, None]
    assert np.array_equal(model(kind(rows.drop(columns="stems")), stems=stems)[0], model(rows)[0])


def test_a_column_of_another_dtype_needs_cast_inputs_and_a_name_must_be_unambiguous(flowers):
    rows, pipeline, proto = flowers
    wide = rows.astype({"sepal width (cm)": np.float64})
    with pytest.raises(tw.InputError, match=r"sepal_width.*cast_inputs"):
        tw.Model(proto)(wide)
    assert tw.Model(proto, cast_inputs=True).run(wide)[0].tolist() == pipeline.predict(rows).tolist()
    with pytest.raises(tw.InputError, match="could be any"):
        tw.Model(proto)(rows.assign(**{"2nd-garden": "north"}))


@each_kind
def test_a_model_with_one_matrix_takes_the_table_whole(kind):
    rows, species = load_iris(return_X_y=True, as_frame=True)
    forest = RandomForestClassifier(5, random_state=0).fit(rows.to_numpy(np.float32), species)
    proto = to_onnx(forest, rows.to_numpy(np.float32)[:1])
    with pytest.raises(tw.InputError, match="expected float32, got float64"):
        tw.Model(proto)(kind(rows))
    with tw.trace_copies() as copies:
        labels = tw.Model(proto, cast_inputs=True)(kind(rows))[0]
    assert labels.tolist() == forest.predict(rows.to_numpy()).tolist()
    assert [each.nbytes for each in copies] == [150 * 4 * 4]


@pytest.mark.parametrize("by_name", [False, True])
def test_nulls_reach_an_imputer_as_nan(by_name):
    rows = pd.DataFrame({"a": [1, None, 3, 4], "b": [2, 1, None, 7]}, dtype=np.float32)
    columns = make_column_transformer((SimpleImputer(), [0, 1]))
    pipeline = make_pipeline(columns, LinearRegression()).fit(rows, [1, 2, 3, 4])
    proto = to_onnx(pipeline, rows[:1] if by_name else rows.to_numpy()[:1])
    with pytest.raises(tw.UnsupportedError, match="null"):
        tw.Model(proto)(pl.from_pandas(rows))
    for found in (tw.Model(proto)(rows), tw.Model(proto, nulls="nan")(pl.from_pandas(rows))):
        assert np.allclose(found[0].ravel(), pipeline.predict(rows), atol=1e-5)


def test_a_list_column_is_one_input_and_a_function_gets_the_table_itself():
    table = pl.DataFrame({"id": ["p"], "x": [[-1.0, 2.0]]}, schema_overrides={"x": pl.List(pl.Float32)})
    assert tw.Model(models.unary("Relu", ("n", 2)))(table).y.tolist() == [[0, 2]]
    assert tw.Model(lambda rows: np.array(rows.shape))(table)[0].tolist() == [1, 2]
