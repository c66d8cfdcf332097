"""Reads flags, integers and shapes as users write them, and compares strides."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Iterable
from math import prod
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.errors import ArgumentError
from tensorway.core.types import dtypes

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


def flag(value: object, name: str) -> bool:
    if not isinstance(value, int | np.bool_):
        raise ArgumentError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def integer(value: Any, what: str, limit: int = 2**63) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(f"the {what} must be an integer, not {value!r}") from None
    if abs(number) >= limit:
        raise ArgumentError(f"the {what} {number} overflows 64 bits")
    return number


def integers(values: Any, what: str) -> Shape:
    try:
        items = values if isinstance(values, Iterable) and getattr(values, "ndim", None) != 0 else (values,)
        result = tuple(map(operator.index, items))
    except TypeError:
        raise ArgumentError(f"a {what} must be a sequence of integers, not {values!r}") from None
    if result and max(map(abs, result)) >= 2**63:
        raise ArgumentError(f"the {what} {result} overflows 64 bits")
    return result


def numbers(values: object, what: str) -> np.ndarray[Any, Any]:
    """A number or a run of numbers, as float64 of rank 0 or 1. Unit axes, as in (3, 1, 1), are dropped."""
    try:
        array = np.asarray(values.tolist() if hasattr(values, "tolist") else values)
        if array.dtype.kind in "iuf" and sum(length != 1 for length in array.shape) <= 1:
            return array.astype(np.float64).reshape(-1 if array.ndim else ())
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ArgumentError(f"{what} must be a number or a flat sequence of numbers, not {reprlib.repr(values)}")


def dense_steps(shape: Shape) -> Shape:
    """In elements."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def same_strides(shape: Shape, a: Shape | None, b: Shape | None) -> bool:
    """On every axis where a stride means something."""
    if a is None or b is None or 0 in shape:
        return True
    return all(x == y for length, x, y in zip(shape, a, b, strict=True) if length > 1)


def fewest_axes(shape: Shape, stride: Shape | None, apart: int | None) -> tuple[Shape, Shape | None]:
    """The same elements in the same order, with the axis `apart` fused with no other."""
    if 0 in shape:
        return ((0,), None) if apart is None else (shape, stride)
    lengths: list[int] = []
    steps: list[int] = []
    last = None
    for axis, (length, step) in enumerate(zip(shape, stride or dense_steps(shape), strict=True)):
        if length == 1:
            continue
        if steps and steps[-1] == length * step and apart not in (axis, last):
            length *= lengths.pop()
            steps.pop()
        lengths.append(length)
        steps.append(step)
        last = axis
    return tuple(lengths), None if stride is None else tuple(steps)


def as_bytes(dense: View) -> View:
    """The bytes of a contiguous view, as one run of uint8."""
    return _native.as_strided(dense, [dense.nbytes], dtypes.uint8)
