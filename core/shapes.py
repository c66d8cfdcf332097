"""Shapes and axis orders as users write them, and the views that they lead to."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from math import prod
from typing import SupportsIndex, TypeAlias

from tensorway.core import _native
from tensorway.core._native import Trait, View
from tensorway.core.errors import ArgumentError

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

ENCODINGS = Trait.BYTE_SWAPPED | Trait.NEGATED | Trait.CONJUGATED | Trait.UNPACKED | Trait.PAIRED
"""The traits under which a view's bytes are not yet its values. A Tensor never has them."""


def integers(values: ShapeLike, what: str) -> Shape:
    try:
        try:
            result: Shape = (operator.index(values),)  # type: ignore[arg-type]
        except TypeError:
            result = tuple(map(operator.index, values))  # type: ignore[arg-type]
    except TypeError:
        raise ArgumentError(f"a {what} is a sequence of integers, not {values!r}") from None
    if any(abs(value) >= 2**63 for value in result):
        raise ArgumentError(f"the {what} {result} overflows 64 bits")
    return result


def resolve_shape(wanted: ShapeLike, view: View) -> Shape:
    """The wanted shape with its -1 filled in, checked against the view's size."""
    shape = integers(wanted, "shape")
    known = prod(length for length in shape if length != -1)
    if shape.count(-1) > 1 or any(length < -1 for length in shape):
        raise ArgumentError(f"cannot reshape to {shape}: lengths are 0 or more, and one may be -1")
    filled = tuple(view.size // known if length == -1 and known else length for length in shape)
    if -1 in filled or prod(filled) != view.size:
        raise ArgumentError(f"cannot reshape {view.shape} to {shape}: it has {view.size} elements")
    return filled


def reshaped(view: View, shape: Shape) -> View | None:
    """The same elements in row-major order under another shape, or None if no strides can say that."""
    traits = _native.traits(view)
    stride = None
    if shape == view.shape:
        return view
    if traits & Trait.NOT_DENSE:
        assert view.stride is not None
        stride = None if traits & Trait.PAIRED else _restride(view.shape, view.stride, shape)
        if stride is None:
            return None
    return _native.review(view, shape, view.dtype, stride, traits & ENCODINGS)


def _restride(old_shape: Shape, old_stride: Shape, shape: Shape) -> list[int] | None:
    # Runs of evenly spaced elements, innermost last. Each new axis must lie within one run.
    runs: list[tuple[int, int]] = []
    for length, step in zip(old_shape, old_stride, strict=True):
        if runs and runs[-1][1] == length * step:
            runs[-1] = (runs[-1][0] * length, step)
        elif length > 1:
            runs.append((length, step))
    stride = []
    left, step = runs.pop()
    for length in reversed(shape):
        if left == 1 and runs:
            left, step = runs.pop()
        if left % length:
            return None
        stride.append(step)
        left //= length
        step *= length
    return stride[::-1]


def axis_order(layout: str, rank: int) -> Shape:
    """For "NHWC->NCHW", the source axis of each result axis."""
    sides = layout.replace(" ", "").split("->") if isinstance(layout, str) else []
    if len(sides) != 2 or sorted(sides[0]) != sorted(set(sides[1])) or len(sides[0]) != len(sides[1]):
        raise ArgumentError(
            f"cannot read the layout {layout!r}. Write the same letters on both sides of an arrow, "
            "once each, as in 'NHWC->NCHW'."
        )
    if len(sides[0]) != rank:
        raise ArgumentError(f"the layout {layout!r} names {len(sides[0])} axes, but the tensor has {rank}")
    return tuple(map(sides[0].index, sides[1]))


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
        dense = not _native.measure(shape, view.dtype, stride, traits & ENCODINGS)[2] & Trait.NOT_DENSE
    return _native.review(view, shape, view.dtype, None, traits & ENCODINGS) if dense else None


def may_overlap_itself(view: View) -> bool:
    """False only if no two elements share a byte."""
    if view.stride is None or view.size == 0:
        return False
    reach = view.dtype.numpy.itemsize
    for step, length in sorted(zip(map(abs, view.stride), view.shape, strict=True)):
        if length > 1 and step < reach:
            return True
        reach += step * (length - 1)
    return False
