import array as stdlib_array
import copy
import ctypes
import mmap
import types

import numpy as np
import pytest

import tensorway as tw

from support.frameworks import DTYPES, assert_same, np_dtype, pack, sample

A = np.arange(24, dtype=np.int16).reshape(2, 3, 4)


def test_a_tensor_describes_its_source():
    source = A[::-1, 1:, ::2]
    tensor = tw.as_tensor(source)
    assert (tensor.shape, tensor.stride, tensor.address) == (source.shape, source.strides, source.ctypes.data)
    assert (tensor.rank, tensor.size, tensor.nbytes, len(tensor), tensor.device_id) == (3, 8, 16, 2, 0)
    assert (tensor.buffer.address, tensor.buffer.size, tensor.buffer.device) == (A.ctypes.data + 8, 38, "cpu")
    assert tensor.info == tw.TensorInfo.create_nd((2, 2, 2), "int16", (-24, 8, 4))
    assert repr(tensor) == "Tensor(shape=(2, 2, 2), dtype=int16, device=cpu, stride=(-24, 8, 4))"


@pytest.mark.parametrize("name", DTYPES)
def test_memory_is_dense_aligned_and_packed_low_bits_first(name):
    values = sample(name, (3, 3))
    tensor = tw.as_tensor(values, copy=True)
    assert bytes(tensor.buffer) == pack(values)
    assert (tensor.address % 64, tensor.nbytes) == (0, len(pack(values)))
    assert (tensor.stride is None) == (tensor.dtype.bits < 8)
    assert_same(np.asarray(tensor), values)
    assert bytes(tw.zeros((3, 3), name).buffer) == bytes(tensor.nbytes)


def test_a_tensor_is_allocated_as_its_info_says():
    tensor = tw.Tensor(tw.TensorInfo.create_nd((2, 3), "float32", (-32, 4)))
    tensor.numpy()[...] = [[1, 2, 3], [4, 5, 6]]
    assert np.frombuffer(tensor.buffer, np.float32)[[0, 8]].tolist() == [4, 1]


def test_an_info_is_an_immutable_value():
    info = tw.TensorInfo.create_nd([2, 3], np.float32, [])
    assert (info.stride, info.nbytes, info.size, info.rank, info.is_contiguous) == ((12, 4), 24, 6, 2, True)
    assert {info: 1}[tw.TensorInfo(info)] == 1
    assert info != tw.TensorInfo.create_nd([2, 3], np.float32, [16, 4])
    with pytest.raises(AttributeError):
        info.shape = (6,)


@pytest.mark.parametrize(
    ("shape", "stride", "words"),
    [
        ((-1,), None, "negative"),
        ((2**31, 2**31), None, "overflow"),
        ((1,) * 65, None, "64"),
        ((2, 3), (4,), "1 strides"),
    ],
)
def test_an_impossible_info_is_refused(shape, stride, words):
    with pytest.raises(tw.ArgumentError, match=words):
        tw.TensorInfo.create_nd(shape, "float32", stride)


def test_rank_64_crosses():
    assert tw.zeros((1,) * 63 + (2,)).numpy().shape == (1,) * 63 + (2,)


def test_tensor_reshape_never_copies():
    tensor = tw.as_tensor(A[:, :, :2])
    assert tensor.reshape((-1, 2)).address == tensor.address
    assert tensor.reshape((-1, 2)).tolist() == A[:, :, :2].reshape(-1, 2).tolist()
    with pytest.raises(tw.CopyRequiredError, match="no view"):
        tensor.reshape(-1)


def test_a_tensor_is_a_buffer_and_an_array():
    source = A.copy()
    tensor = tw.as_tensor(source.T)
    memoryview(tensor)[1, 0, 0] = -1
    np.asarray(tensor)[2, 0, 0] = -2
    assert source[0, 0, :3].tolist() == [0, -1, -2]
    assert not np.shares_memory(np.array(tensor), source)
    assert tensor.__array__(np.float32).dtype == np.float32
    with pytest.raises(tw.ExchangeError, match="bfloat16"):
        memoryview(tw.zeros(2, "bfloat16"))
    with pytest.raises(ValueError, match="unpacked"):
        np.asarray(tw.zeros(2, "int4"), copy=False)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_memory_of_its_own(duplicate):
    twin = duplicate(tw.as_tensor(A.T)).numpy()
    assert_same(twin, A.T)
    assert not np.shares_memory(twin, A)


def test_truth_is_the_one_elements():
    assert (bool(tw.as_tensor([0])), bool(tw.as_tensor(2.5))) == (False, True)
    with pytest.raises(ValueError, match="truth"):
        bool(tw.zeros(2))
    with pytest.raises(TypeError, match="rank 0"):
        len(tw.zeros(()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(4),
        lambda: stdlib_array.array("d", [0, 0]),
        lambda: mmap.mmap(-1, 4),
        lambda: (ctypes.c_int32 * 2)(),
        lambda: memoryview(bytearray(8))[::2],
    ],
)
def test_a_buffer_is_shared(make):
    buffer = make()
    tw.convert(buffer, "torch", copy=False)[1] = 7
    assert buffer[1] == 7


def test_a_buffer_cannot_be_freed_under_a_tensor():
    buffer = bytearray(4)
    tensor = tw.as_tensor(buffer)
    with pytest.raises(BufferError):
        buffer.clear()
    del tensor
    buffer.clear()


def test_bytes_stay_read_only_everywhere():
    tensor = tw.as_tensor(b"abcd")
    assert memoryview(tensor).readonly
    assert memoryview(tensor.buffer).readonly
    assert tensor.reshape((2, 2)).readonly
    with pytest.raises(ValueError, match="WRITEABLE"):
        tensor.numpy().flags.writeable = True


def test_an_array_interface_is_shared():
    source = A.copy()
    holder = types.SimpleNamespace(__array_interface__=source.T.__array_interface__)
    tw.as_tensor(holder, copy=False).numpy()[1, 0, 0] = -1
    assert source[0, 0, 1] == -1


def test_python_values_become_new_tensors():
    assert (tw.as_tensor([[1, 2]]).dtype, tw.as_tensor(1.5).dtype, tw.as_tensor([]).shape) == (
        tw.int64,
        tw.float64,
        (0,),
    )
    assert_same(tw.as_tensor([1, 2], dtype="bf16").numpy(), np.array([1, 2], np_dtype("bfloat16")))
    with pytest.raises(tw.CopyRequiredError, match="Python values"):
        tw.as_tensor([1], copy=False)


class Sparse:
    nnz = 1


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.ma.masked_array([1, 2], [0, 1]), "masked"),
        ([np.ma.masked_array([1, 2], [0, 1])], "masked"),
        (types.SimpleNamespace(__array_interface__={**A.__array_interface__, "mask": A}), "masked"),
        (Sparse(), "sparse"),
        ([[1], [2, 3]], "ragged"),
        (np.array([[1], [2, 3]], object), "ragged"),
        ([2**63 + 1, -1], "neither int64 nor uint64"),
        ([2**64], "neither int64 nor uint64"),
        (np.array(["a"]), "<U1"),
        (np.zeros(2, "datetime64[s]"), "datetime64"),
        (np.zeros(2, "i4,f4"), "field"),
        ("text", "str is not a tensor"),
        (None, "NoneType is not a tensor"),
        ({"x": A}, "dict is not a tensor"),
    ],
)
def test_what_is_not_plain_numbers_is_refused_by_name(value, words):
    with pytest.raises(tw.TensorwayError, match=words):
        tw.as_tensor(value)


def test_a_view_made_read_only_of_shared_memory_stays_so():
    array = tw.zeros(4).numpy()
    array.flags.writeable = False
    assert memoryview(tw.as_tensor(array).buffer).readonly
    assert not tw.convert(tw.convert(array, "ort", will_not_write=True), "numpy").flags.writeable


@pytest.mark.parametrize("keywords", [{"dl_device": 5}, {"max_version": 1}, {"max_version": ("1", "0")}])
def test_malformed_dlpack_keywords_are_named(keywords):
    with pytest.raises(tw.ArgumentError, match=next(iter(keywords))):
        tw.zeros(1).__dlpack__(**keywords)
