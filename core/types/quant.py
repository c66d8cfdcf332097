"""Quant: what stored integers stand for, as in ONNX's QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from tensorway.core import pickling
from tensorway.core.errors import ArgumentError
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape, numbers

_WITH_ZERO_POINT = frozenset(each for each in dtypes.INTEGERS if each.bits <= 16)
_SYMMETRIC = {each for each in dtypes.FLOATS if each.bits <= 8} - {dtypes.float8_e8m0fnu} | {dtypes.int32}


@pickling.restorer("Quant")
@dataclass(frozen=True, init=False, slots=True)
class Quant:
    """value = (stored - zero_point) * scale, in float32.

    With `axis`, `scale` and `zero_point` have one entry for each index along that axis.
    """

    scale: float | tuple[float, ...] = field(hash=False)
    zero_point: int | tuple[int, ...] = field(hash=False)
    axis: int | None
    _tables: tuple[bytes, bytes] = field(repr=False)
    """The zero points and the scales as float32, which is all that the values depend on."""

    def __init__(self, scale: object, zero_point: object = 0, axis: int | None = None) -> None:
        scales, zeros = numbers(scale, "scale"), numbers(zero_point, "zero_point")
        with np.errstate(over="ignore"):
            narrow = scales.astype(np.float32)
        if not np.all((narrow > 0) & np.isfinite(narrow)):
            raise ArgumentError("every scale must be above 0, and finite as a float32")
        if np.any((zeros != np.rint(zeros)) | (abs(zeros) > 2**16)):
            raise ArgumentError("every zero_point must be an integer within the stored dtype's range")
        if scales.size != zeros.size and 1 not in (scales.size, zeros.size):
            raise ArgumentError(f"got {scales.size} scales but {zeros.size} zero points")
        scales, narrow, zeros = np.broadcast_arrays(scales, narrow, zeros.astype(np.int64))
        if axis is None and scales.size != 1:
            raise ArgumentError(f"got {scales.size} scales or zero points, but no axis for them")
        try:
            axis = None if axis is None or scales.ndim == 0 else operator.index(axis)
        except TypeError:
            raise ArgumentError(f"axis must be an integer, not {axis!r}") from None
        for name, values in (("scale", scales), ("zero_point", zeros)):
            object.__setattr__(self, name, values.item() if axis is None else tuple(values.tolist()))
        object.__setattr__(self, "axis", axis)
        object.__setattr__(self, "_tables", (zeros.astype(np.float32).tobytes(), narrow.tobytes()))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce("Quant", scale=self.scale, zero_point=self.zero_point, axis=self.axis)


def fitted(quant: object, shape: Shape, dtype: DType) -> Quant:
    """The Quant, checked against a tensor, with its axis counted from the front."""
    if not isinstance(quant, Quant):
        raise ArgumentError(f"quant must be a tensorway.Quant, not {quant!r}")
    zeros = quant.zero_point if isinstance(quant.zero_point, tuple) else (quant.zero_point,)
    if dtype in _WITH_ZERO_POINT:
        limits = ml_dtypes.iinfo(dtype.numpy)  # type: ignore[no-untyped-call]
        if zeros and (min(zeros) < limits.min or max(zeros) > limits.max):
            raise ArgumentError(f"a zero_point for {dtype} lies from {limits.min} to {limits.max}")
    elif dtype not in _SYMMETRIC:
        known = ", ".join(each.name for each in dtypes.ALL if each in _WITH_ZERO_POINT | _SYMMETRIC)
        raise ArgumentError(f"{dtype} cannot hold quantized values. These can: {known}.")
    elif any(zeros):
        raise ArgumentError(f"quantized {dtype} has no zero point: it must be 0")
    if quant.axis is None:
        return quant
    if not -len(shape) <= quant.axis < len(shape):
        raise ArgumentError(f"the quantization axis {quant.axis} is not one of shape {shape}")
    if len(zeros) != shape[quant.axis]:
        raise ArgumentError(f"got {len(zeros)} scales for axis {quant.axis} of shape {shape}")
    return moved(quant, quant.axis % len(shape))


def moved(quant: Quant, axis: int) -> Quant:
    return quant if axis == quant.axis else Quant(quant.scale, quant.zero_point, axis)


def part(quant: Quant, index: Any, axis: int) -> Quant:
    """A per-axis Quant at an integer, which makes it per-tensor, or along a slice."""
    assert isinstance(quant.scale, tuple)
    assert isinstance(quant.zero_point, tuple)
    return Quant(quant.scale[index], quant.zero_point[index], axis)
