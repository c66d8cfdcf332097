"""The one decision: share, or copy once and say why. `plan` decides, `explain` reads it, `run` acts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from tensorway.core import (
    _native,
    copies,
    drivers,
    dtypes,
    placement,
    programs,
    registry,
    shapes,
    sources,
    transfers,
)
from tensorway.core import meaning as meanings
from tensorway.core._native import Layout, Trait, View
from tensorway.core.copies import Request
from tensorway.core.device import CPU, Device
from tensorway.core.dtypes import DType
from tensorway.core.errors import ArgumentError, DeviceError
from tensorway.core.meaning import Meaning
from tensorway.core.placement import Move
from tensorway.core.programs import Loops
from tensorway.core.reasons import Reason, reasons_for
from tensorway.core.shapes import Shape, ShapeLike

if TYPE_CHECKING:
    from tensorway.core.backend import BaseBackend

Native = TypeVar("Native")

_COPY_TRUE = Reason("copy=True was passed", "copy", asked=True)
_BUILT = Reason("it is built from Python values", "python_values", asked=True)


@dataclass(frozen=True, slots=True)
class Scattered:
    """What a backend borrows from a value whose elements no strides describe: chunks, or single bits."""

    reason: Reason
    shape: Shape
    dtype: DType
    gather: Callable[[np.ndarray[Any, Any]], object]
    """Writes the elements into a dense array of that shape and dtype."""


@dataclass(slots=True)
class Borrowed:
    """A value, its backend if it has one, and a view of its memory."""

    value: Any
    backend: BaseBackend[Any] | None
    view: View
    scattered: Scattered | None = None
    """If set, the view is new memory that holds nothing until `gather` has run."""

    def gather(self) -> None:
        if self.scattered:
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


@dataclass(slots=True)
class Plan(Generic[Native]):
    source: Borrowed
    target: BaseBackend[Native]
    view: View
    """The source's view, already reordered or reshaped where that needs no copy."""
    dtype: DType
    order: Shape | None
    shape: Shape
    meaning: Meaning | None
    rewrite: bool
    """Whether the kernel writes the values into new memory."""
    move: Move | None
    reasons: list[Reason]
    nbytes: int
    writes: bool = True
    """Whether the target may write to what it shares."""

    def run(self, copy: bool | None = None, request: Request | None = None) -> Native:
        if self.reasons:
            copies.check(self.target.name, self.reasons, self.nbytes, copy)
        result = self._result(request)
        if self.reasons:
            copies.record(self.reasons, self.nbytes)
        return result

    def _result(self, request: Request | None) -> Native:
        source, view, move = self.source, self.view, self.move
        if source.scattered and self.reasons:
            source.gather()
            source = Borrowed(None, None, view)
        if not self.rewrite and not move and source.backend is not None:
            if source.backend is not self.target:
                source.backend.pin(source.value)
            elif view is source.view and self.target.is_plain(source.value):
                if not view.device.on_host:
                    self.target.admit(view, self.writes)
                return source.value  # type: ignore[no-any-return]
        value = None
        if move and move.comes_first(view):
            _, view = move.carry(view, source.value if view is source.view else None)
            move = None
        if self.rewrite:
            where = CPU if view.device.on_host else drivers.processor(view.device)
            if move and _pins(view, move):
                where, move = move.device, None
            value, view, loops = self._rewritten(view, where, move)
            if request and where == CPU and self._repeats() and self.target.exporter is not None:
                yields_to = copies.TRACES | (0 if any(r.asked for r in self.reasons) else copies.FORBIDS)
                exporter = self.target.exporter
                _native.remember(
                    request, source.value, None, loops.on_host, source.view, view, exporter, yields_to
                )
        if move:
            value, view = move.carry(view, target=self.target)
        return self.target.receive(view, self.writes) if value is None else value

    def _repeats(self) -> bool:
        """Whether every value of this layout needs this copy. An obstacle may rest on the address too."""
        if self.move or self.source.scattered:
            return False
        return any(each.asked for each in self.reasons) or bool(
            _native.traits(self.view) & self.target.refuses
        )

    def _rewritten(self, view: View, where: Device, move: Move | None) -> tuple[Any, View, Loops]:
        encoding = encoding_for(self.dtype, move.holder(self.target) if move else self.target)
        value, fresh = transfers.fresh(
            self.shape, self.dtype, encoding, where, view, None if move else self.target
        )
        _native.describe(fresh, self.meaning)
        if self.dtype is not view.dtype:
            written, planner = fresh, programs.for_values
        else:  # a reshape is written in the source's shape
            written = fresh if self.order else _native.review(fresh, view.shape, self.dtype, None, encoding)
            planner = programs.for_storage  # type: ignore[assignment]
        loops = planner(view, written, self.order)
        transfers.run(loops, view, written)
        return value, fresh, loops


def _pins(view: View, move: Move) -> bool:
    """Whether the move stays on the host, so that the kernel can write straight into pinned memory."""
    return view.device.on_host and move.device.on_host and type(move) is Move


def encoding_for(dtype: DType, holder: BaseBackend[Any]) -> int:
    return Trait.UNPACKED if dtype.bits < 8 and holder.refuses & Trait.PACKED else 0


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


def plan(
    value: object,
    target: BaseBackend[Native],
    *,
    dtype: DType | None = None,
    device: Device | None = None,
    layout: str | None = None,
    shape: ShapeLike | None = None,
    copy: bool | Reason | None = None,
    will_not_write: bool = False,
) -> Plan[Native]:
    """Decides how `value` reaches `target`, reading no data. A Reason for `copy` forces a copy."""
    source = describe(value, dtype)
    view = source.view
    meaning = view._meaning
    dtype = dtype or view.dtype
    work: list[Reason] = []
    order = None
    result_shape = view.shape

    if layout is not None:
        if meaning:
            meanings.require_strided(meaning, "reordering the axes")
        order = shapes.axis_order(layout, view.rank, meaning.layout if meaning else None)
        result_shape = tuple(view.shape[axis] for axis in order)
        meaning = meaning and meanings.permuted(meaning, order)
        if (dense := shapes.permuted_if_dense(view, order)) is not None:
            view, order = dense, None
            _native.describe(view, meaning)
        else:
            work.append(Reason(f"the layout {layout} moves the elements", "layout", asked=True))
    elif shape is not None:
        if meaning:
            meanings.require_strided(meaning, "reshaping")
        result_shape = _native.resolve_shape(shape, view.size)
        meaning = meaning and meanings.reshaped(meaning, view.shape, result_shape)
        if result_shape == view.shape:
            pass
        elif (same := _native.reshape_view(view, result_shape)) is not None:
            view = same
            _native.describe(view, meaning)
        else:
            text = f"no view of shape {result_shape} exists on byte strides {view.stride}"
            work.append(Reason(text, "reshape"))
    if dtype is not view.dtype:
        programs.check_cast(view.dtype, dtype)
        work.insert(0, Reason(f"the dtype changes from {view.dtype} to {dtype}", "dtype", asked=True))
        meaning = meaning and meanings.retyped(meaning, view.dtype, dtype)
        if meaning and meaning.form:
            result_shape = meaning.form.storage_shape
    target.require(dtype, result_shape)

    move = placement.plan_move(view.device, device, source.backend, target)
    at_home = source.backend is target and view is source.view
    stays = at_home and (source.scattered or target.immutable) and target.is_plain(source.value)
    if stays and not (work or move or copy):
        return Plan(source, target, view, dtype, order, result_shape, meaning, False, None, [], 0)
    # Copies that a framework makes, on the way out of it or into it.
    theirs = [source.scattered.reason] if source.scattered else []
    if view.size and (rebuilt := target.rebuilds(dtype)):
        theirs.append(rebuilt)
    reasons: list[Reason] = []
    if move is None:
        # Handing a value back to its own framework gives nobody a new way to write to it.
        trusted = will_not_write or at_home
        work += [each for each in target.obstacles(view) if not (trusted and each.kind == "read_only")]
        if source.backend is None and isinstance(source.value, sources.PYTHON_VALUES):
            work.append(_BUILT)
        if copy:
            (reasons if theirs else work).append(copy if isinstance(copy, Reason) else _COPY_TRUE)
    else:
        work += move.obstacles(view, dtype, result_shape, target)
        if copy is True and not move.asked:
            reasons.append(_COPY_TRUE)
    if work and not (view.device.on_host or transfers.is_driven(view) or (move and move.device.on_host)):
        raise DeviceError(
            f"the tensor is on {view.device} and needs a copy, because {'; '.join(work)}, but "
            f"{(drivers.absence(view.device) or 'tensorway has no kernel for that device')}. "
            "Do that step in the tensor's own framework, or pass device='cpu'."
        )

    rewrite = bool(work or (move and _pins(view, move)))
    size = prod(result_shape) if encoding_for(dtype, target) else Layout(result_shape, dtype, None).nbytes
    nbytes = size * rewrite
    reasons = [*work, *theirs, *reasons]
    if move:
        reasons.append(Reason(f"it moves from {view.device} to {move.device}", "device", move.asked))
        nbytes += 0 if _pins(view, move) else view.nbytes if move.comes_first(view) else size
    if theirs:
        nbytes += view.size * (dtype.numpy.itemsize * (len(theirs) - bool(source.scattered)))
        nbytes += source.view.buffer.size if source.scattered else 0
    if producer_copy := reasons_for(source.view, Trait.PRODUCER_COPY):
        reasons += producer_copy
        nbytes += view.nbytes
    return Plan(
        source,
        target,
        view,
        dtype,
        order,
        result_shape,
        meaning,
        rewrite,
        move,
        reasons,
        nbytes,
        not will_not_write,
    )


def flag(value: object, name: str) -> bool:
    if not isinstance(value, int | np.bool_):
        raise ArgumentError(f"{name} is True or False, not {value!r}")
    return bool(value)


def check_flags(copy: object, will_not_write: object = False) -> None:
    if copy is not None and not isinstance(copy, bool):
        raise ArgumentError(f"copy is True, False or None, not {copy!r}")
    if not isinstance(will_not_write, bool):
        raise ArgumentError(f"will_not_write is True or False, not {will_not_write!r}")


def hand_off(
    value: object,
    target: BaseBackend[Native],
    *,
    copy: bool | Reason | None = None,
    will_not_write: bool = False,
    request: Request | None = None,
    **changes: Any,
) -> Native:
    """`value` in the target's framework. `changes` are `plan`'s dtype, device, layout and shape."""
    if not copy and not changes and target.exporter is not None:
        shared: Native | None = target.exporter.share(value, will_not_write)
        if shared is not None:
            return shared
    if request and (repeated := _native.replay(value, None, *request)) is not None:
        return repeated  # type: ignore[no-any-return]
    decision = plan(value, target, copy=copy, will_not_write=will_not_write, **changes)
    return decision.run(False if copy is False else None, request)
