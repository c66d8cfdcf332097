"""Device tensors without a device: a bad address stands for memory that the host must not read."""

import copy
import pickle

import numpy as np
import pytest
import torch

import tensorway as tw
from tensorway import plugins
from tensorway.core import _native, frameworks

from support import capsules
from support.capsules import Producer


@pytest.mark.parametrize("spelling", ["cuda:1", "CUDA:1", torch.device("cuda", 1), tw.Device("cuda", 1)])
def test_a_device_has_one_form(spelling):
    device = tw.Device(spelling)
    assert (device.kind, device.index, str(device)) == ("cuda", 1, "cuda:1")
    assert {device: 1}["cuda:1"] == 1
    assert device != tw.Device("cuda")


@pytest.mark.parametrize("spelling", ["gpu", "cuda:", "cuda:-1", "cuda:x", "cpu:1", "", 0, None])
def test_an_unknown_device_is_refused(spelling):
    with pytest.raises(tw.DeviceError, match="unknown device"):
        tw.Device(spelling)


def unreadable(device=(2, 7)):
    return Producer(np.zeros((2, 3), np.float32), device=device, data=4096)


def test_a_device_tensor_is_described_viewed_and_passed_on():
    tensor = tw.reshape(tw.from_dlpack(unreadable()), (3, 2))
    assert repr(tensor) == "Tensor(shape=(3, 2), dtype=float32, device=cuda:7)"
    managed = capsules.consume(tensor.__dlpack__(max_version=(1, 0)))
    assert (managed.tensor.data, managed.tensor.device_type, managed.tensor.device_id) == (4096, 2, 7)
    capsules.release(managed)


@pytest.mark.parametrize("device", [(2, 63), (13, 63), (4, 0)])
@pytest.mark.parametrize(
    "read",
    [
        *(tw.Tensor.numpy, tw.Tensor.torch, tw.Tensor.ort, tw.Tensor.tolist),
        *(np.asarray, memoryview, copy.copy, pickle.dumps),
        lambda t: memoryview(t.buffer),
        lambda t: t.to("cpu"),
        lambda t: tw.cast(t, "float16"),
        lambda t: tw.convert(t, "tensorway", layout="AB->BA"),
    ],
)
def test_a_device_tensor_is_never_read_on_the_host(device, read):
    with pytest.raises(tw.TensorwayError, match=r"device|cuda|opencl"):
        read(tw.from_dlpack(unreadable(device)))


@pytest.mark.parametrize("target", ["numpy", "torch", "ort"])
def test_pinned_memory_is_shared_as_host_memory(target):
    array = np.ones(3, np.float32)
    tensor = tw.from_dlpack(Producer(array, device=(3, 0)))
    assert tensor.device == "cuda_host:0"
    assert tw.as_tensor(tw.convert(tensor, target, device="cpu", copy=False)).address == array.ctypes.data


class Board:
    """An array on a simulated accelerator, which is host memory under another device's name."""

    def __init__(self, array, device):
        self.array, self.device = array, device


class BoardBackend(plugins.BackendDefinition):
    name = "board"
    dtypes = plugins.DTYPES
    refuses = ()

    def owns(self, value):
        return isinstance(value, Board)

    def devices(self):
        return ["cpu", "ext_dev:5"]

    def to_tensor(self, value):
        array = value.array
        return plugins.borrow(array, array.ctypes.data, array.shape, array.dtype, array.strides, value.device)

    def from_tensor(self, tensor):
        on_host = plugins.borrow(tensor, tensor.address, tensor.shape, tensor.dtype, tensor.stride)
        return Board(on_host.numpy(), tensor.device)

    def to_device(self, value, device):
        return Board(value.array.copy(), device)

    def assign(self, destination, values):
        destination.array[...] = values.array


@pytest.fixture
def _board():
    frameworks.register(plugins.make_backend(BoardBackend()))
    yield
    del frameworks.BACKENDS["board"], _native.targets["board"]


@pytest.mark.usefixtures("_board")
def test_a_backend_carries_tensors_to_its_device_and_back():
    array = np.arange(6, dtype=">f8").reshape(2, 3)
    there = {"target": "board", "device": "ext_dev:5", "dtype": "float32", "layout": "AB->BA"}
    back = {"target": "torch", "device": "cpu", "dtype": "int8"}
    with tw.no_copies(), tw.trace_copies() as trace:
        board = tw.convert(array, **there)
        result = tw.convert(board, **back)
    assert (board.device, board.array.dtype) == ("ext_dev:5", np.float32)
    assert (result.dtype, result.tolist()) == (torch.int8, array.T.tolist())
    assert [each.nbytes for each in trace] == [
        tw.explain(array, **there).nbytes,
        tw.explain(board, **back).nbytes,
    ]
    assert [each.nbytes for each in trace] == [24 + 24, 24 + 6]
    assert tw.to_device(board, "ext_dev:5") is board
    assert tw.zeros(2, device="ext_dev:5").to("cpu").tolist() == [0, 0]
    with pytest.raises(tw.CopyRequiredError, match="moves from ext_dev:5 to cpu"):
        tw.to_device(board, "cpu", copy=False)
    with pytest.raises(tw.DeviceError, match="device='cpu'"):
        tw.convert(board, "numpy")


@pytest.mark.usefixtures("_board")
def test_described_tensors_are_allocated_and_written_on_a_device():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    info = tw.TensorInfo.create_nd((3, 2), "int8", (8, 1), layout="WH", quant=tw.Quant(0.5))
    there = tw.Tensor.from_requirements(tw.Requirements(info, "ext_dev:5", alignment=256))
    assert (there.device, there.info, there.address % 256, there.mem_size) == ("ext_dev:5", info, 0, 24)
    tw.as_tensor(values).reshape((2, 3), layout="HW").cast_to(there)
    there[0].set_zero()
    values[:, 0] = 0
    assert (there.to_host().info, there.to_host().tolist()) == (info.ascontiguous(), (2 * values.T).tolist())
    result = there.clone().to_layout("HW").astype("float32")
    assert (result.device, result.to_host().tolist()) == ("ext_dev:5", values.tolist())
