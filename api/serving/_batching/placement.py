"""Writes a column of requests where its Placement says, and pickles a Placement."""

from __future__ import annotations

from numbers import Number
from typing import Any

import numpy as np

from tensorway.core import _native, pickling
from tensorway.core._native import Column, Placement
from tensorway.core.errors import ArgumentError
from tensorway.core.exchange import python_values
from tensorway.core.tensors import writes
from tensorway.core.types.dtypes import DType
from tensorway.serving import _pickling
from tensorway.serving._pool.pool import SharedPool
from tensorway.serving._text import Array

_FIELDS = ("rows", "lengths", "padded", "axes", "left", "stacked")


def _reduce(where: Placement) -> tuple[Any, ...]:
    fields = {name: getattr(where, name) for name in _FIELDS}
    return _pickling.reduce("Placement", **fields, frameworks=tuple(where.frameworks))


setattr(Placement, "__reduce__", _reduce)  # noqa: B010
pickling.restorer("Placement")(Placement)


def filler(value: object, dtype: DType | None, what: str) -> Any:
    """The padding for that dtype, or for strings. For 0 it is None: zero bytes, or the empty string."""
    if type(value) is int and value == 0:
        return None
    if dtype is None:
        if not isinstance(value, str | bytes):
            raise ArgumentError(f"{what} must be a string for an input of strings, not {value!r}")
        return value
    number = writes.as_numbers(_native.read(value)) if isinstance(value, Number | np.bool) else None
    if number is None or number.ndim or not python_values.fits(number, dtype):
        raise ArgumentError(f"{what} must be a number that fits {dtype}, not {value!r}")
    return number.astype(dtype.numpy)


def write(column: Column, where: Placement, fill: Any, pool: SharedPool | None) -> Array:
    """The column's batch. `fill` is what `filler` gave."""
    if column.strings is None:
        return column.join(where, fill, pool.empty if pool else None)
    column.strings[0] = "" if fill is None else fill
    return column.strings[column.join(where, None, None)]
