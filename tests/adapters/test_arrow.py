import datetime
import decimal
import itertools
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import tensorway as tw
from tensorway.testing import CHECKS, check_backend

from support.agreement import converted
from support.arrow_values import DTYPES, address, make, read
from support.frameworks import assert_same, poke_at, sample

LINE = np.arange(120, dtype=np.int32)


def lists(values, size):
    return pa.FixedSizeListArray.from_arrays(values, size)


def tensors(flat, shape, permutation=None):
    kind = pa.fixed_shape_tensor(flat.type, shape, permutation=permutation)
    return kind.wrap_array(lists(flat, int(np.prod(shape))))


def tampered(array, **changes):
    """The array as pickle rebuilds it, which is without checks, with some of its fields changed."""
    restore, (data,) = array.__reduce__()
    fields = dict(zip(("type", "length", "nulls", "offset", "buffers", "children", "_"), data, strict=True))
    return restore(tuple((fields | changes).values()))


@pytest.mark.parametrize("check", CHECKS)
def test_conformance(check):
    check_backend("arrow", check, read=read)


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 4)])
@pytest.mark.parametrize("name", [name for name in DTYPES if name != "bool"])
def test_numbers_are_shared_both_ways(name, shape):
    array = sample(name, shape)
    theirs = make(array)
    ours, view = converted(array, "arrow"), converted(theirs, "numpy")
    assert ours.equals(theirs)
    array.reshape(-1).view(np.uint8)[0] ^= 1
    poke_at(address(theirs))
    assert_same(read(ours), array)
    assert_same(view, array)


def test_arrow_memory_is_read_only():
    ours = tw.convert(LINE.copy(), "arrow")
    assert not ours.buffers()[1].is_mutable
    for value in (make(LINE), ours, pa.Tensor.from_numpy(LINE.copy())):
        assert not tw.convert(value, "numpy").flags.writeable
        assert tw.from_dlpack(value).buffer.readonly
        assert converted(value, "torch", "read_only").tolist() == LINE.tolist()


def test_read_only_memory_is_shared_with_arrow():
    array = np.frombuffer(LINE.tobytes(), np.int32)
    assert address(converted(array, "arrow")) == array.ctypes.data


def test_offsets_count_at_every_level():
    inner = lists(pa.array(LINE).slice(4, 112), 2).slice(2, 54)
    wanted = LINE[4:116].reshape(-1, 2)[2:].reshape(-1, 3, 2)[5:9]
    view = converted(lists(inner, 3).slice(5, 4), "numpy")
    assert_same(view, wanted)
    assert view.ctypes.data == wanted.ctypes.data


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_permutation_has_the_meaning_that_the_format_gives_it(order):
    value = tensors(pa.array(LINE), (2, 3, 4), order).slice(1, 3)
    wanted = LINE.reshape(5, 2, 3, 4)[1:4].transpose(0, *(axis + 1 for axis in order))
    view = converted(value, "numpy")
    assert_same(view, wanted)
    assert view.ctypes.data == wanted.ctypes.data
    assert_same(converted(value[1], "numpy"), wanted[1])
    assert_same(converted(pa.chunked_array([value[:1], value[1:]]), "numpy", "chunked"), wanted)
    assert_same(read(tw.cast(value, "int64")), wanted.astype(np.int64))
    assert_same(read(tw.convert(value, "arrow", copy=True)), wanted)
    assert_same(read(tw.convert(tw.as_tensor(value), "arrow")), wanted)
    assert_same(read(tw.reshape(value, (3, -1))), wanted.reshape(3, -1))


def test_lists_and_tensors_nest_in_each_other():
    value = lists(tensors(lists(pa.array(LINE), 2), (2, 3), (1, 0)), 5)
    assert_same(converted(value, "numpy"), LINE.reshape(2, 5, 2, 3, 2).swapaxes(2, 3))


def test_an_arrow_value_converts_to_itself():
    line = pa.array(LINE)
    values = [
        line,
        lists(line, 4),
        tensors(line, (2, 3, 4), (2, 0, 1)),
        tensors(line, (2, 3))[0],
        pa.chunked_array([line]),
        pa.chunked_array([line, line]),
        pa.array([True, False]),
        pa.Array.from_buffers(pa.int32(), 4, [None, line.buffers()[1].slice(1)]),
        pa.Tensor.from_numpy(LINE.reshape(10, 12).T),
    ]
    for value in values:
        assert converted(value, "arrow") is value


def test_unaligned_arrow_memory_is_copied_for_a_framework_that_needs_alignment():
    value = pa.Array.from_buffers(pa.int32(), 120, [None, pa.py_buffer(b"." + LINE.tobytes()).slice(1)])
    assert converted(value, "torch", "unaligned", "read_only").tolist() == LINE.tolist()


def test_casts_and_reshapes_give_arrow_arrays():
    column = pa.chunked_array([[1.5, -2.5], [300.0, 0.0]])
    assert tw.cast(column, pa.int8()).equals(pa.array([1, -2, 127, 0], pa.int8()))
    assert tw.cast(column, "bool").equals(pa.array([True, True, True, False]))
    assert tw.reshape(column, (2, 2)).equals(make(np.array([[1.5, -2.5], [300, 0]])))


@pytest.mark.parametrize(
    ("value", "count"),
    [
        (pa.array([1, None, None]), "2 null elements"),
        (pa.array([True, None]), "1 null element,"),
        (pa.chunked_array([[None, 1], [None, None, 2]]), "3 null elements"),
        (pa.array([[1, 2], None], pa.list_(pa.int8(), 2)), "1 null list,"),
        (pa.array([[[1], None]], pa.list_(pa.list_(pa.int8(), 1), 2)), "1 null list,"),
        (tensors(pa.array([1, None, 3, None]), (2, 1)), "2 null elements"),
    ],
)
def test_nulls_are_refused_with_their_count(value, count):
    with pytest.raises(tw.UnsupportedError, match=f"{count}.*nulls="):
        tw.convert(value, "numpy")


def test_nulls_outside_the_slice_do_not_matter():
    value = pa.array([None, [1, None], [3, 4], [None, 6]], pa.list_(pa.int8(), 2))
    assert converted(value.slice(2, 1), "numpy").tolist() == [[3, 4]]


def test_one_chunk_is_shared_and_several_are_one_copy():
    line = pa.array(LINE)
    for chunks in ([line], [line[:0], line, line[:0]]):
        assert converted(pa.chunked_array(chunks), "numpy").ctypes.data == LINE.ctypes.data
    column = pa.chunked_array([line[100:], line[:0], line[3:7]])
    assert converted(column, "torch", "chunked").tolist() == [*range(100, 120), 3, 4, 5, 6]


@pytest.mark.parametrize("shape", [(21,), (21, 3), (21, 1, 5)])
def test_bool_is_one_copy_each_way(shape):
    array = sample("bool", shape)
    theirs = make(array)
    assert converted(array, "arrow", "bit_packed").equals(theirs)
    for start in (0, 3, 8, 13):
        assert_same(converted(theirs[start:-1], "numpy", "bit_packed"), array[start:-1])
    assert_same(converted(pa.chunked_array([theirs[:5], theirs[5:]]), "numpy", "chunked"), array)


@pytest.mark.parametrize("name", ["bool", "float32"])
@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (3, 0, 2)])
def test_empties_keep_their_shape_and_are_no_copy(shape, name):
    array = np.empty(shape, name)
    theirs = make(array)
    assert converted(array, "arrow").equals(theirs)
    assert_same(converted(theirs, "numpy"), array)
    assert_same(converted(pa.chunked_array([], theirs.type), "numpy"), array[:0])


def test_what_arrow_has_no_form_for_is_refused():
    cases = [
        (np.array(1.0), r"rank 0.*\(1,\)"),
        (np.ones(2, np.complex64), "complex64"),
        (sample("bfloat16", 2), "bfloat16"),
        (np.empty((0, 2**16, 2**16), np.int8), "at most 2147483647"),
    ]
    for array, words in cases:
        with pytest.raises(tw.UnsupportedError, match=words):
            tw.convert(array, "arrow")


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (pa.array(["a"]), "text"),
        (pa.chunked_array([["a"]]), "text"),
        (lists(pa.array(["a"]), 1), "text"),
        (pa.array([[1], [2, 3]]), "1 to 2 items"),
        (pa.array([[1], [2]], pa.list_view(pa.int8())), r"list_\(type, size\)"),
        (pa.array([1, 1]).dictionary_encode(), "dictionary_decode"),
        (pc.run_end_encode(pa.array([1, 1])), "run_end_decode"),
        (pa.array([decimal.Decimal(1)]), "float64"),
        (pa.array([datetime.datetime(2020, 1, 1)]), "integer"),
        (pa.array([datetime.date(2020, 1, 1)]), "integer"),
        (pa.array([datetime.timedelta(1)]), "integer"),
        (pa.array([{"a": 1}]), "field"),
        (pa.opaque(pa.int8(), "name", "maker").wrap_array(pa.array([1], pa.int8())), "storage"),
        (pa.array([b"a"]), "takes numbers"),
        (pa.nulls(2), "takes numbers"),
        (pa.scalar(None, pa.fixed_shape_tensor(pa.int8(), [2])), "is_valid"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_other_types_are_refused_with_the_fix(value, advice):
    with pytest.raises(tw.UnsupportedError, match=advice):
        tw.convert(value, "numpy")


def test_scalars_and_types_are_refused_alone_and_left_alone_in_a_container():
    for value in (pa.scalar(1), pa.float32()):
        assert tw.convert([value], "numpy")[0] is value
        with pytest.raises(tw.UnsupportedError, match="not a tensor"):
            tw.convert(value, "numpy")


def test_a_pyarrow_tensor_is_shared_with_its_strides():
    array = LINE.copy().reshape(10, 12)[:, ::2]
    view = converted(pa.Tensor.from_numpy(array), "numpy")
    array += 1
    assert_same(view, array)


def test_a_pyarrow_buffer_is_a_plain_buffer():
    buffer = pa.allocate_buffer(4)
    converted(buffer, "numpy")[:] = 7
    assert buffer.to_pybytes() == b"\7\7\7\7"
    assert tw.as_tensor(pa.py_buffer(b"text")).readonly


def test_an_array_that_reaches_past_its_buffers_is_refused():
    line, bits = make(LINE), pa.array([True] * 8)
    nested = lists(line, 4)
    cases = [
        tampered(line, length=10_000),
        tampered(line, offset=10_000),
        tampered(line, offset=-4),
        tampered(line, buffers=[None, None]),
        tampered(line, nulls=-1, buffers=[pa.py_buffer(b"\xff"), line.buffers()[1]]),
        tampered(bits, length=10_000),
        tampered(bits, offset=-4),
        tampered(nested, length=31),
        tampered(nested, offset=1),
    ]
    for index in range(len(cases)):  # a failure's report must not print them
        with pytest.raises(tw.ExchangeError, match="malformed"):
            tw.convert(cases[index], "numpy")


def test_a_view_keeps_arrow_memory_until_it_is_dropped():
    before = pa.total_allocated_bytes()
    view = tw.convert(make(LINE.reshape(10, 12)), "numpy")
    assert pa.total_allocated_bytes() > before
    del view
    assert pa.total_allocated_bytes() == before


@pytest.mark.parametrize("shape", [(120,), (10, 12)])
def test_round_trips_build_no_chain_of_owners(shape):
    array = LINE.reshape(shape).copy()
    alive = weakref.ref(array)
    first = tw.as_tensor(tw.convert(array, "arrow"))
    second = tw.as_tensor(tw.convert(tw.convert(first, "numpy"), "arrow"))
    assert second.buffer is first.buffer
    del array, first, second
    assert alive() is None


def test_arrow_types_resolve():
    assert [str(tw.dtype(pa.from_numpy_dtype(name))) for name in DTYPES] == DTYPES
    with pytest.raises(tw.UnsupportedError):
        tw.dtype(pa.string())
