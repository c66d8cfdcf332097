"""Quantization against ONNX's reference implementation, bit for bit."""

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator

import tensorway as tw
from tensorway import Quant, Tensor, TensorInfo

from support.frameworks import assert_same, np_dtype

SHAPE = (5, 3, 7, 130)


def reference(operator, x, scale, zero, axis):
    node = helper.make_node(operator, ["x", "scale", "zero"], ["y"], axis=axis or 0)
    return ReferenceEvaluator(node, opsets={"": 23}).run(None, {"x": x, "scale": scale, "zero": zero})[0]


def parameters(name, axis):
    random, count = np.random.default_rng(1), () if axis is None else SHAPE[axis]
    scale = np.asarray(random.uniform(0.01, 3, count), np.float32)
    if "float" in name:
        return scale, np.zeros(count, np_dtype(name))
    limits = ml_dtypes.iinfo(np_dtype(name))
    return scale, np.asarray(random.integers(limits.min // 2, limits.max // 2, count)).astype(np_dtype(name))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("axis", [None, 0, 1, 3])
@pytest.mark.parametrize(
    "name", ["int8", "uint8", "int16", "uint16", "int4", "uint4", "float8_e4m3fn", "float8_e5m2"]
)
def test_both_ways_agree_with_onnx(name, axis):
    scale, zero = parameters(name, axis)
    reach = 0.6 * 2 ** tw.dtype(name).bits
    # Odd multiples of half the scale are ties, or within a rounding error of a tie.
    halves = np.random.default_rng(0).integers(-2 * reach, 2 * reach, SHAPE) / 2
    x = np.moveaxis(np.moveaxis(halves, axis or 0, -1) * scale, -1, axis or 0).astype(np.float32, order="C")
    quant = Quant(scale, zero.astype(np.int64), axis)
    codes = reference("QuantizeLinear", x, scale, zero, axis)
    for source in (x, np.asfortranarray(x), x.astype(">f8")):
        ours = tw.as_tensor(source).astype(name, quant=quant)
        assert_same(ours.numpy(), codes)
    back = reference("DequantizeLinear", codes, scale, zero, axis)
    assert_same(ours.astype("float32").numpy(), back)
    assert_same(
        tw.convert(ours, "numpy", dtype="float16", layout="NCHW->NHWC"),
        tw.cast(back.transpose(0, 2, 3, 1), "float16"),
    )


def test_requantizing_is_dequantizing_and_then_quantizing():
    codes = np.random.default_rng(0).integers(-128, 128, SHAPE, np.int8)
    (scale, zero), (new_scale, new_zero) = parameters("int8", 1), parameters("uint8", 3)
    source = Tensor(TensorInfo.create_nd(SHAPE, "int8", quant=Quant(scale, zero, 1)), codes)
    real = reference("DequantizeLinear", codes, scale, zero, 1)
    expected = reference("QuantizeLinear", real, new_scale, new_zero, 3)
    assert_same(source.astype("uint8", quant=Quant(new_scale, new_zero, 3)).numpy(), expected)
    assert_same(source.astype("int8").numpy(), codes)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    ("name", "low", "high"), [("int8", -128, 127), ("uint16", 0, 65535), ("int4", -8, 7), ("uint2", 0, 3)]
)
def test_extremes_saturate_and_nan_is_zero(name, low, high):
    x = tw.as_tensor(np.float32([np.inf, 3e38, -np.inf, -3e38, np.nan] * 20))
    assert x.astype(name, quant=Quant(0.5, 2)).tolist() == [high, high, low, low, 2] * 20


def test_a_hand_off_shows_codes_and_a_cast_shows_values():
    tensor = Tensor(TensorInfo.create_nd([3], "int32", quant=Quant(0.5)), np.int32([-3, 0, 100]))
    assert tensor.torch().tolist() == [-3, 0, 100]
    assert (
        tw.convert(tensor, "torch", dtype="float32").tolist()
        == tw.cast(tensor, "float32").tolist()
        == [-1.5, 0, 50]
    )
    assert tw.convert(tensor, "tensorway", copy=True).info == tensor.info
    tensor.set_data([1.0, 2.0, 3.0])
    assert tensor.tolist() == [2, 4, 6]
    tensor.set_data(tensor.tolist())
    assert tensor.tolist() == [2, 4, 6]


def test_a_quant_is_a_value():
    assert Quant(0.5, 3) == Quant(np.float32(0.5), torch.tensor(3)) == Quant([0.5], [3.0])
    near = [TensorInfo.create_nd(1, "int8", quant=Quant(scale)) for scale in (np.float32(0.7), 0.7)]
    assert (near[0].is_match(near[1]), near[1].quant.scale) == (True, 0.7)
    assert (Quant(0.1).scale, Quant([1, 2], 3, axis=0).zero_point) == (0.1, (3, 3))


@pytest.mark.parametrize(
    ("dtype", "arguments", "words"),
    [
        *[
            ("int8", [scale], "scale")
            for scale in (0, -1, np.nan, np.inf, 1e-60, 1e60, "1", None, [[1, 2], [3, 4]])
        ],
        ("int8", [[1, 2]], "no axis"),
        ("int8", [[1, 2], [1, 2, 3], 0], "3 zero points"),
        ("int8", [[1, 2], 0, 1], "2 scales for axis 1"),
        ("int8", [[1, 2], 0, 2], "axis 2"),
        ("int8", [1, 128], "-128 to 127"),
        ("int8", [1, 0.5], "integer"),
        ("int32", [1, 1], "must be 0"),
        ("float32", [1], "cannot hold"),
    ],
)
def test_bad_parameters_are_refused(dtype, arguments, words):
    with pytest.raises(tw.ArgumentError, match=words):
        TensorInfo.create_nd((2, 3), dtype, quant=Quant(*arguments))
