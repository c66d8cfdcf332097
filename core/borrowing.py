"""The first half of a hand-off: any value, as a view of its memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorway.core import _native, copies, dtypes, placement, programs, registry, shapes, sources
from tensorway.core import meaning as meanings
from tensorway.core._native import Trait, View
from tensorway.core.device import CPU
from tensorway.core.dtypes import DType
from tensorway.core.reasons import Reason
from tensorway.core.shapes import Shape

if TYPE_CHECKING:
    from tensorway.core.backend import BaseBackend


@dataclass(frozen=True, slots=True)
class Scattered:
    """What a backend borrows from a value whose elements no strides describe: chunks, or single bits."""

    reason: Reason
    shape: Shape
    dtype: DType
    gather: Callable[[np.ndarray[Any, Any]], object]
    """Writes the elements into a dense array of that shape and dtype."""
    done: View | None = None
    """What a plugin gave after it had made a copy. That copy may have been of something else."""


@dataclass(slots=True)
class Borrowed:
    """A value, its backend if it has one, and a view of its memory."""

    value: Any
    backend: BaseBackend[Any] | None
    view: View
    scattered: Scattered | None = None
    """If set and not `done`, the view is new memory that holds nothing until `gather` has run."""

    def gather(self) -> None:
        if self.scattered and self.scattered.done is None:
            self.scattered.gather(_native.to_ndarray(self.view))


def describe(value: object, wanted: DType | None = None, cuts: bool = True) -> Borrowed:
    """Reads no tensor's data. `wanted` and `cuts` are for Python numbers: see `sources.from_python`."""
    if isinstance(value, Borrowed):
        return value
    backend = registry.backend_of(value)
    if backend is None:
        if isinstance(value, sources.PYTHON_VALUES):
            return Borrowed(value, None, sources.from_array(sources.from_python(value, wanted, cuts)))
        return Borrowed(value, None, sources.borrow(value))
    found = backend.borrow(value)
    if not isinstance(found, Scattered):
        return Borrowed(value, backend, found)
    if found.done is not None:
        return Borrowed(value, backend, found.done, found)
    encoding = Trait.UNPACKED if found.dtype.bits < 8 else 0
    return Borrowed(value, backend, _native.allocate(found.shape, found.dtype, None, encoding), found)


def borrow(value: object, wanted: DType | None = None, cuts: bool = True) -> Borrowed:
    """As `describe`, for a caller that reads the view: a scattered value is gathered now."""
    source = describe(value, wanted, cuts)
    if source.scattered is None:
        return source
    reasons, nbytes = [source.scattered.reason], source.view.buffer.size
    copies.check("tensorway", reasons, nbytes)
    source.gather()
    copies.record(reasons, nbytes)
    return Borrowed(None, None, source.view)


def as_numbers(view: View) -> np.ndarray[Any, Any]:
    """The values as an array, for a check. It is no hand-off, and is not traced."""
    if not view.device.on_host:
        view = placement.carried(view, CPU)
    meaning = view._meaning or meanings.PLAIN
    if not (meaning.form or meaning.quant or _native.traits(view) & (shapes.ENCODINGS | Trait.PACKED)):
        return _native.to_ndarray(view)
    dtype = dtypes.float32 if meaning.quant or view.dtype.bits < 8 else view.dtype
    plain = _native.allocate(meaning.form.shape if meaning.form else view.shape, dtype)
    programs.for_values(view, plain).run(view, plain)
    return _native.to_ndarray(plain)
