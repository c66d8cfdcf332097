import ctypes
import mmap
import pickle
import sys
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
import torch

import tensorway as tw
from tensorway import Requirements, Storage, Tensor, TensorInfo

from support import run_python
from support.frameworks import TYPES, assert_same, read

A = np.arange(6, dtype=np.int16).reshape(2, 3)
DENSE = TensorInfo.create_nd((2, 3), "int16")
PADDED = TensorInfo.create_nd((2, 3), "int16", (16, 2))


def test_the_constructor_shares_copies_or_refuses():
    other = tw.zeros(5)
    assert Tensor(PADDED, A, other).address == other.address
    assert Tensor(array=A).address == Tensor(DENSE, A).address == A.ctypes.data
    assert (Tensor().size, Tensor(PADDED).mem_size) == (0, 32)
    for given in (A, torch.from_numpy(A), A.astype(">i2"), A.tolist()):
        copied = Tensor(PADDED, given)
        assert (copied.info, copied.tolist()) == (PADDED, A.tolist())
    with tw.no_copies(), pytest.raises(tw.CopyRequiredError, match="strides"):
        Tensor(PADDED, A)
    for wrong in (A.T, A.astype(np.uint16)):
        with pytest.raises(tw.ArgumentError, match="differ in"):
            Tensor(DENSE, wrong)
    with pytest.raises(tw.ArgumentError, match="as_tensor"):
        Tensor(A)


def test_sizes_are_counted_in_elements_and_whole_bytes():
    assert [
        (t.size, t.nbytes) for t in (tw.zeros((), "int32"), tw.zeros(3, "int4"), tw.zeros(5, "uint2"))
    ] == [(1, 4), (3, 2), (5, 2)]


@pytest.mark.parametrize(
    "make", [bytearray, Storage, lambda n: mmap.mmap(-1, n), lambda n: np.zeros(n, np.uint8)]
)
def test_an_info_is_laid_on_a_buffer_and_stays_inside_it(make):
    buffer = make(30)
    tensor = Tensor.from_buffer(PADDED, buffer, 8)
    tensor.torch()[1, 2] = 0x0102
    assert (bytes(buffer)[28:], tensor.mem_size) == (b"\x02\x01", 22)
    for offset in (9, -1, 2**62):
        with pytest.raises(tw.OutOfRangeError, match="buffer has 30"):
            Tensor.from_buffer(PADDED, buffer, offset)
    with pytest.raises(tw.OutOfRangeError):
        Tensor.from_buffer(PADDED.replace(stride=(-16, 2)), buffer)


def test_a_part_of_a_tensor_as_a_buffer_is_just_that_part():
    tensor = Tensor.from_buffer(DENSE, tw.zeros(100, "uint8")[:12])
    with pytest.raises(tw.OutOfRangeError):
        tensor.view(PADDED)


@pytest.mark.parametrize("buffer", [[0] * 12, "x" * 12, None, np.zeros(24, np.uint8)[::2]])
def test_what_is_not_a_run_of_bytes_is_refused(buffer):
    with pytest.raises(tw.ArgumentError, match="buffer"):
        Tensor.from_buffer(DENSE, buffer)


def test_shared_memory_stays_open_while_it_is_viewed():
    segment = SharedMemory(create=True, size=12)
    segment.unlink()
    segment.buf[:12] = A.tobytes()
    array = Tensor.from_buffer(DENSE, segment).numpy()
    del segment
    assert_same(array, A)


@pytest.mark.parametrize("target", TYPES)
def test_release_runs_once_after_the_last_view(target):
    memory, released = A.copy(), []
    with Tensor.wrap(memory.ctypes.data, DENSE, release=released.append) as tensor:
        value = tw.convert(tensor[1:], target, copy=False)
    assert (released, read(value).tolist()) == ([], [[3, 4, 5]])
    del value
    assert released == [memory.ctypes.data]


def test_wrap_holds_its_owner_and_takes_a_pointer():
    owner = (ctypes.c_int16 * 6)(*range(6))
    count = sys.getrefcount(owner)
    tensor = Tensor.wrap(ctypes.c_void_p(ctypes.addressof(owner)), DENSE, owner=owner, readonly=True)
    assert (sys.getrefcount(owner), tensor.tolist(), tensor.numpy().flags.writeable) == (
        count + 1,
        A.tolist(),
        False,
    )
    del tensor
    assert sys.getrefcount(owner) == count


@pytest.mark.parametrize("address", [0, -8, 2**64 - 4, 2**64, 1.5, None])
def test_a_refused_address_is_not_released(address):
    released = []
    with pytest.raises(tw.ArgumentError, match="address"):
        Tensor.wrap(address, DENSE, release=released.append)
    assert released == []


def test_a_failing_release_is_reported_and_harms_nothing(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda event: seen.append(event.exc_type))
    Tensor.wrap(A.ctypes.data, DENSE, release=lambda _: 1 / 0).close()
    assert seen == [ZeroDivisionError]


def test_exit_with_wrapped_memory_alive_is_clean():
    code = """
        import numpy as np, tensorway as tw
        a = np.zeros(4)
        kept = tw.Tensor.wrap(a.ctypes.data, tw.as_tensor(a).info, owner=a, release=abs).numpy()
        print("done")
    """
    assert run_python(code) == "done"


def test_device_memory_is_wrapped_and_viewed_but_not_read():
    tensor = Tensor.wrap(4096, PADDED.replace(layout="HW"), device="ascend:1")[1:]
    assert tensor.export_data() == tw.TensorData(4112, (1, 3), (16, 2), tw.int16, "HW", tw.Device("ascend:1"))
    assert (tensor.device_id, tensor.buffer.device) == (1, "ascend:1")
    for touch in (tensor.set_zero, tensor.clone, tensor.to_host, lambda: tensor.copy_to(A[1:].copy())):
        with pytest.raises(tw.DeviceError, match="ascend:1"):
            touch()


def test_requirements_are_met_or_named():
    needs = Requirements(PADDED, alignment=4096)
    assert pickle.loads(pickle.dumps(needs)) == needs
    assert Tensor.from_requirements(needs).address % 4096 == 0
    storage = Storage(33, alignment=4096)
    assert Tensor.from_requirements(needs, storage).address == storage.address
    elsewhere = Tensor.wrap(4096, PADDED, device="cuda").buffer
    for wrong, words in (
        (Storage(31, alignment=4096), "too small"),
        (memoryview(storage)[1:], "aligned"),
        (elsewhere, "cuda"),
    ):
        with pytest.raises(tw.TensorwayError, match=words):
            Tensor.from_requirements(needs, wrong)
    with pytest.raises(tw.ArgumentError, match="power of two"):
        Requirements(PADDED, alignment=48)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: tw.empty(2**57, "uint8"),
        lambda: Storage(2**62),
        lambda: Tensor(TensorInfo.create_nd((1, 2), "uint8", (2**62, 1))),
        lambda: Tensor.create_following(TensorInfo.create_nd(2**57, "uint8")),
        lambda: tw.cast(np.broadcast_to(np.uint8(0), 2**55), "int32"),
    ],
)
def test_an_allocation_that_cannot_be_met_is_a_memory_error(allocate):
    with pytest.raises(MemoryError, match="cannot allocate"):
        allocate()


def test_reused_memory_never_shows_through_zeros_or_padding():
    for make in (
        lambda: tw.zeros(1 << 22, "uint8"),
        lambda: Tensor(TensorInfo.create_nd((1 << 21, 1), "uint8", (2, 1))),
    ):
        tw.empty(1 << 22, "uint8").numpy()[:] = 255
        assert not np.frombuffer(make().buffer, np.uint8).any()


def test_set_shape_stays_in_place_while_there_is_room():
    tensor = tw.zeros((4, 4), "uint8", layout="HW")
    address, earlier = tensor.address, tensor.numpy()
    tensor.set_shape((2, 3))
    assert (tensor.address, tensor.shape, tensor.layout) == (address, (2, 3), "HW")
    tensor.set_shape(16)
    assert (tensor.address, tensor.shape, tensor.layout) == (address, (16,), None)
    tensor.set_shape((5, 5))
    tensor.set_data(range(25))
    assert (tensor.shape, earlier.shape, earlier.any()) == ((5, 5), (4, 4), False)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tw.as_tensor(A), "borrowed"),
        (lambda: Tensor.from_buffer(DENSE, bytearray(12)), "borrowed"),
        (lambda: Tensor(PADDED), "contiguous"),
        (lambda: Tensor(DENSE.replace(quant=tw.Quant([1, 2, 3], axis=1))), "quantized axis"),
        (lambda: Tensor.create_following(DENSE), "header"),
    ],
)
def test_a_refused_set_shape_changes_nothing(make, words):
    tensor = make()
    with pytest.raises(tw.TensorwayError, match=words):
        tensor.set_shape((3, 3, 1))
    assert tensor.shape == (2, 3)


@pytest.mark.parametrize(
    "use",
    [
        *(Tensor.numpy, Tensor.torch, Tensor.clone, Tensor.set_zero, Tensor.__dlpack__, Tensor.__enter__),
        *(len, memoryview, np.asarray, pickle.dumps, tw.as_tensor, tw.zeros(4).copy_to, tw.zeros(4).set_data),
        *(lambda t: t.shape, lambda t: t.address, lambda t: t.info, lambda t: t.buffer, lambda t: t[0]),
        *(
            lambda t: t.reshape(-1),
            lambda t: t.select_batch(0),
            lambda t: t.astype("int8"),
            lambda t: t.set_shape(1),
        ),
        *(lambda t: tw.convert(t, "numpy"), lambda t: tw.cast(t, "int8"), lambda t: Tensor(tensor=t)),
    ],
)
def test_use_after_close_raises(use):
    use(tw.zeros(4))
    tensor = tw.zeros(4)
    twin = Tensor(tensor=tensor)
    tensor.close()
    tensor.close()
    with pytest.raises(tw.ClosedError):
        use(tensor)
    assert (tensor.closed, repr(tensor), twin.tolist()) == (True, "Tensor(closed)", [0] * 4)
