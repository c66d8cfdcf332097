"""The kernel's paths against NumPy, and against each other."""

import random

import numpy as np
import pytest

import tensorway as tw
from tensorway.core import _native

from support.frameworks import COMPLEX, DTYPES, SUB_BYTE, assert_same, np_dtype, sample

LENGTHS = [1, 2, 3, 3, 4, 5, 7, 8, 15, 16, 17, 31, 33, 64, 65, 127, 130, 257, 700, 2100, 40_000]
WIDTHS = ["uint8", "int16", "float16", "float32", "int32", "float64", "complex128"]


def random_shape(pick, limit):
    shape, (rank, lengths) = [], pick.choice([(9, LENGTHS[:6]), *[(n, LENGTHS) for n in range(1, 6)]])
    for _ in range(rank):
        shape.append(pick.choice([n for n in lengths if n * np.prod(shape) <= limit]))
    pick.shuffle(shape)
    return shape


def random_layout(pick, shape, dtype):
    """An array of that shape, perhaps unaligned, and all the memory from its first element to its last."""
    order = pick.sample(range(len(shape)), len(shape)) if pick.random() < 0.7 else range(len(shape))
    strides, reach = [0] * len(shape), np.dtype(dtype).itemsize
    for axis in reversed(order):
        step = reach * pick.choice([1] * 12 + [2, 3, 4]) if reach * shape[axis] < 1 << 20 else reach
        strides[axis] = step * pick.choice([1, 1, 1, -1])
        reach = step * (shape[axis] + pick.choice([0, 0, 0, 1]))
    spans = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
    skew = pick.choice([0, 0, 1])
    memory = np.full(skew + sum(map(abs, spans)) + np.dtype(dtype).itemsize, 0x3C, np.uint8)
    return np.ndarray(shape, dtype, memory, skew - sum(span for span in spans if span < 0), strides), memory


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("seed", range(6))
def test_random_strides_tails_and_addresses_agree_with_numpy(seed):
    pick = random.Random(seed)
    for trial in range(150):
        shape, name = random_shape(pick, pick.choice([500, 20_000, 100_000])), pick.choice(WIDTHS)
        target = name if name in COMPLEX or pick.random() < 0.6 else pick.choice(WIDTHS)
        source, _ = random_layout(pick, shape, name)
        source[...] = sample(name, shape, trial)
        if pick.random() < 0.1:
            source = np.broadcast_to(source[..., :1], shape)
        assert_same(tw.convert(source, "numpy", dtype=target, copy=True), source.astype(target))
        (ours, our_memory), (theirs, their_memory) = (
            random_layout(random.Random(trial), shape, target) for _ in "ab"
        )
        tw.as_tensor(source).cast_to(ours)
        theirs[...] = source
        assert_same(our_memory, their_memory)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", ["uint8", "uint16", "float32", "float64"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("width", [1, 63, 70, 9001])
def test_interleaved_channels_agree_with_numpy(name, channels, width):
    image = sample(name, (3, width, channels))
    planes = image.transpose(2, 0, 1).copy()
    for view in (
        image,
        image[..., ::-1],
        image[:, ::-1],
        image[::-1, ::-1, ::-1],
        image[..., :3],
        image[:, ::2, 2::-1],
    ):
        for dtype in (name, "int32"):
            assert_same(tw.convert(view, "numpy", dtype=dtype, copy=True), view.astype(dtype))
            assert_same(
                tw.convert(view, "numpy", dtype=dtype, layout="HWC->CHW"),
                view.transpose(2, 0, 1).astype(dtype),
            )
    assert_same(tw.convert(planes, "numpy", layout="CHW->HWC"), image)
    assert_same(tw.convert(planes[::-1], "numpy", layout="CHW->HWC"), image[..., ::-1])


@pytest.mark.parametrize("source", DTYPES)
def test_any_bits_cast_alike_on_every_instruction_set(source):
    """Random bits are mostly huge, tiny or NaN. The odd length leaves a tail at each vector width."""
    noise = np.random.default_rng(0).integers(
        0, 2 ** SUB_BYTE.get(source, 8), 4127 * np_dtype(source).itemsize, np.uint8
    )
    targets = [*COMPLEX, "bool"] if source in COMPLEX else DTYPES
    results = []
    for name in _native.instruction_sets():
        _native.use_instruction_set(name)
        results.append(
            {target: tw.cast(noise.view(np_dtype(source)), target).tobytes() for target in targets}
        )
    assert all(each == results[0] for each in results)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_tie_and_its_neighbours_round_as_numpy_and_ml_dtypes_do(name):
    low = np.uint32([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000, 0xFFFF])
    values = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | low).view(np.float32)
    values = values[~np.isnan(values)]
    with np.errstate(over="ignore"):
        assert_same(tw.cast(values, name), values.astype(np_dtype(name)))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("source", [np.int32, np.uint32])
def test_a_wide_integer_rounds_once_to_bfloat16(source):
    values = source([2**30 + 2**22 + nudge for nudge in (-1, 0, 1)] * 20)
    assert tw.cast(tw.cast(values, "bfloat16"), "int64").tolist() == [2**30, 2**30, 2**30 + 2**23] * 20


def test_more_than_2_to_the_31_elements():
    row = np.random.default_rng(0).integers(0, 256, 2**16 + 1, np.uint8)
    result = tw.cast(np.broadcast_to(row, (2**15 + 1, row.size)), "int8")
    assert result.size > 2**31
    result[-1, -3:] = 1, 2, 3
    # Offsets past 2**31 on the source's side, in a transposition and in one flat run.
    assert_same(tw.convert(result[:, -20:], "numpy", layout="AB->BA"), result[:, -20:].T)
    flags = tw.cast(tw.as_tensor(result).reshape(-1), "int2")
    assert flags[-9:].tolist() == [(n + 2) % 4 - 2 for n in result[-1, -9:].tolist()]
    assert (result[:-1].min(0) == row.view(np.int8)).all()
    assert (result[:-1].max(0) == row.view(np.int8)).all()


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("seed", range(3))
def test_scales_follow_their_axis_through_any_strides_and_nothing_else_is_written(seed):
    pick = random.Random(seed)
    for trial in range(150):
        shape = [129, 16] if trial < 40 else random_shape(pick, 30_000)
        axis, target = (
            0 if trial < 40 else pick.randrange(len(shape)),
            pick.choice(["float16", "float32", "int8"]),
        )
        codes, _ = random_layout(pick, shape, "int8")
        codes[...] = sample("int8", shape, trial) // 4
        scales = np.arange(shape[axis]) % 5 + 1
        source = tw.as_tensor(codes)
        (ours, our_memory), (theirs, their_memory) = (
            random_layout(random.Random(trial), shape, target) for _ in "ab"
        )
        quantized = source.view(source.info.replace(quant=tw.Quant(scales, axis=axis)))
        quantized.cast_to(ours)
        theirs[...] = np.moveaxis(np.moveaxis(codes, axis, -1) * scales, -1, axis)
        assert_same(our_memory, their_memory)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("skew", [0, 1, 16])
def test_results_that_are_streamed_past_the_caches_agree_with_numpy(skew):
    image, floats = sample("uint8", (1200, 1201, 3)), sample("float32", (2064, 2051))
    memory = tw.zeros(floats.nbytes + 2**20, "uint8").numpy()
    for write, expected in (
        (lambda out: tw.normalize(image, 1, 3, out=out), (image.transpose(2, 0, 1) - np.float32(1)) / 3),
        (tw.as_tensor(floats.T).copy_to, floats.T),
        (tw.as_tensor(floats[::-1]).copy_to, floats[::-1]),
        (tw.as_tensor(floats).cast_to, floats.astype(np.int32)),
    ):
        memory[:] = 0
        out = np.ndarray(expected.shape, expected.dtype, memory, skew)
        write(out)
        assert_same(out, expected)
        assert not memory[:skew].any()
        assert not memory[skew + out.nbytes :].any()
