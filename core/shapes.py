"""Shapes and axis orders as users write them, and the views that they lead to."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from tensorway.core import _native, dtypes
from tensorway.core._native import Layout, Trait, View
from tensorway.core.dtypes import DType
from tensorway.core.errors import ArgumentError

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

ENCODINGS = Trait.BYTE_SWAPPED | Trait.NEGATED | Trait.CONJUGATED | Trait.UNPACKED | Trait.PAIRED
"""The traits under which a view's bytes are not yet its values. A Tensor never has them."""


def integer(value: Any, what: str, limit: int = 2**63) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(f"the {what} is an integer, not {value!r}") from None
    if abs(number) >= limit:
        raise ArgumentError(f"the {what} {number} overflows 64 bits")
    return number


def integers(values: Any, what: str) -> Shape:
    try:
        items = values if isinstance(values, Iterable) and getattr(values, "ndim", None) != 0 else (values,)
        result = tuple(map(operator.index, items))
    except TypeError:
        raise ArgumentError(f"a {what} is a sequence of integers, not {values!r}") from None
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
    raise ArgumentError(f"{what} is a number or a flat sequence of numbers, not {reprlib.repr(values)}")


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


def axis_order(layout: str, rank: int, labels: str | None = None) -> Shape:
    """For "NHWC->NCHW", the source axis of each result axis. A source with labels needs only "NCHW"."""
    sides = layout.replace(" ", "").split("->") if isinstance(layout, str) else []
    if labels and sides:
        sides = [side.upper() for side in sides]
        if len(sides) == 2 and labels_conflict(sides[0], labels):
            raise ArgumentError(f"the layout {layout!r} does not fit the tensor, whose axes are {labels}")
        if len(sides) == 1 and sorted(sides[0]) != sorted(labels):
            raise ArgumentError(f"the layout {layout!r} is not an order of the tensor's axes, {labels}")
        sides = sides if len(sides) > 1 else [labels, *sides]
    if len(sides) != 2 or sorted(sides[0]) != sorted(set(sides[1])) or len(sides[0]) != len(sides[1]):
        raise ArgumentError(
            f"cannot read the layout {layout!r}. Write the same letters on both sides of an arrow, "
            "once each, as in 'NHWC->NCHW'. Only a Tensor with labels can do without the first side."
        )
    if len(sides[0]) != rank:
        raise ArgumentError(f"the layout {layout!r} names {len(sides[0])} axes, but the tensor has {rank}")
    return tuple(map(sides[0].index, sides[1]))


def labels_conflict(a: str | None, b: str | None) -> bool:
    """Whether some letter is at different places in the two."""
    return bool(a and b and any(letter in b and b.index(letter) != at for at, letter in enumerate(a)))


def as_bytes(dense: View) -> View:
    """The bytes of a contiguous view, as one run of uint8."""
    return _native.review(dense, [dense.nbytes], dtypes.uint8)


def permuted_if_dense(view: View, order: Sequence[int]) -> View | None:
    """The view with its axes in that order, if its memory is dense that way."""
    traits = _native.traits(view)
    shape = [view.shape[axis] for axis in order]
    if view.stride is None:
        long_axes = [axis for axis in order if view.shape[axis] > 1]
        dense = long_axes == sorted(long_axes) or view.size == 0
    elif traits & Trait.PAIRED:
        dense = False
    else:
        stride = [view.stride[axis] for axis in order]
        dense = not Layout(shape, view.dtype, stride, traits & ENCODINGS).traits & Trait.NOT_DENSE
    return _native.review(view, shape, view.dtype, None, traits & ENCODINGS) if dense else None


def may_overlap(shape: Shape, stride: Shape | None, dtype: DType) -> bool:
    """False only if no two elements share a byte."""
    if stride is None or 0 in shape:
        return False
    reach = dtype.numpy.itemsize
    for step, length in sorted(zip(map(abs, stride), shape, strict=True)):
        if length > 1 and step < reach:
            return True
        reach += step * (length - 1)
    return False


def may_overlap_itself(view: View) -> bool:
    return may_overlap(view.shape, view.stride, view.dtype)


def overlap(a: View, b: View) -> bool:
    """False only if no element of one shares a byte with an element of the other."""
    (a_start, a_end), (b_start, b_end) = _native.span(a), _native.span(b)
    if max(a_start, b_start) >= min(a_end, b_end):
        return False
    if not (a.device.on_host and b.device.on_host):
        return a.device == b.device
    if (_native.traits(a) | _native.traits(b)) & Trait.PACKED:
        return True
    try:
        return np.shares_memory(_native.to_ndarray(a), _native.to_ndarray(b), max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
