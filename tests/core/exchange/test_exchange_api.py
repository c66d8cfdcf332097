"""DLPack's C exchange API: any producer's, and Tensor's own."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_int64, c_void_p, py_object

import numpy as np
import pytest
import tvm_ffi

import tensorway as tw

from support import capsules
from support.capsules import DLTensor, Producer, Versioned

SetError = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, c_char_p)
Allocate = ctypes.CFUNCTYPE(
    c_int, POINTER(DLTensor), POINTER(POINTER(Versioned)), c_void_p, SetError
)  # no GIL
Export = ctypes.PYFUNCTYPE(c_int, py_object, POINTER(POINTER(Versioned)))
NAME = b"dlpack_exchange_api"


class Table(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("older", c_void_p),
        ("allocate", Allocate),
        ("export", Export),
        ("to_object", c_void_p),
        ("describe", c_void_p),
        ("stream", ctypes.PYFUNCTYPE(c_int, c_int32, c_int32, POINTER(c_void_p))),
    )


OURS = Table.from_address(capsules.pointer(tw.Tensor.__dlpack_c_exchange_api__, NAME))


@Export
def export(producer, out):
    out[0] = ctypes.pointer(capsules.consume(producer.capsule()))
    return 0


TABLES = [Table(major=1, export=export)]
TABLES += [Table(major=2, older=ctypes.addressof(TABLES[0])), Table(major=2)]


def offering(table):
    capsule = capsules.new(ctypes.addressof(table), NAME, None)
    return type("Quick", (Producer,), {"__dlpack_c_exchange_api__": capsule})


@pytest.mark.parametrize(("table", "is_used"), list(zip(TABLES, [True, True, False], strict=True)))
def test_a_producers_table_is_used_if_it_has_our_version(table, is_used):
    producer = offering(table)(np.zeros((2, 3), np.float32))
    shared = tw.convert({"x": producer}, "numpy")["x"]
    shared[1, 2] = 5
    assert (producer.array[1, 2], producer.streams == [], producer.releases) == (5, is_used, 0)
    del shared
    assert producer.releases == producer.exports == 1


def test_the_flags_of_an_export_are_honoured():
    kind, array = offering(TABLES[0]), np.zeros(3, np.float32)
    assert tw.from_dlpack(kind(array, flags=capsules.READ_ONLY)).readonly
    assert [each.kind for each in tw.explain(kind(array, flags=capsules.IS_COPIED), "numpy").reasons] == [
        "producer_copy"
    ]


def test_an_export_that_is_refused_is_released():
    producer = offering(TABLES[0])(np.zeros(3, np.float32), dtype=(2, 24, 1))
    with pytest.raises(tw.UnsupportedError, match="24 bits"):
        tw.as_tensor(producer)
    assert producer.releases == producer.exports == 1


def test_a_subclass_that_overrides_dlpack_is_asked_through_that():
    class Guarded(offering(TABLES[0])):
        def __dlpack__(self, **_):
            raise BufferError("not now")

    with pytest.raises(tw.ExchangeError, match="not now"):
        tw.as_tensor(Guarded(np.zeros(3, np.float32)))


def test_a_device_producer_is_told_our_stream_since_the_table_orders_nothing():
    producer = offering(TABLES[0])(np.zeros(3, np.float32), device=(2, 7), data=4096)
    tensor = tw.as_tensor(producer)
    assert (tensor.device, len(producer.streams)) == ("cuda:7", 1)
    del tensor
    assert producer.releases == producer.exports


def test_a_tensor_goes_through_another_librarys_function_on_the_same_memory():
    array = np.zeros((2, 3), np.float32)
    back = tvm_ffi.get_global_func("testing.echo")(tw.as_tensor(array).permute((1, 0)))
    assert type(back) is tw.Tensor
    back.numpy()[2, 1] = 7
    assert array[1, 2] == 7


def exported(tensor):
    out = POINTER(Versioned)()
    assert OURS.export(tensor, byref(out)) == 0
    return out[0]


def test_our_table_flags_what_it_copies_and_what_is_read_only():
    values = np.arange(3, dtype=np.float32)
    managed = exported(tw.as_tensor(values[::-1]))
    assert (managed.flags, (ctypes.c_float * 3).from_address(managed.tensor.data)[:]) == (
        capsules.IS_COPIED,
        [2, 1, 0],
    )
    capsules.release(managed)
    values.flags.writeable = False
    managed = exported(tw.as_tensor(values))
    assert (managed.flags, managed.tensor.data) == (capsules.READ_ONLY, values.ctypes.data)
    capsules.release(managed)


def test_our_table_raises_what_a_hand_off_raises():
    with tw.no_copies(), pytest.raises(tw.CopyRequiredError, match="negative stride"):
        exported(tw.as_tensor(np.ones(3)[::-1]))
    with tw.zeros(2) as tensor:
        pass
    with pytest.raises(tw.ClosedError):
        exported(tensor)


@pytest.mark.parametrize(
    ("lengths", "bits", "error"), [((2, 3), 16, None), ((2, -3), 16, b"negative"), ((2, 3), 24, b"dtype")]
)
def test_our_table_allocates_without_the_gil(lengths, bits, error):
    out, errors = POINTER(Versioned)(), []
    prototype = DLTensor(None, 1, 0, 2, 2, bits, 1, (c_int64 * 2)(*lengths))
    status = OURS.allocate(prototype, byref(out), None, SetError(lambda _, kind, text: errors.append(text)))
    if error:
        assert (status, error in errors[0]) == (-1, True)
    else:
        assert (status, out[0].tensor.shape[:2], out[0].tensor.strides[:2], out[0].tensor.bits) == (
            0,
            [2, 3],
            [3, 1],
            16,
        )
        capsules.release(out[0])


def test_our_table_names_the_default_stream():
    stream = c_void_p(5)
    assert (OURS.stream(2, 0, byref(stream)), stream.value) == (0, None)
