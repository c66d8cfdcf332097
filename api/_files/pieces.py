"""Cuts a tensor into pieces of a few megabytes, so that a pass over it needs little memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from math import prod

from tensorway.core import _native
from tensorway.core._native import Trait, View
from tensorway.core.copy.reasons import Reason
from tensorway.core.tensors import writes
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape

ELEMENTS = 1 << 20
"""In a piece that is read in order."""
_BAND_BYTES = 24 << 20
"""A piece of a transposed tensor takes a pass over the whole source, so those pieces are larger."""
_SPAN_BYTES = 8 << 20
"""The stretch of the source that is in use at a time."""

GATHER = Reason("a file holds its elements dense and in order", "copy", asked=True)


def is_flat(view: View) -> bool:
    """Whether a file can take its bytes as they lie."""
    traits = _native.traits(_native.with_bools_checked(view))
    return view.device.on_host and not traits & (Trait.ENCODINGS | Trait.NOT_DENSE)


def regions(shape: Shape, most: int = ELEMENTS) -> Iterator[tuple[Shape, Shape]]:
    """The start and the shape of each run of at most that many elements, in row-major order."""
    if prod(shape) <= most:
        yield (0,) * len(shape), shape
        return
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= most)
    inner = shape[axis + 1 :]
    step = most // prod(inner)
    for outer in product(*map(range, shape[:axis])):
        for at in range(0, shape[axis], step):
            yield (
                (*outer, at, *(0 for _ in inner)),
                (*(1 for _ in outer), min(step, shape[axis] - at), *inner),
            )


def converted(view: View, dtype: DType, done: Callable[[View], None]) -> Iterator[View]:
    """Dense pieces of a host tensor's values, in row-major order. Each is valid until the next."""
    most = ELEMENTS
    if not _native.traits(view) & Trait.NOT_DENSE:
        encoding = _native.traits(view) & Trait.ENCODINGS
        view = _native.as_strided(view, [view.size], view.dtype, None, encoding)
    else:
        most = _BAND_BYTES * 8 // dtype.bits
    as_it_lies = is_flat(view) and view.dtype is dtype
    buffer = _native.empty([0 if as_it_lies else min(most, view.size)], dtype, "cpu", dtype.bits < 8)
    for start, shape in regions(view.shape, most):
        piece = _native.region(view, start, shape)
        if as_it_lies:
            yield piece
            done(piece)
        else:
            if dtype.bits < 8:
                buffer.set_zero()  # for the spare bits of the last byte
            result = _native.as_strided(buffer, shape, dtype)
            _gather(piece, result, done)
            yield result


def _gather(source: View, result: View, done: Callable[[View], None]) -> None:
    """Halves the source along its slowest axis until each half lies within a short stretch."""
    first, end = _native.span(source)
    if end - first <= _SPAN_BYTES or source.stride is None or result.dtype.bits < 8:
        writes.cast_to(View(source), View(result), GATHER)
        done(source)
        return
    shape, stride = source.shape, source.stride
    axis = max((axis for axis, length in enumerate(shape) if length > 1), key=lambda axis: abs(stride[axis]))
    half = shape[axis] // 2
    for at, length in ((0, half), (half, shape[axis] - half)):
        start = [at * (each == axis) for each in range(len(shape))]
        extent = (*shape[:axis], length, *shape[axis + 1 :])
        _gather(_native.region(source, start, extent), _native.region(result, start, extent), done)
