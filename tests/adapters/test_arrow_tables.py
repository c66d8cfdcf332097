"""Tables, list columns and nulls, with Arrow alone. tests/api/values has the other libraries."""

from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorway as tw
from tensorway.core.exchange import tables


@pytest.mark.parametrize("make", [pa.table, pa.record_batch])
def test_a_table_is_rows_by_columns_in_one_copy(make):
    table = make({"a": [1.0, 2.0, 3.0], "b": [4.0, 5.0, 6.0]})
    with tw.trace_copies() as copies:
        tensor = tw.convert(table, "torch")
    assert tensor.tolist() == [[1, 4], [2, 5], [3, 6]]
    assert [each.nbytes for each in copies] == [48] == [tw.explain(table, "torch").nbytes]
    assert tw.convert([table], "torch")[0] is table
    with tw.no_copies(), pytest.raises(tw.CopyRequiredError, match="columns are gathered"):
        tw.convert(table, "numpy")


def test_mixed_dtypes_need_a_dtype_and_are_cast_in_the_same_copy():
    table = pa.table({"age": [30, 40], "rich": [True, False], "score": [1e9, -0.5]})
    with pytest.raises(tw.UnsupportedError, match=r"'age' is int64, 'rich' is bool.*Pass dtype="):
        tw.as_tensor(table)
    with tw.no_copies(), tw.trace_copies() as copies:
        assert tw.convert(table, "numpy", dtype="int8").tolist() == [[30, 1, 127], [40, 0, 0]]
    assert len(copies) == 1


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(0, 70_000), max_size=4), min_size=1, max_size=3), st.booleans())
def test_columns_may_be_cut_into_chunks_anywhere(cuts, has_nulls):
    values = np.arange(70_000 * len(cuts), dtype=np.float64).reshape(-1, len(cuts))
    nulls = has_nulls & (values % 7 == 0)
    columns = {}
    for index, at in enumerate(cuts):
        column, ends = pa.array(values[:, index], mask=nulls[:, index]), [0, *sorted(at), 70_000]
        columns[str(index)] = pa.chunked_array(column[a:b] for a, b in zip(ends, ends[1:]))  # noqa: B905, RUF007
    for target in ("numpy", "ort"):  # by columns, and by rows
        with tw.trace_copies() as copies, patch.object(tables, "_BLOCK_BYTES", 1 << 16):
            found = tw.convert(pa.table(columns), target, nulls=-1)
        assert np.array_equal(tw.convert(found, "numpy"), np.where(nulls, -1, values))
        assert [each.nbytes for each in copies] == [values.nbytes]


@pytest.mark.parametrize("rows", [0, 2])
def test_a_table_may_be_empty(rows):
    table = pa.table({"a": pa.array([1] * rows, pa.int8())})
    assert tw.as_tensor(table).shape == (rows, 1)
    assert tw.as_tensor(table.select([]), dtype="int8").shape == (rows, 0)


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
def test_lists_of_one_length_are_shared_as_rank_2(kind):
    values = np.arange(12, dtype=np.float32)
    lists = pa.ListArray.from_arrays([0, 2, 4, 7, 10, 12], values).cast(kind(pa.float32()))[2:4]
    shared = tw.convert(lists, "numpy", copy=False)
    values += 1
    assert shared.tolist() == [[5, 6, 7], [8, 9, 10]]


def test_lists_nest_and_may_lie_in_chunks():
    rows = np.arange(24).reshape(4, 2, 3).tolist()
    assert tw.as_tensor(pa.chunked_array([rows[:1], rows[1:]])).tolist() == rows
    assert tw.as_tensor(pa.array(rows, pa.list_(pa.list_(pa.int8()), 2))[1:]).tolist() == rows[1:]
    assert tw.as_tensor(pa.array([[], []], pa.list_(pa.int8()))).shape == (2, 0)
    with pytest.raises(tw.UnsupportedError, match="ragged"):
        tw.as_tensor(pa.chunked_array([[[1]], [[1, 2]]]))


def test_in_a_container_a_list_column_is_converted_if_it_can_be():
    even, ragged, holed = (pa.chunked_array([rows]) for rows in ([[1], [2]], [[1], []], [[1], None]))
    found = tw.convert([even, ragged, holed], "numpy")
    assert found[0].tolist() == [[1], [2]]
    assert found[1] is ragged
    assert found[2] is holed


@pytest.mark.parametrize(
    ("value", "filled"),
    [
        (pa.array([1, None, 3])[1:], [9, 3]),
        (pa.chunked_array([[None, 2], [3, None]]), [9, 2, 3, 9]),
        (pa.array([[1, None], None, [5, 6]]), [[1, 9], [9, 9], [5, 6]]),
        (pa.array([[0, 0], None, [None, 6]], pa.list_(pa.int8(), 2))[1:], [[9, 9], [9, 6]]),
        (pa.array([[[1], None], None]), [[[1], [9]], [[9], [9]]]),
        (pa.table({"a": [1, None], "b": [None, 4]}), [[1, 9], [9, 4]]),
    ],
)
def test_nulls_are_refused_unless_a_number_fills_them(value, filled):
    with pytest.raises(tw.UnsupportedError, match="null"):
        tw.convert(value, "numpy")
    with tw.trace_copies() as copies:
        assert tw.convert(value, "torch", nulls=9).tolist() == filled
    assert len(copies) == 1
    assert tw.explain(value, "torch", nulls=9).copies


def test_a_filler_must_fit_the_dtype():
    column = pa.array([1, None], pa.uint8())
    for nulls in ("nan", -1, 0.5, 256):
        with pytest.raises(tw.OutOfRangeError, match=r"uint8 cannot hold.*dtype="):
            tw.as_tensor(column, nulls=nulls)
    assert np.array_equal(tw.convert(column, "numpy", "float16", nulls="nan"), [1, np.nan], equal_nan=True)
    assert tw.as_tensor(pa.array([True, None]), nulls=False).tolist() == [True, False]
    assert tw.as_tensor(pa.array([None], pa.int64()), nulls=2**63 - 1).tolist() == [2**63 - 1]
    with pytest.raises(tw.ArgumentError, match="nulls must be"):
        tw.as_tensor(column, nulls="zero")


def test_a_column_without_nulls_is_shared_whatever_nulls_says():
    values = np.arange(3.0)
    found = tw.convert({"a": pa.array(values), "b": values}, "numpy", copy=False, nulls=0)
    assert np.shares_memory(found["a"], values)
    assert found["b"] is values


def test_a_stream_is_not_used_up():
    reader = pa.table({"a": [1]}).to_reader()
    with pytest.raises(tw.UnsupportedError, match="Collect it first"):
        tw.explain(reader, "numpy")
    assert len(reader.read_all()) == 1
