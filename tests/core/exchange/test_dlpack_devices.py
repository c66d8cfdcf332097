"""DLPack beyond the CPU: opaque handles, pinned memory, and producers that move their own data."""

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from onnxruntime.capi._pybind_state import OrtValue  # the wrapper has no from_dlpack in 1.22

import tensorway as tw

from support import capsules
from support.capsules import IS_COPIED, LegacyProducer, Producer
from support.frameworks import torch_dtype

HANDLE = 0x10000
OPAQUE = {"opencl": 4, "vulkan": 7, "metal": 8, "webgpu": 15}


def exported(tensor, **options):
    managed = capsules.consume(tensor.__dlpack__(**options))
    facts = managed.tensor.data, managed.tensor.byte_offset, managed.tensor.device_type
    capsules.release(managed)
    return facts


@pytest.mark.parametrize("kind", OPAQUE.values(), ids=OPAQUE)
@pytest.mark.parametrize("handle", [HANDLE, 3])
@pytest.mark.parametrize(
    ("view", "offset"),
    [
        (lambda x: x, 16),
        (lambda x: x[1:, 2], 16 + 20),
        (lambda x: x.reshape(-1)[4:], 16 + 16),
        (lambda x: tw.from_dlpack(x[1].__dlpack__())[1:], 16 + 16),
        (lambda x: tw.Tensor.from_buffer(tw.TensorInfo.create_nd([2], "uint8"), x[1], 3), 16 + 15),
    ],
)
def test_a_handle_and_its_offset_stay_apart(kind, handle, view, offset):
    producer = Producer(np.zeros((2, 3), np.float32), device=(kind, 0), data=handle, byte_offset=16)
    tensor = view(tw.from_dlpack(producer))
    assert exported(tensor) == exported(tensor, max_version=(1, 0)) == (handle, offset, kind)
    assert (tensor.buffer.address, tensor.address - tensor.buffer.address) == (handle, offset)


def test_a_wrapped_handle_is_kept_and_a_pointer_takes_its_offset():
    info = tw.TensorInfo.create_nd([4], "int16")
    assert exported(tw.Tensor.wrap(HANDLE, info, device="metal")[3:]) == (HANDLE, 6, 8)
    assert exported(tw.Tensor.wrap(HANDLE, info, device="cuda:63")[3:]) == (HANDLE + 6, 0, 2)


@pytest.mark.parametrize("fields", [{"strides": (-1,), "byte_offset": 4}, {"byte_offset": 2**64 - 8}])
def test_a_tensor_outside_its_opaque_buffer_is_refused(fields):
    with pytest.raises(tw.ExchangeError, match="outside its buffer"):
        tw.from_dlpack(Producer(np.zeros(3, np.float32), device=(8, 0), data=HANDLE, **fields))


@pytest.mark.parametrize("kind", [3, 11])
def test_pinned_memory_is_the_cpus_unless_a_consumer_asks_for_its_own_type(kind):
    array = tw.zeros(4).numpy()
    tensor = tw.from_dlpack(Producer(array, device=(kind, 0)))
    viewed = np.from_dlpack(tensor)  # read-only in NumPy 2.1
    torch.from_dlpack(tensor)[:2] = torch.tensor([1, 2])
    assert OrtValue.from_dlpack(tensor.__dlpack__()).data_ptr() == array.ctypes.data
    assert jax.dlpack.from_dlpack(tensor).tolist() == viewed.tolist() == array.tolist() == [1, 2, 0, 0]
    assert (tensor.__dlpack_device__(), exported(tensor, dl_device=(kind, 0))[2]) == ((1, 0), kind)


def test_the_exchange_api_gives_pinned_memory_as_the_cpus():
    import tvm_ffi

    tensor = tw.from_dlpack(Producer(np.zeros(4, np.float32), device=(3, 0)))
    assert tvm_ffi.from_dlpack(tensor).__dlpack_device__() == (1, 0)


class Remote(Producer):
    """On a device that nothing here drives. Its copies are dense, however it lies itself."""

    def __init__(self, array):
        strides = [step // 4 for step in array.strides]
        super().__init__(array, strides=strides, device=(8, 0), data=HANDLE, byte_offset=256)

    def __dlpack__(self, *, dl_device=None, copy=None, **rest):
        if dl_device in (None, self.device):
            return super().__dlpack__(**rest)
        if copy is False:
            raise BufferError("it needs a copy")
        return Producer(self.array.copy(), device=dl_device, flags=IS_COPIED).capsule()


VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("array", [VALUES, VALUES.T, VALUES[::-1], VALUES[:, ::2], VALUES[:0]])
@pytest.mark.parametrize("target", ["numpy", "torch", "ort", "jax"])
@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_producer_downloads_itself(array, target, dtype):
    with tw.no_copies(), tw.trace_copies() as trace:
        result = tw.convert(Remote(array), target, dtype, "cpu")
    assert tw.convert(result, "numpy").tolist() == array.tolist()
    assert [each.nbytes for each in trace] == [tw.explain(Remote(array), target, dtype, "cpu").nbytes]


@pytest.mark.parametrize("array", [VALUES, VALUES.T, VALUES[::-1]])
@pytest.mark.parametrize("key", [1, (slice(None), slice(None, None, -2)), slice(0)])
def test_a_view_of_such_a_producer_gives_its_own_elements(array, key):
    view = tw.from_dlpack(Remote(array))[key]
    into = np.empty(view.shape, np.float64)
    view.cast_to(into)
    assert view.to_host().tolist() == into.tolist() == array[key].tolist()


def test_what_a_producers_copy_cannot_give_is_refused():
    with pytest.raises(tw.DeviceError, match="Move the whole tensor"):
        tw.from_dlpack(Remote(VALUES[:, ::2]))[1].to_host()
    tensor = tw.from_dlpack(producer := Remote(VALUES))
    producer.array = VALUES[1:]
    with pytest.raises(tw.ExchangeError, match="changed its shape"):
        tensor.to_host()
    for kind, cause in [(Producer, "it gave a tensor on metal:0"), (LegacyProducer, "unexpected keyword")]:
        with pytest.raises(tw.DeviceError, match=cause):
            tw.from_dlpack(kind(VALUES, device=(8, 0)), device="cpu")


def test_from_dlpack_takes_a_device():
    class NeverShares(Remote):
        def __dlpack__(self, *, dl_device=None, **rest):
            if dl_device is None:
                raise BufferError("its memory has no address")
            return super().__dlpack__(dl_device=dl_device, **rest)

    assert tw.from_dlpack(VALUES, device="cpu", copy=False).address == VALUES.ctypes.data
    assert tw.from_dlpack(VALUES.__dlpack__(), device="cpu", copy=True).address != VALUES.ctypes.data
    assert tw.from_dlpack(Remote(VALUES), device="metal", copy=False).buffer.address == HANDLE
    assert tw.from_dlpack(Remote(VALUES), device="opencl:1").device == "opencl:1"
    for kind in (Remote, NeverShares):
        assert tw.from_dlpack(kind(VALUES), device="cpu").tolist() == VALUES.tolist()
        with pytest.raises(tw.TensorwayError, match="copy"):
            tw.from_dlpack(kind(VALUES), device="cpu", copy=False)


def test_a_device_does_not_hide_a_copy_from_from_dlpack():
    lazy = torch.tensor([1j]).conj()
    with pytest.raises(tw.CopyRequiredError):
        tw.from_dlpack(lazy, device="cpu", copy=False)
    assert tw.from_dlpack(lazy, device="cpu").tolist() == [-1j]


def test_no_float4_capsule_suits_both_pytorch_and_onnx_runtime():
    """Ours follows dlpack.h. If a framework comes to take both forms, one capsule could serve all."""
    tensor = tw.as_tensor(np.array([0.5, 1, -6, 0], ml_dtypes.float4_e2m1fn))
    # Releases from before float4 know no such code.
    with pytest.raises((BufferError, RuntimeError), match=r"lanes|Unsupported code"):
        torch.from_dlpack(tensor)
    if torch_dtype("float4_e2m1fn"):
        assert tensor.torch(copy=False).view(torch.uint8).tolist() == [0x21, 0x0F]
    with pytest.raises(RuntimeError, match="lanes"):
        OrtValue.from_dlpack(Producer(np.uint8([0x21, 0x0F]), dtype=(17, 4, 2)).capsule(versioned=False))
