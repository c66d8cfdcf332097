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


STREAMED = 16 << 20  # bytes; a destination of this size is written past the caches


def placed(values, skew):
    """A copy whose memory ends where its allocation does, so that a sanitizer sees a read past the end."""
    copy = np.ndarray(values.shape, values.dtype, np.empty(skew + values.nbytes, np.uint8), skew)
    copy[...] = values
    return copy


def assert_written_at_each_misalignment(write, expected, gap=0):
    """At each element's place in a cache line, and at an odd address. `gap` bytes follow each row."""
    rows = expected.reshape(-1, expected.shape[-1]).view(np.uint8)
    image = np.pad(rows, ((0, 0), (0, gap)), constant_values=0x3C).reshape(-1)
    dense = np.ndarray((*expected.shape[:-1], rows.shape[1] + gap), np.uint8, image)
    strides = (*dense.strides[:-1], expected.itemsize)
    memory = np.empty(image.size + 3 * 64, np.uint8)
    for skew in sorted({*range(0, 64, expected.itemsize), 1}):
        start = 64 + (skew - memory.ctypes.data) % 64
        memory.fill(0x3C)
        write(np.ndarray(expected.shape, expected.dtype, memory, start, strides))
        before, written, after = np.split(memory, [start, start + image.size])
        assert np.array_equal(written, image), skew
        assert (np.r_[before, after] == 0x3C).all(), skew


def random_bits(shape, name):
    size = np.prod(shape) * np.dtype(name).itemsize
    return np.frombuffer(np.random.default_rng(0).bytes(size), name).reshape(shape)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    ("name", "rows", "columns", "gap"),
    [
        (
            "uint32",
            4211,
            64,
            0,
        ),  # NCHW to NHWC: a cache line holds the end of one row and the next one's start
        ("uint32", 64, 4208, 0),  # NHWC to NCHW
        ("uint32", 1029, 528, 0),  # tiles are cut both ways
        ("uint32", 1025, 16, 0),  # a row is as long as a cache line
        ("uint32", 16, 48, 0),  # a single block of rows
        ("uint32", 17, 48, 0),
        ("uint32", 300, 37, 44),  # rows end within a cache line
        ("uint32", 300, 16, 64),
        ("uint64", 531, 264, 0),
        ("uint16", 2101, 288, 0),
        ("uint8", 4211, 64, 0),
    ],
)
def test_a_streamed_transposition_is_right_at_each_misalignment(name, rows, columns, gap):
    size = np.dtype(name).itemsize
    planes = STREAMED // (rows * columns * size) + 1
    source = placed(random_bits((planes, columns, rows), name), 3 * size).transpose(0, 2, 1)
    assert_written_at_each_misalignment(tw.as_tensor(source).copy_to, source.copy(), gap)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("skew", [*range(0, 64, 4), 1])
def test_a_streamed_transposition_is_right_at_each_misalignment_of_its_source(skew):
    source = placed(np.arange(4 * 528 * 2049, dtype=np.uint32).reshape(4, 528, 2049), skew).transpose(0, 2, 1)
    assert np.array_equal(tw.convert(source, "numpy", copy=True), source)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("pixel", [3, 4])
@pytest.mark.parametrize(
    "size", [(1, 127), (1, 128), (3, 211), (1, 21_824 + 15), (1, 21_824 + 16), (1201, 1203)]
)
def test_normalize_is_right_at_each_misalignment(size, pixel, reverse):
    image = placed(random_bits((*size, pixel), "uint8"), 5)[..., pixel - 3 :]
    mean, std = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
    expected = ((image[..., ::-1] if reverse else image) * np.float32(1 / 255) - mean) / std
    assert_written_at_each_misalignment(
        lambda out: tw.normalize(image, mean, std, scale=1 / 255, reverse_channels=reverse, out=out),
        expected.transpose(2, 0, 1).copy(),
    )


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("name", "axis"), [("int8", None), ("uint8", 0), ("int16", 1), ("uint16", None), ("int32", None)]
)
def test_quantizing_is_right_at_each_misalignment(name, axis, streamed):
    shape = (STREAMED // 4099 // np.dtype(name).itemsize + 1 if streamed else 2, 4099)
    row = np.r_[
        np.nan, np.inf, -np.inf, 1e30, -1e30, np.arange(-2047, 2047) ** 3 / 4096, np.arange(-9, 9) / 4
    ]
    values = np.resize(row.astype(np.float32), shape)
    channels = np.arange(1 if axis is None else shape[axis])
    scales, zeros = np.float32(0.5 + channels % 3), (3 + channels % 5) * (name != "int32")
    quant = tw.Quant(0.5, int(zeros[0])) if axis is None else tw.Quant(scales, zeros, axis=axis)
    along = (-1, 1) if axis == 0 else (1, -1)
    codes = np.rint(np.nan_to_num(values, posinf=1e30, neginf=-1e30) / scales.reshape(along))
    codes = (codes + np.float32(zeros.reshape(along))).astype(np.float64)
    expected = codes.clip(np.iinfo(name).min, np.iinfo(name).max).astype(name)

    def write(out):
        out = tw.as_tensor(out)
        tw.as_tensor(values).cast_to(out.view(out.info.replace(quant=quant)))

    assert_written_at_each_misalignment(write, expected)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("streamed", [False, True])
def test_dequantizing_is_right_at_each_misalignment(streamed):
    codes = tw.as_tensor(placed(random_bits(STREAMED // 4 * streamed + 1003, "int8"), 1))
    expected = (codes.numpy() - np.float32(3)) * np.float32(0.03)
    assert_written_at_each_misalignment(
        codes.view(codes.info.replace(quant=tw.Quant(0.03, 3))).cast_to, expected
    )


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("source", "target"), [("float32", "float16"), ("float32", "bfloat16"), ("float64", "float16")]
)
def test_a_cast_is_right_at_each_misalignment(source, target, streamed):
    row, count = (
        np.random.default_rng(0).standard_normal(1003).astype(source),
        STREAMED // 2 * streamed + 1003,
    )
    values = tw.as_tensor(placed(np.resize(row, count), 0))
    assert_written_at_each_misalignment(values.cast_to, np.resize(row.astype(np_dtype(target)), count))
