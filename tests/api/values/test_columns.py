"""The columns and tables of pandas and polars."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import tensorway as tw

from support import run_python

both = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


def test_a_column_is_shared_where_the_target_keeps_it_read_only():
    values = np.arange(4.0)
    for column in (pd.Series(values, copy=False), pl.Series(values)):
        shared = tw.convert(column, "numpy", copy=False)
        values += 1
        assert shared.tolist() == values.tolist()
        assert [reason.kind for reason in tw.explain(column, "torch").reasons] == ["read_only"]


@both
def test_a_table_is_rows_by_columns(library):
    table = library.DataFrame({"a": [1.0, 2.0], "b": [3, 4]})
    with pytest.raises(tw.UnsupportedError, match="dtype="):
        tw.convert(table, "torch")
    with tw.trace_copies() as copies:
        assert tw.convert(table, "ort", dtype="float32").numpy().tolist() == [[1, 3], [2, 4]]
    assert len(copies) == 1


def test_a_pandas_index_is_no_column_and_names_may_repeat():
    table = pd.DataFrame([[1, 2], [3, 4], [5, 6]], columns=["a", "a"], index=[7, 9, 8])
    assert tw.as_tensor(table[::-2]).tolist() == [[5, 6], [1, 2]]


@both
def test_a_column_of_lists_is_rank_2(library):
    for rows in ([[1.0, 2.0], [3.0, 4.0]], [np.array([1.0, 2.0]), np.array([3.0, 4.0])]):
        assert tw.as_tensor(library.Series(rows)).tolist() == [[1, 2], [3, 4]]
    assert tw.explain(library.Series([[1.0], [2.0]]), "numpy").copies == (library is pd)
    with pytest.raises(tw.UnsupportedError, match="ragged"):
        tw.as_tensor(library.Series([[1], [2, 3]]))


@pytest.mark.parametrize(
    "column",
    [
        pl.Series([1, None]),
        pd.Series([1, None], dtype="Int64"),
        pd.Series([1, None], dtype="int64[pyarrow]"),
        pd.Series([1, None], dtype=object),
        pd.array([1, None]),
    ],
)
def test_nulls_are_refused_or_filled(column):
    with pytest.raises(tw.UnsupportedError, match="1 null"):
        tw.as_tensor(column)
    assert tw.as_tensor(column, nulls=0).tolist() == [1, 0]
    assert tw.convert([column], "numpy")[0] is column
    assert tw.convert([column], "numpy", nulls=0)[0].tolist() == [1, 0]


def test_a_nan_in_pandas_stays_unless_a_number_is_to_fill_it():
    column = pd.Series([1.0, None])
    assert np.array_equal(tw.convert(column, "numpy", copy=False), [1, np.nan], equal_nan=True)
    assert tw.as_tensor(column.to_frame(), nulls=0).tolist() == [[1], [0]]
    assert column.isna().sum() == 1


OTHERS = [
    pd.Series(["a"]),
    pd.Series(["a"], dtype=object),
    pd.Series([{"a": 1}, 2]),
    pd.Series(pd.to_datetime(["2020-01-01"])),
    pd.Series(pd.to_datetime(["2020-01-01"], utc=True)),
    pd.Series([1], dtype="category"),
    pd.Series([1.0], dtype="Sparse[float]"),
    pl.Series(["a"]),
    pl.Series(["a"], dtype=pl.Categorical),
    pl.Series([1], dtype=pl.Int128),
    pl.Series([1], dtype=pl.Date),
    pl.Series([object()], dtype=pl.Object),
    pl.Series([{"a": 1}]),
]


@pytest.mark.parametrize("other", OTHERS, ids=lambda each: str(each.dtype))
def test_in_a_container_numbers_are_converted_and_the_rest_is_left_alone(other):
    table = pd.DataFrame({"a": [1.0]})
    found = tw.convert({"a": table["a"], "b": pl.Series([2]), "other": other, "table": table}, "torch")
    assert torch.equal(found["a"], torch.ones(1, dtype=torch.float64))
    assert torch.equal(found["b"], torch.tensor([2]))
    assert found["other"] is other
    assert found["table"] is table
    with pytest.raises(tw.UnsupportedError):
        tw.convert(other, "torch")


def test_a_list_of_columns_does_not_lose_their_nulls():
    assert tw.as_tensor([pl.Series([1]), pd.Series([2])]).tolist() == [[1], [2]]
    with pytest.raises(tw.UnsupportedError, match="null"):
        tw.as_tensor([pl.Series([1, None])])


def test_pandas_needs_no_pyarrow_for_what_numpy_holds():
    code = """
        import sys
        sys.modules["pyarrow"] = None
        import pandas as pd, polars as pl, tensorway as tw
        print(tw.as_tensor(pd.DataFrame({"a": [1], "b": [2]})).tolist())
        try:
            tw.as_tensor(pl.Series([1]))
        except tw.MissingFrameworkError as error:
            print("tensorway[arrow]" in str(error))
    """
    assert run_python(code).split("\n") == ["[[1, 2]]", "True"]


def test_a_nan_is_a_null_for_a_dtype_that_has_none():
    column = pd.Series([1.0, None])
    for value in (column, column.to_frame()):
        with pytest.raises(tw.UnsupportedError, match="1 null"):
            tw.convert(value, "numpy", "int32")
        with pytest.raises(tw.OutOfRangeError, match="int32 cannot hold"):
            tw.convert([column], "numpy", "int32", nulls="nan")
        assert tw.convert(value, "numpy", "int32", nulls=-1).ravel().tolist() == [1, -1]


def test_an_index_or_an_extension_array_is_a_column_too():
    index = pd.Index([2**53 + 1, None], dtype="Int64")
    assert tw.as_tensor(index, nulls=0).tolist() == [2**53 + 1, 0]
    assert tw.convert([index], "numpy", nulls=0)[0] is index
    assert tw.as_tensor(pd.Series([1.0, None]).array, nulls=0).tolist() == [1, 0]
    with pytest.raises(tw.UnsupportedError, match="codes"):
        tw.as_tensor(pd.Categorical([10, 20, None]))


def test_a_strided_nullable_column_is_shared():
    values = np.arange(8)
    column = pd.Series(pd.arrays.IntegerArray(values, np.zeros(8, bool)), copy=False)[::2]
    assert np.shares_memory(tw.convert(column, "numpy", copy=False), values)


def test_objects_may_hold_nan_or_nothing_but_nulls():
    rows = pd.Series([np.array([1.0, np.nan]), np.array([2.0, 3.0])])
    assert np.array_equal(tw.convert(rows, "numpy"), [[1, np.nan], [2, 3]], equal_nan=True)
    assert tw.as_tensor(pd.Series([None, None]), dtype="int8", nulls=3).tolist() == [3, 3]


def test_an_index_that_went_through_arrow_is_still_no_column():
    assert tw.as_tensor(pa.table(pd.DataFrame({"a": [1, 2, 3]}, index=[7, 5, 9]))).tolist() == [[1], [2], [3]]


def test_only_convert_takes_the_columns_in_a_container():
    column, image = pd.Series([1, 2]), np.zeros((1, 2, 2, 3))
    assert tw.convert([image, column], "torch", layout="NHWC->NCHW")[1] is column
    assert tw.compare({"w": image, "s": pd.Series(["a"])}, {"w": image, "s": pd.Series(["a"])}).ok

    class Lookup(torch.nn.Module):
        def forward(self, x, extra):
            return x + extra["ids"].iloc[1]

    assert tw.Model(Lookup())(np.ones(1), {"ids": column})[0].tolist() == [3]


@pytest.mark.filterwarnings("ignore")
def test_a_table_is_converted_under_torch_compile():
    add = torch.compile(lambda x, table: x + tw.convert(table, "torch", nulls=0), backend="eager")
    for first in (1.0, 2.0):
        assert add(torch.ones(1), pl.DataFrame({"a": [first, None]})).tolist() == [[first + 1], [1]]
