"""The one decision: share, or copy once and say why. `plan` decides, `explain` reads it, `run` acts."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from tensorway.core import (
    _native,
    copies,
    drivers,
    placement,
    programs,
    registry,
    shapes,
    sources,
    transfers,
)
from tensorway.core import meaning as meanings
from tensorway.core._native import Layout, Trait, View
from tensorway.core.borrowing import Borrowed, describe
from tensorway.core.copies import Request
from tensorway.core.device import CPU, Device
from tensorway.core.dtypes import DType
from tensorway.core.errors import ArgumentError, DeviceError, UnsupportedError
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
    reasons: list[Reason]
    rewrite: bool = False
    """Whether the kernel writes the values into new memory."""
    move: Move | None = None
    nbytes: int = 0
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
            where = placement.home(view)
            if move and _pins(view, move):
                where, move = move.device, None
            value, view, loops = self._rewritten(view, where, move)
            if (
                request
                and where == CPU
                and value is None
                and self._repeats()
                and self.target.exporter is not None
            ):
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


def implied(target: BaseBackend[Any], dtype: DType, shape: Shape) -> BaseBackend[Any]:
    """The framework for a result, where the caller named none and its inputs suggest the target."""
    if target.falls_back:
        try:
            target.require(dtype, shape)
        except UnsupportedError:
            return registry.backend("numpy")
    return target


def encoding_for(dtype: DType, holder: BaseBackend[Any]) -> int:
    return Trait.UNPACKED if dtype.bits < 8 and holder.refuses & Trait.PACKED else 0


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
    decision = _arranged(source, target, layout, shape)
    view, work = decision.view, decision.reasons
    if dtype and dtype is not view.dtype:
        programs.check_cast(view.dtype, dtype)
        work.insert(0, Reason(f"the dtype changes from {view.dtype} to {dtype}", "dtype", asked=True))
        decision.dtype = dtype
        decision.meaning = meaning = decision.meaning and meanings.retyped(
            decision.meaning, view.dtype, dtype
        )
        if meaning and meaning.form:
            decision.shape = meaning.form.storage_shape
    target.require(decision.dtype, decision.shape)
    decision.move = move = placement.plan_move(view.device, device, source.backend, target)
    if not (place := move.device if move else view.device).on_host:
        target.require_on(place, decision.dtype)
    decision.writes = not will_not_write

    at_home = source.backend is target and view is source.view
    stays = at_home and (source.scattered or target.immutable) and target.is_plain(source.value)
    if stays and not (work or move or copy):
        return decision
    if move is None:
        # Handing a value back to its own framework gives nobody a new way to write to it.
        trusted = will_not_write or at_home
        work += [each for each in target.obstacles(view) if not (trusted and each.kind == "read_only")]
        if source.backend is None and isinstance(source.value, sources.PYTHON_VALUES):
            work.append(_BUILT)
    else:
        work += move.obstacles(view, decision.dtype, decision.shape, target)
    _add_copies(decision, (copy if isinstance(copy, Reason) else _COPY_TRUE) if copy else None)
    if decision.rewrite and not (
        view.device.on_host or transfers.is_driven(view) or (move and move.device.on_host)
    ):
        raise DeviceError(
            f"the tensor is on {view.device} and needs a copy, because {'; '.join(work)}, but "
            f"{(drivers.absence(view.device) or 'tensorway has no kernel for that device')}. "
            "Do that step in the tensor's own framework, or pass device='cpu'."
        )
    return decision


def _arranged(
    source: Borrowed, target: BaseBackend[Native], layout: str | None, shape: ShapeLike | None
) -> Plan[Native]:
    """The source with its axes reordered or reshaped: as a view, or else with the reason for a copy."""
    view, meaning = source.view, source.view._meaning
    order, result_shape, work = None, view.shape, []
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
    return Plan(source, target, view, view.dtype, order, result_shape, meaning, work)


def _add_copies(decision: Plan[Any], forced: Reason | None) -> None:
    """Its reasons so far are the kernel's work. This adds every other copy, and counts the bytes."""
    source, view, move, dtype = decision.source, decision.view, decision.move, decision.dtype
    others: list[tuple[Reason, int]] = []
    if source.scattered:
        others.append((source.scattered.reason, source.view.buffer.size))
    gathers = source.scattered and source.scattered.done is None
    if rebuilt := decision.target.rebuilds(dtype) if view.size else None:
        others.append((rebuilt, view.size * dtype.numpy.itemsize))
    if forced and not (move and move.asked):
        if gathers or rebuilt or move:  # which makes new memory already
            others.append((forced, 0))
        else:
            decision.reasons.append(forced)
    pins = move is not None and _pins(view, move)
    decision.rewrite = pins or bool(decision.reasons)
    size = 0
    if decision.rewrite or move:
        unpacked = encoding_for(dtype, decision.target)
        size = prod(decision.shape) if unpacked else Layout(decision.shape, dtype, None).nbytes
    if move:
        moved = Reason(f"it moves from {view.device} to {move.device}", "device", move.asked)
        others.append((moved, 0 if pins else view.nbytes if move.comes_first(view) else size))
    others += [(each, view.nbytes) for each in reasons_for(source.view, Trait.PRODUCER_COPY)]
    decision.reasons += [reason for reason, _ in others]
    decision.nbytes = size * decision.rewrite + sum(nbytes for _, nbytes in others)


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
