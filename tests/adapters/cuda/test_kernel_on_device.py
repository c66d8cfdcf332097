"""The GPU's kernel against NumPy, and against the host's kernel, which is tested against exact arithmetic."""

import random

import numpy as np
import pytest

import tensorway as tw
from tensorway.adapters.cuda import compiler, kernel
from tensorway.core import _native

from support import gpu
from support.frameworks import COMPLEX, DTYPES, SUB_BYTE, assert_same, np_dtype, sample
from support.gpu import there


@pytest.fixture(autouse=True)
def _quick(driver, monkeypatch):
    if gpu.is_simulated():  # it runs a build for the host, and test_compiling.py covers NVRTC
        monkeypatch.setattr(compiler, "compiled", lambda *_: b"\x7fELF")


def mirrored(tensor):
    """The same layout on a copy of the whole storage."""
    raw = there(np.frombuffer(tensor.buffer, np.uint8))
    return tw.Tensor.from_buffer(tensor.info, raw, tensor.address - tensor.buffer.address)


def stored(tensor):
    whole = tw.TensorInfo.create_nd([tensor.buffer.size], "uint8")
    return tw.Tensor.from_buffer(whole, tensor.buffer).to_host().numpy()


def assert_same_but_for_payloads(actual, expected):
    """A GPU gives its own bits to a NaN."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.name in COMPLEX:
        actual, expected = actual.view(actual.real.dtype), expected.view(expected.real.dtype)
    with np.errstate(all="ignore"):
        is_nan = expected != expected
        assert ((actual != actual) == is_nan).all()
    assert_same(actual[~is_nan], expected[~is_nan])


def hard_values(name):
    """Every code of a small dtype. Of a large one: any bits, and the neighbours of ties and of limits."""
    width, noise = np_dtype(name).itemsize, np.random.default_rng(0)
    if width <= 2:
        return np.arange(2 ** SUB_BYTE.get(name, 8 * width), dtype=f"u{width}").view(np_dtype(name))
    values = noise.integers(0, 256, 4096 * width, np.uint8).view(name)
    if name in COMPLEX:
        return np.concatenate([values, np.array([0, 1j, 1, -0.0], name)])
    steps = [1 + odd * 2.0**-bits for bits in (1, 2, 3, 4, 8, 11, 24) for odd in (0, 1, 3)]
    ties = np.outer([1, -1], np.outer(2.0 ** np.r_[-150:-124, -26:66, 126:129], steps)).ravel()
    with np.errstate(all="ignore"):
        if "int" in name:
            ties = ties[(abs(ties) >= 1) & (ties >= np.iinfo(name).min) & (ties < np.iinfo(name).max)].astype(
                name
            )
            return np.concatenate([values, ties, ties - 1, ties + 1])
        ties = np.r_[ties, 0, -0.0, np.inf, -np.inf, np.nan, 448, 464, 65520, 57344, 61440].astype(name)
        return np.concatenate([values, ties, *(np.nextafter(ties, ties * side) for side in (0, 2))])


@pytest.mark.parametrize("source", DTYPES)
def test_every_cast_gives_what_the_host_gives(source):
    values = hard_values(source)
    tensor = there(values[: len(values) // 4 * 4])
    for target in [*COMPLEX, "bool"] if source in COMPLEX else DTYPES:
        result = tensor.astype(target)
        assert result.device == "cuda:0"
        expected = tw.as_tensor(values[: len(tensor)]).astype(target).numpy()
        assert_same_but_for_payloads(result.to_host().numpy(), expected)


def random_view(pick, shape, dtype):
    width = np.dtype(dtype).itemsize
    strides, reach = [0] * len(shape), width
    for axis in reversed(
        pick.sample(range(len(shape)), len(shape)) if pick.random() < 0.5 else range(len(shape))
    ):
        step = reach * pick.choice([1, 1, 1, 1, 2]) + pick.choice([0] * 15 + [1])
        strides[axis], reach = step * pick.choice([1, 1, 1, -1]), step * shape[axis]
    spans = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
    skew = pick.choice([0, 0, 0, 1, width])
    memory = tw.Storage(skew + sum(map(abs, spans)) + width)
    offset = skew - sum(span for span in spans if span < 0)
    return tw.Tensor.from_buffer(tw.TensorInfo.create_nd(shape, dtype, strides), memory, offset)


@pytest.mark.parametrize("seed", range(4))
def test_random_strides_and_addresses_agree_with_numpy_and_spare_the_gaps(seed):
    pick = random.Random(seed)
    for trial in range(60):
        shape = [pick.choice([1, 2, 3, 4, 8, 12]) for _ in range(pick.randrange(5))]
        name = pick.choice(["uint8", "float16", "float32", "int64", "complex128"])
        target = name if name in COMPLEX else pick.choice([name, "int16", "float64", "complex64"])
        source, destination = random_view(pick, shape, name), random_view(pick, shape, target)
        source.numpy()[...] = sample(name, shape, trial)
        on_device = mirrored(destination)
        mirrored(source).cast_to(on_device)
        destination.numpy()[...] = source.numpy()
        assert_same(stored(on_device), stored(destination))


def test_many_axes_and_wide_indices_and_more_elements_than_threads(monkeypatch):
    values = np.arange(2**12, dtype=np.int32).reshape([2] * 12)
    assert_same(there(values).permute(range(11, -1, -1)).to_host().numpy(), values.T)
    monkeypatch.setattr(kernel, "_MAX_BLOCKS", 2)
    assert_same(there(values).astype("int16").to_host().numpy(), values.astype(np.int16))
    monkeypatch.setattr(kernel, "_MAX_BLOCKS", 2**31)
    assert_same(there(values)[::-1].astype("int64").to_host().numpy(), values[::-1].astype(np.int64))


@pytest.mark.parametrize(
    ("name", "trait", "resolve"),
    [
        ("float16", "NEGATED", np.negative),
        ("int8", "NEGATED", np.negative),
        ("complex64", "NEGATED", np.negative),
        ("complex128", "CONJUGATED", np.conj),
        ("complex64", "BYTE_SWAPPED", np.ndarray.byteswap),
        ("int64", "BYTE_SWAPPED", np.ndarray.byteswap),
    ],
)
def test_lazy_signs_and_byte_order_are_resolved(name, trait, resolve):
    values = sample(name, (3, 4))
    view = _native.as_strided(
        there(values), values.shape, tw.dtype(name), None, getattr(_native.Trait, trait)
    )
    assert_same(tw.as_tensor(view).to_host().numpy(), resolve(values))


@pytest.mark.parametrize(
    "name", ["int8", "uint8", "int16", "int32", "int4", "uint4", "uint2", "float8_e4m3fn"]
)
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_quantization_gives_what_the_host_gives(name, axis):
    values = np.r_[np.arange(-27, 30) / 4, np.nan, np.inf, -1e30].astype(np.float32).reshape(5, 12)
    count = 1 if axis is None else values.shape[axis]
    zero = np.arange(count) % 2 * ("int" in name and name != "int32")
    scale = np.linspace(0.5, 0.03, count, dtype=np.float32)
    quant = tw.Quant(scale[0], int(zero[0])) if axis is None else tw.Quant(scale, zero, axis)
    host, device = (each.astype(name, quant=quant) for each in (tw.as_tensor(values), there(values)))
    assert device.to_host().info == host.info
    assert_same_but_for_payloads(device.to_host().numpy(), host.numpy())
    assert_same_but_for_payloads(device.astype("float32").to_host().numpy(), host.astype("float32").numpy())


@pytest.mark.parametrize(
    ("format", "name"), [("NC1HWC0", "float16"), ("FRACTAL_NZ", "int8"), ("NC1HWC0", "int4")]
)
def test_packing_pads_with_zeros_and_unpacks(format, name):
    values = sample(name, (2, 19, 3, 5))
    host, device = (
        each.reshape(values.shape, layout="NCHW") for each in (tw.as_tensor(values), there(values))
    )
    packed = device.to_format(format)
    assert_same(packed.to_host().numpy(), host.to_format(format).numpy())
    assert_same(packed.to_format("ND").to_host().numpy(), values)


def test_the_spare_bits_of_a_packed_result_are_zero():
    assert stored(there(np.array([1.0, 2, 3])).astype("uint4")).tolist() == [0x21, 0x03]
    assert stored(tw.cast(there(np.array([1.0, 2, 3])), "uint2")).tolist() == [0b111001]


MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@pytest.mark.parametrize("width", [8, 7])
@pytest.mark.parametrize("reverse", [False, True])
def test_normalize_gives_numpys_bits_in_one_launch(width, reverse, calls):
    frames = np.random.default_rng(0).integers(0, 256, (2, 5, width, 3), np.uint8)
    tensor = there(frames)
    result = tw.normalize(tensor, MEAN, STD, scale=1 / 255, reverse_channels=reverse)
    assert calls.count("cuLaunchKernel") == 1
    assert "cuMemcpyDtoHAsync" not in calls
    expected = ((frames[..., ::-1] if reverse else frames) * np.float32(1 / 255) - MEAN) / STD
    assert_same(result.to_host().numpy(), expected.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("source", ["uint8", "int32", "float32"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("layout", ["HWC->CHW", "HWC"])
def test_normalize_gives_what_the_host_gives(source, dtype, layout):
    image, terms = sample(source, (3, 5, 4)), ([1, 2, 3, 4.1], [3, 7, 9, 0.3])
    host, device = (
        tw.normalize(x, *terms, scale=0.1, layout=layout, dtype=dtype) for x in (image, there(image))
    )
    assert_same(device.to_host().numpy(), host)


def test_normalize_dequantizes_and_quantizes_across_the_bus():
    info = tw.TensorInfo.create_nd((3, 4, 5), "int8", quant=tw.Quant([0.1, 0.2, 0.3], [0, 1, 2], 0))
    image = tw.as_tensor(sample("float32", (4, 5, 3))).astype("uint8", quant=tw.Quant(0.5, 3))
    expected = tw.normalize(image, [40, 50, 60], 9, out=tw.Tensor(info)).numpy()
    for source, place in [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")]:
        out = tw.Tensor(info, device=place)
        assert tw.normalize(image.to(source), [40, 50, 60], 9, out=out) is out
        assert_same(out.to_host().numpy(), expected)


def test_a_new_shape_or_mean_compiles_nothing():
    tw.normalize(there(np.ones((2, 4, 4, 3), np.uint8)), MEAN, STD)
    before = compiler.function.cache_info().misses
    tw.normalize(there(np.ones((5, 6, 8, 3), np.uint8)), STD, MEAN, scale=3)
    assert compiler.function.cache_info().misses == before


def test_a_frameworks_value_gives_its_own_kind(framework):
    frames = sample("uint8", (2, 4, 6, 3))
    value = tw.convert(frames, framework.name, device="cuda")
    results = [
        (tw.normalize(value, 1, 2), (frames.transpose(0, 3, 1, 2) - np.float32(1)) / 2),
        (tw.cast(value, "float16"), frames.astype(np.float16)),
        (tw.reshape(value[:, :, ::2], -1), frames[:, :, ::2].reshape(-1)),
        (tw.convert(value, framework.name, layout="NHWC->NCHW"), frames.transpose(0, 3, 1, 2)),
    ]
    for result, expected in results:
        assert type(result) is type(value)
        assert_same(tw.convert(result, "numpy", device="cpu"), expected)
