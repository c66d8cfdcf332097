"""Where each request lies in a batch, and the writing of a batch from that."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise, repeat, starmap
from numbers import Number
from typing import Any

import numpy as np

from tensorway.core import _native, pickling
from tensorway.core._native import StridedShape
from tensorway.core.errors import ArgumentError
from tensorway.core.exchange import python_values
from tensorway.core.tensors import writes
from tensorway.core.types import dtypes
from tensorway.core.types.info import create
from tensorway.core.types.shapes import Shape
from tensorway.serving import _pickling
from tensorway.serving._pool.pool import SharedPool

Array = np.ndarray[Any, Any]

_ALL = slice(None)
_EVERY = repeat(_ALL)
_SMALL = 2**18
"""Up to these bytes, filling a whole batch first is quicker than filling each request's padding."""


class Placement:
    """It holds no tensor.

    rows: each request's number of rows.
    lengths: for each of `axes`, each request's length there.
    padded: for each of `axes`, the batch's length.
    stacked: whether each request is one example, with no axis of rows.
    frameworks: the name of each request's backend.
    """

    __slots__ = ("axes", "frameworks", "left", "lengths", "padded", "rows", "spans", "stacked", "windows")

    def __init__(
        self,
        rows: Shape,
        lengths: Sequence[Shape],
        padded: Shape,
        axes: Shape,
        left: bool,
        stacked: bool,
        frameworks: Sequence[str],
    ) -> None:
        self.rows, self.lengths, self.padded = rows, lengths, padded
        self.axes, self.left, self.stacked, self.frameworks = axes, left, stacked, frameworks
        self.spans: Sequence[int | slice] = (
            range(len(rows)) if stacked else list(starmap(slice, pairwise(accumulate(rows, initial=0))))
        )
        """The index of each request's rows."""
        cuts: list[Any] = [self.spans]
        for at, axis in enumerate(axes):
            while len(cuts) < axis:
                cuts.append(_EVERY)
            if left:
                cuts.append([slice(padded[at] - length, None) for length in lengths[at]])
            else:
                cuts.append(map(slice, lengths[at]))
        self.windows: list[tuple[Any, ...]] = list(zip(*cuts))  # noqa: B905 - _EVERY has no end
        """The index of each request's elements."""

    def write(self, parts: Sequence[Array], filler: object, pool: SharedPool | None) -> Array:
        """A batch of the parts, which have one dtype and differ only in their rows and on `axes`."""
        first = parts[0]
        shape = [sum(self.rows), *first.shape[not self.stacked :]]
        for at, axis in enumerate(self.axes):
            shape[axis] = self.padded[at]
        batch = empty(shape, first.dtype, pool)
        if self.axes:
            if batch.nbytes <= _SMALL:
                batch.fill(filler)
            else:
                self._pad(batch, filler)
        elif not self.stacked:
            return np.concatenate(parts, out=batch)
        elif not first.ndim:  # to an element, an array of objects would be assigned whole
            return np.stack(parts, out=batch)
        for at, window in enumerate(self.windows):
            batch[window] = parts[at]
        return batch

    def _pad(self, batch: Array, filler: object) -> None:
        for index, window in enumerate(self.windows):
            border = list(window)
            for axis, lengths, full in zip(self.axes, self.lengths, self.padded, strict=True):
                if lengths[index] < full:
                    border[axis] = slice(full - lengths[index]) if self.left else slice(lengths[index], full)
                    batch[tuple(border)] = filler
                border[axis] = _ALL

    def mask(self, dtype: np.dtype[Any], pool: SharedPool | None) -> Array:
        """Of shape (rows, *padded): 1 at a request's elements and 0 at padding."""
        count = sum(self.rows)
        inside = None if self.axes else np.ones(count, bool)
        for at, full in enumerate(self.padded):
            lengths = self.lengths[at] if self.stacked else self._by_row(self.lengths[at])
            # Each row is a window on one run of ones and zeros. Joining bytes beats NumPy's broadcast.
            ones, zeros = b"\1" * full, bytes(full)
            if self.left:
                run = zeros + ones
                rows = [run[length : length + full] for length in lengths]
            else:
                run = ones + zeros
                rows = [run[full - length : 2 * full - length] for length in lengths]
            plane = np.frombuffer(b"".join(rows), np.bool).reshape(count, *(1,) * at, full)
            inside = plane if inside is None else inside[..., None] & plane
        assert inside is not None
        mask = empty(inside.shape, dtype, pool)
        mask[...] = inside
        return mask

    def _by_row(self, lengths: Shape) -> Sequence[int]:
        return lengths if self.rows.count(1) == len(lengths) else np.repeat(lengths, self.rows).tolist()

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickling.reduce(
            "Placement",
            rows=self.rows,
            lengths=tuple(zip(*self.lengths, strict=True)) or ((),) * len(self.rows),
            padded=self.padded,
            axes=self.axes,
            left=self.left,
            stacked=self.stacked,
            frameworks=tuple(self.frameworks),
        )


@pickling.restorer("Placement")
def _restore(lengths: tuple[Shape, ...], **fields: Any) -> Placement:
    """A pickle has the lengths by request."""
    return Placement(lengths=list(zip(*lengths, strict=True)), **fields)


def empty(shape: Sequence[int], numpy_dtype: np.dtype[Any], pool: SharedPool | None) -> Array:
    if numpy_dtype.hasobject:
        return np.empty(shape, object)
    dtype = dtypes.SPELLINGS.get(numpy_dtype) or dtypes.dtype(numpy_dtype)
    if dtype.bits < 8:  # NumPy holds these one in each byte
        if pool is not None:
            raise ArgumentError(
                "a batch of sub-byte elements cannot be built in a pool. Call pool.put on it."
            )
        return np.empty(shape, numpy_dtype)
    if pool is not None:
        return pool.empty(create(shape, dtype)).numpy()
    return _native.to_ndarray(_native.allocate(StridedShape(shape, dtype)))


def filler(value: object, numpy_dtype: np.dtype[Any], what: str) -> object:
    """The padding for that dtype. For strings, 0 stands for the empty one."""
    is_zero = type(value) is int and value == 0
    if numpy_dtype.hasobject:
        if not is_zero and not isinstance(value, str | bytes):
            raise ArgumentError(f"{what} must be a string for an input of strings, not {value!r}")
        return "" if is_zero else value
    if is_zero:  # float8_e8m0fnu has no zero, and gets zero bytes
        return 0 if numpy_dtype.kind in "biuc" else np.zeros((), numpy_dtype)
    dtype = dtypes.dtype(numpy_dtype)
    number = writes.as_numbers(_native.read(value)) if isinstance(value, Number | np.bool) else None
    if number is None or number.ndim or not python_values.fits(number, dtype):
        raise ArgumentError(f"{what} must be a number that fits {dtype}, not {value!r}")
    return number.astype(numpy_dtype)
