"""Allocation, transfers, pinned memory and hand-offs on CUDA."""

import ctypes
import gc
import os
import pickle
import threading
from contextlib import ExitStack

import numpy as np
import pytest
from cuda.bindings import driver as cu

import tensorway as tw
from tensorway.core._native import StridedShape
from tensorway.core.devices import moves
from tensorway.testing import CHECKS, check_backend

from support import gpu
from support.frameworks import DTYPES, assert_same, pack, sample
from support.gpu import there

pytestmark = pytest.mark.usefixtures("driver")

MIB = 1 << 20


def is_pinned(address):
    kind = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return gpu.call(cu.cuPointerGetAttributes, 1, [kind], address)[0] == 1


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", ["tensorway", "torch", "cupy", "jax", "ort"])
def test_conformance(name, check, request):
    gpu.require(name, request)
    check_backend(name, check, device="cuda")


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("shape", [(3, 5), (), (0, 2)])
def test_each_dtype_goes_there_and_back(name, shape):
    values = sample(name, shape)
    tensor = there(values)
    assert (tensor.device, tensor.stream, tensor.address % 64) == ("cuda:0", 1, 0)
    assert not tensor.size or gpu.read(tensor.address, tensor.nbytes, 1).tobytes() == pack(values)
    assert_same(tw.convert(tensor, "numpy", device="cpu"), values)
    assert tensor.to_host().device == "cpu"


@pytest.mark.parametrize("view", [np.transpose, np.flipud, lambda x: x[:, ::2], lambda x: x.astype(">f4")])
@pytest.mark.parametrize("changes", [{}, {"dtype": "int8", "layout": "AB->BA"}])
@pytest.mark.parametrize("places", ["cpu cuda", "cuda cpu", "cuda cuda", "cpu cuda_host", "cuda cuda_host"])
def test_explain_and_the_trace_agree_with_each_move(view, changes, places):
    start, end = places.split()
    values = view(sample("float32", (4, 6)))
    source = values if start == "cpu" else there(values[::-1])[::-1]
    explanation = tw.explain(source, "tensorway", device=end, **changes)
    with tw.trace_copies() as trace:
        result = tw.convert(source, "tensorway", device=end, **changes)
    assert [(each.reason, each.nbytes) for each in trace] == [
        ("; ".join(explanation.reasons), explanation.nbytes)
    ] * explanation.copies
    assert result.device == tw.Device(end)
    assert_same(result.to_host().numpy(), values.T.astype(np.int8) if changes else values.astype(np.float32))


def test_views_share_and_writes_reach_just_their_elements():
    values = np.arange(24, dtype=np.float32).reshape(4, 6)
    tensor = there(values)
    tensor.select_roi((1, 2), (2, 3)).set_zero()
    tensor[3].set_data([1, 2, 3, 4, 5, 6])
    tensor[0, ::-1].copy_to(tensor[0])
    tw.as_tensor(np.int8([7, 8, 9, 10])).cast_to(tensor[:, 0])
    values[1:3, 2:5], values[3], values[0], values[:, 0] = 0, range(1, 7), values[0, ::-1], range(7, 11)
    on_host = np.zeros((6, 4), np.float32)
    tensor.copy_to(on_host.T)
    assert_same(on_host.T, values)
    with pytest.raises(tw.ArgumentError, match="do not fit"):
        tw.zeros(2, "uint8", device="cuda").set_data(there(np.array([1, 256])))


def test_described_tensors_keep_their_info_and_alignment():
    info = tw.TensorInfo.create_nd((3, 2), "int8", (8, 1), layout="WH", quant=tw.Quant(0.5))
    tensor = tw.Tensor.from_requirements(tw.Requirements(info, "cuda", alignment=4096))
    assert (tensor.info, tensor.address % 4096, tensor.stream) == (info, 0, 1)
    tensor.set_data(np.float32([[1, 2], [3, 4], [5, 6]]))
    assert tensor.clone().info == info
    assert tensor.clone().to_layout("HW").astype("float32").to_host().tolist() == [[1, 3, 5], [2, 4, 6]]
    storage = tw.Storage(16, device="cuda")
    assert not gpu.read(storage.address, 16, 1).any()


def test_a_result_is_made_on_the_stream_of_its_source():
    stream = gpu.Stream()
    tensor = tw.from_dlpack(tw.zeros(4, device="cuda"), stream=stream)
    assert {tensor.astype("int8").stream, tensor.clone().stream, tw.cast(tensor, "int8").stream} == {
        stream.ptr
    }


@pytest.mark.parametrize(
    "read",
    [tw.Tensor.numpy, tw.Tensor.tolist, np.asarray, memoryview, pickle.dumps, lambda t: memoryview(t.buffer)],
)
def test_device_memory_is_never_read_on_the_host(read):
    with pytest.raises(tw.TensorwayError, match=r"cuda|device"):
        read(tw.zeros(4, device="cuda"))


def test_files_comparisons_and_dlpack_fetch_a_device_tensor(tmp_path):
    values = sample("float32", (3, 4))
    tensor = there(values).permute((1, 0))
    tw.save(tmp_path / "x.npz", {"x": tensor})
    assert_same(np.load(tmp_path / "x.npz")["x"], values.T)
    assert tw.compare({"x": values.T}, {"x": tensor}).ok
    assert_same(np.from_dlpack(tensor, device="cpu"), values.T)


def test_a_second_gpu_is_reached_directly(driver):
    if len(driver.devices()) < 2:
        pytest.skip("there is one GPU")
    values = sample("float32", (3, 4))
    second = tw.convert(there(values), "tensorway", device="cuda:1", layout="AB->BA")
    first = tw.zeros((4, 3), "int16", device="cuda:0")
    second.astype("float64").cast_to(first)
    assert (second.device, first.to_host().tolist()) == ("cuda:1", values.T.tolist())


def test_an_absent_gpu_is_named():
    with pytest.raises(tw.DeviceError, match=r"cuda:63: this machine has only cuda:0"):
        tw.zeros(2, device="cuda:63")


def test_running_out_of_memory_is_an_error_that_leaves_everything_usable(framework):
    vast = tw.Tensor.from_buffer(tw.TensorInfo.create_nd([2**40], "uint8", [0]), there(np.ones(1, np.uint8)))
    with pytest.raises(tw.OutOfMemoryError, match=r"1099\.5 GB on cuda:0: .* is free"):
        tw.empty(2**40, "uint8", device="cuda")
    with pytest.raises(tw.OutOfMemoryError, match="cuda:0"):
        tw.convert(vast, framework.name, dtype="int8")
    assert tw.convert(tw.convert(vast[:2], framework.name, dtype="int8"), "numpy", device="cpu").tolist() == [
        1,
        1,
    ]


def test_a_framework_gets_dropped_memory_that_was_still_held(framework):
    one, side = there(np.ones(1, np.uint8)), gpu.Stream()
    size = int(0.6 * gpu.call(cu.cuMemGetInfo))
    tensor = tw.from_dlpack(framework.empty(size), stream=side)
    with ExitStack() as stack:
        stack.enter_context(gpu.paused(side.ptr))
        tensor.__dlpack__(stream=side.ptr)
        del tensor
        timer = threading.Timer(0.2, stack.pop_all().close)
        timer.start()
    _, view = moves.allocate(StridedShape((size,), tw.uint8), one, one.device, tw.backend(framework.name))
    timer.join()
    assert view.size == size
    del view
    framework.release_cache()


def test_dropped_memory_is_waited_for_before_giving_up():
    size = int(0.6 * gpu.call(cu.cuMemGetInfo))
    for _ in range(3):
        tensor = tw.empty(size, "uint8", device="cuda")
        tensor[:1].set_zero()
        tensor.__dlpack__(stream=-1)
        assert tensor.nbytes == size
        del tensor


@pytest.mark.parametrize("size", [MIB - 1, MIB, 16 * MIB + 1, 70 * MIB + 3])
@pytest.mark.parametrize("place", ["cpu", "cuda_host"])
def test_an_upload_has_read_its_source_when_it_returns(size, place):
    values = np.resize(np.arange(251, dtype=np.uint8), size)
    source = tw.as_tensor(values.copy()).to(place)
    gpu.stall(1)
    tensor = source.to("cuda")
    source.set_zero()
    assert np.array_equal(tensor.to_host().numpy(), values)


def test_pinned_memory_is_host_memory_to_every_framework():
    tensor = tw.zeros((2, 3), device="cuda_host")
    assert (tensor.device, tensor.stream, is_pinned(tensor.address)) == ("cuda_host:0", None, True)
    tensor.torch(copy=False)[0, 0] = 5
    assert tensor.numpy(copy=False).ravel().tolist() == [5, 0, 0, 0, 0, 0]
    assert is_pinned(tw.to_device(np.ones(3), "cuda_host").ctypes.data)


def test_a_copy_between_dense_tensors_needs_no_other_memory(calls):
    pinned, device = tw.as_tensor(np.arange(6.0)).to("cuda_host"), tw.empty(6, "float64", device="cuda")
    back = np.zeros(6)
    calls.clear()
    pinned.copy_to(device)
    device.copy_to(back)
    assert back.tolist() == pinned.tolist()
    assert [each for each in calls if each.startswith(("cuMem", "cuLaunch"))] == [
        "cuMemcpyHtoDAsync",
        "cuMemcpyDtoHAsync",
    ]


def test_downloads_reuse_a_bounded_pool_and_never_each_others_memory(driver, monkeypatch, calls):
    driver.reaper.drain()
    monkeypatch.setattr(driver.pinned, "limit", 8 * MIB)
    tensor = tw.empty(3 * MIB, "uint8", device="cuda")

    def download(byte):
        gpu.fill(tensor.address, byte, tensor.nbytes, tensor.stream)
        return tensor.to_host().numpy()

    kept = [download(byte) for byte in range(4)]
    assert [is_pinned(each.ctypes.data) for each in kept] == [True, True, False, False]
    assert [set(each[::4096]) for each in kept] == [{0}, {1}, {2}, {3}]
    assert driver.pinned.total <= 8 * MIB
    del kept
    calls.clear()
    for byte in range(5):
        driver.reaper.drain()
        assert is_pinned(download(byte).ctypes.data)
    assert "cuMemHostRegister" not in calls
    asked_for = tw.empty(9 * MIB, "uint8", device="cuda_host")
    assert is_pinned(asked_for.address)
    assert driver.pinned.total <= 8 * MIB


def test_a_download_is_not_reused_while_a_framework_uploads_it(driver):
    ones, zeros = there(np.ones(MIB, np.uint8)), tw.zeros(MIB, "uint8", device="cuda")
    side, seen, result = gpu.Stream(), gpu.Memory(MIB), ones.to_host()
    zeros.to_host()  # leaves an idle block, as pinning one may wait for the device
    driver.reaper.drain()
    with gpu.paused(side.ptr):
        gpu.call(cu.cuMemcpyHtoDAsync, seen.address, result.address, MIB, side.ptr)
        address = result.address
        del result
        gc.collect()
        assert zeros.to_host().address != address
    assert gpu.read(seen.address, MIB, side.ptr).all()
    seen.free()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_child_of_a_fork_reads_a_download():
    result = there(np.ones(2 * MIB, np.uint8)).to_host()
    if not (child := os.fork()):
        code = ctypes.string_at(result.address, 2 * MIB) != b"\1" * 2 * MIB
        del result
        os._exit(code)
    assert os.waitpid(child, 0)[1] == 0


def test_the_array_interface_describes_a_view():
    tensor = tw.zeros((4, 6), "int16", device="cuda")
    expected = {"version": 3, "shape": (4, 6), "typestr": "<i2", "data": (tensor.address, False), "stream": 1}
    assert tensor.__cuda_array_interface__ == expected | {"strides": None}
    assert tensor[1:, ::2].__cuda_array_interface__ == expected | {
        "shape": (3, 3),
        "strides": (12, 4),
        "data": (tensor.address + 12, False),
    }
    assert not hasattr(tw.zeros(2), "__cuda_array_interface__")
    for unfit, cause in [(tensor[::-1], "negative stride"), (tensor.astype("bfloat16"), "bfloat16")]:
        with pytest.raises(tw.ExchangeError, match=cause):
            unfit.__cuda_array_interface__  # noqa: B018
        assert not hasattr(unfit, "__cuda_array_interface__")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mask": 1}, "masked"),
        ({"stream": 0}, "forbids"),
        ({"data": (4096, False)}, "knows no memory"),
        ({"data": (0, False)}, "null"),
        ({"typestr": "<U3"}, "dtype"),
        ({"strides": (4, 4)}, "2 strides"),
        ({"shape": None}, "cannot read"),
    ],
)
def test_a_faulty_array_interface_is_refused(change, cause):
    tensor = tw.zeros(4, device="cuda")
    value = type("Array", (), {"__cuda_array_interface__": tensor.__cuda_array_interface__ | change})()
    with pytest.raises(tw.TensorwayError, match=cause):
        tw.as_tensor(value)


def test_cupy_gets_an_upload_that_no_copies_forbids():
    values = np.arange(4.0)
    assert [(each.kind, each.asked) for each in tw.explain(values, "cupy").reasons] == [("device", False)]
    assert tw.as_tensor(tw.convert(values, "cupy")).to_host().tolist() == values.tolist()
    with tw.no_copies():
        tw.convert(values, "cupy", device="cuda")
        with pytest.raises(tw.CopyRequiredError, match="moves from cpu to cuda:0"):
            tw.convert(values, "cupy")
    with pytest.raises(tw.DeviceError, match="cupy has only cuda:0"):
        tw.to_device(tw.convert(values, "cupy"), "cpu")


def test_a_reversed_cupy_array_is_copied_for_those_that_cannot_take_it(framework):
    value = tw.convert(np.arange(4.0), "cupy")[::-1]
    assert tw.explain(value, framework.name).copies == (framework.name == "torch")
    assert tw.convert(tw.convert(value, framework.name), "numpy", device="cpu").tolist() == [3, 2, 1, 0]


def test_round_trips_build_no_chain_of_owners(framework):
    tensor = tw.zeros(4, device="cuda")
    again = tensor
    for _ in range(3):
        again = tw.as_tensor(tw.convert(tw.convert(again, "cupy"), framework.name))
    assert again.buffer is tensor.buffer
