"""Bools of any byte, frames whose planes lie apart, `like=`, and exports that a producer wants back."""

from types import SimpleNamespace

import numpy as np
import pytest

import tensorway as tw

from support import gpu
from support.capsules import READ_ONLY, Producer
from support.gpu import there

pytestmark = pytest.mark.usefixtures("driver")

LOOSE, STRICT = np.uint8([0, 1, 2, 255, 128, 0]), [0, 1, 1, 1, 1, 0]


def raw(value):
    tensor = tw.as_tensor(value)
    if tensor.device.on_host:
        return tensor.numpy().view(np.uint8).tolist()
    gpu.finish(tensor.stream)
    return gpu.read(tensor.address, tensor.nbytes, 1).tolist()


def loose_on_device():
    return tw.Tensor.from_buffer(tw.TensorInfo.create_nd([6], "bool"), there(LOOSE))


def copied_into(source, device):
    destination = tw.zeros(6, "bool", device=device)
    source.copy_to(destination)
    return destination


@pytest.mark.parametrize(
    "upload",
    [
        there,
        lambda x: tw.convert(x, "cupy"),
        lambda x: tw.as_tensor(x).to("cuda_host"),
        lambda x: copied_into(tw.as_tensor(x), "cuda"),
        lambda x: tw.Tensor(tw.as_tensor(x).info, x, device="cuda"),
    ],
)
def test_an_upload_writes_bools_as_0_or_1(upload):
    assert raw(upload(LOOSE.view(bool))) == STRICT


@pytest.mark.parametrize(
    "copy",
    [
        tw.Tensor.clone,
        lambda x: x.astype("uint8"),
        lambda x: tw.convert(x, "cupy", copy=True),
        lambda x: copied_into(x, "cuda"),
        lambda x: copied_into(x, "cpu"),
        tw.Tensor.to_host,
        lambda x: x.to("cuda_host"),
        lambda x: tw.convert(x, "torch", device="cpu").numpy(),
        lambda x: tw.convert(x, "numpy", device="cpu"),
    ],
)
def test_a_copy_of_bools_on_the_device_writes_0_or_1(copy):
    assert raw(copy(loose_on_device())) == STRICT


def test_a_move_to_a_second_gpu_writes_bools_as_0_or_1(driver):
    if len(driver.devices()) < 2:
        pytest.skip("there is one GPU")
    codes = tw.Tensor.from_buffer(tw.TensorInfo.create_nd([6], "uint8"), loose_on_device().to("cuda:1"))
    assert codes.to_host().tolist() == STRICT


def test_like_gives_the_framework_and_the_gpu(framework):
    values = np.arange(4.0)
    for like in (framework.empty(2), tw.zeros(2, device="cuda")):
        result = tw.convert({"x": values}, like=like, dtype="int8")["x"]
        assert (type(result), tw.as_tensor(result).device, raw(result)) == (
            type(like),
            "cuda:0",
            [0, 1, 2, 3],
        )
        assert "moves from cpu to cuda:0" in str(tw.explain(values, like=like))
        assert tw.convert(result, like=like, copy=False) is result
        assert tw.convert(result, like=values).tolist() == [0, 1, 2, 3]


def test_like_names_a_second_gpu(driver):
    if len(driver.devices()) < 2:
        pytest.skip("there is one GPU")
    result = tw.convert(there(np.arange(3)), like=tw.zeros(1, device="cuda:1"))
    assert (result.device, result.to_host().tolist()) == ("cuda:1", [0, 1, 2])


@pytest.mark.parametrize("format", ["NV12", "I420"])
@pytest.mark.parametrize("way", ["to", "convert", "copy_to", "pinned"])
def test_frames_whose_planes_lie_apart_arrive_dense(format, way):
    shapes = [(4, 6), (2, 6)] if format == "NV12" else [(4, 6), (2, 3), (2, 3)]
    noise = np.random.default_rng(0)
    planes = [noise.integers(0, 256, (rows, length + 5), np.uint8)[:, :length] for rows, length in shapes]
    frame = tw.Tensor.from_planes(planes, 6, 4, format)
    if way == "copy_to":
        moved = tw.Tensor(tw.TensorInfo.create_yuv(1, 6, 4, format), device="cuda")
        frame.copy_to(moved)
    else:
        moved = tw.convert(frame, "cupy") if way == "convert" else frame.to("cuda" + "_host" * (way != "to"))
    assert np.ravel(raw(moved)).tolist() == np.concatenate([each.ravel() for each in planes]).tolist()
    if way != "convert":
        assert [each.to_host().numpy().ravel().tolist() for each in moved.split_yuv()] == [
            each.ravel().tolist() for each in planes
        ]


READS = {
    "download": lambda x: tw.convert(x, "numpy", device="cpu"),
    "cast and download": lambda x: tw.convert(x, "numpy", dtype="int8", device="cpu"),
    "copy for a framework that writes": lambda x: tw.convert(x, "cupy"),
    "view": lambda x: tw.as_tensor(x)[::-1].to_host(),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("flags", [READ_ONLY, 0])
def test_an_export_is_released_before_a_read_returns(read, flags, driver, monkeypatch):
    """XLA refuses to donate a buffer while it is exported."""
    memory, held = there(np.ones(4, np.float32)), []
    producer = Producer(np.empty(4, np.float32), device=(2, 0), flags=flags, data=memory.address)
    monkeypatch.setattr(driver, "hold", lambda *arguments: held.append(arguments))
    result = READS[read](producer)
    is_shared = not flags and read == "copy for a framework that writes"
    assert (producer.exports, producer.releases) == (1, 0 if is_shared else 1)
    assert tw.as_tensor(result).to_host().tolist() == [1] * 4


@pytest.mark.parametrize("read", READS)
def test_jaxs_backend_releases_its_export_before_a_read_returns(read, driver, monkeypatch):
    from tensorway.adapters.jax.backend import _borrow_from_device

    memory, held = there(np.ones(4, np.float32)), []
    shard = Producer(np.empty(4, np.float32), device=(2, 0), data=memory.address)
    monkeypatch.setattr(driver, "hold", lambda *arguments: held.append(arguments))
    result = READS[read](_borrow_from_device(SimpleNamespace(addressable_data=lambda _: shard), tw.float32))
    assert (shard.streams, shard.releases) == ([1], 1)
    assert tw.as_tensor(result).to_host().tolist() == [1] * 4


@pytest.mark.usefixtures("jax_on_cuda")
@pytest.mark.parametrize("read", READS)
def test_jax_donates_an_array_right_after_a_read(read):
    import jax

    step, x = jax.jit(lambda x: x + 1, donate_argnums=0), jax.numpy.zeros(4)
    for count in range(100):
        seen, before = READS[read](x), x
        x = step(x)
        assert (before.is_deleted(), tw.as_tensor(seen).to_host().tolist()) == (True, [count] * 4)


def test_a_torch_stream_of_any_kind_is_a_stream():
    torch = gpu.Torch().torch
    with torch.Stream("cuda") as stream:
        handle = torch.cuda.current_stream().cuda_stream
    assert tw.from_dlpack(tw.zeros(2, device="cuda"), stream=stream).stream == handle


def test_from_dlpack_moves_to_the_device_that_it_is_given():
    moved = tw.from_dlpack(np.arange(3), device="cuda")
    assert (moved.device, tw.from_dlpack(moved, device="cpu").tolist()) == ("cuda:0", [0, 1, 2])
    with pytest.raises(tw.CopyRequiredError):
        tw.from_dlpack(moved, device="cpu", copy=False)
