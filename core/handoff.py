"""The one decision: share, or copy once and say why. `plan` decides, `explain` reads it, `run` acts."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from tensorway.core import _native, copies, dtypes, placement, programs, registry, shapes, sources
from tensorway.core import meaning as meanings
from tensorway.core._native import Layout, Program, Trait, View
from tensorway.core.copies import Request
from tensorway.core.device import Device
from tensorway.core.dtypes import DType
from tensorway.core.errors import ArgumentError, DeviceError
from tensorway.core.meaning import Meaning
from tensorway.core.placement import Move
from tensorway.core.reasons import Reason, reasons_for
from tensorway.core.shapes import Shape, ShapeLike

if TYPE_CHECKING:
    from tensorway.core.backend import BaseBackend

Native = TypeVar("Native")

_COPY_TRUE = Reason("copy=True was passed", "copy", asked=True)
_BUILT = Reason("it is built from Python values", "python_values", asked=True)


@dataclass(slots=True)
class Borrowed:
    """A value, its backend if it has one, and a view of its memory."""

    value: Any
    backend: BaseBackend[Any] | None
    view: View


def borrow(value: object, wanted: DType | None = None) -> Borrowed:
    """`wanted` is the dtype that Python numbers are on their way to."""
    if isinstance(value, Borrowed):
        return value
    backend = registry.backend_of(value)
    if backend is not None:
        view = backend.borrow(value)
    elif isinstance(value, sources.PYTHON_VALUES):
        view = sources.from_array(sources.from_python(value, wanted))
    else:
        view = sources.borrow(value)
    return Borrowed(value, backend, view)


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
    """Whether the kernel writes the values into new host memory."""
    move: Move | None
    reasons: list[Reason]
    nbytes: int

    def run(self, copy: bool | None = None, request: Request | None = None) -> Native:
        if self.reasons:
            copies.check(self.target.name, self.reasons, self.nbytes, copy)
        result = self._result(request)
        if self.reasons:
            copies.record(self.reasons, self.nbytes)
        return result

    def _result(self, request: Request | None) -> Native:
        source, view, move = self.source, self.view, self.move
        if not self.rewrite and not move and source.backend is not None:
            if source.backend is not self.target:
                source.backend.pin(source.value)
            elif view is source.view and self.target.is_plain(source.value):
                return source.value  # type: ignore[no-any-return]
        if move and not view.device.on_host:
            view = move.carry(view, source.value if view is source.view else None)
            move = None
        if self.rewrite:
            view, program = self._rewritten(view, move.carrier if move else self.target)
            if request and not self.move and self.target.exporter is not None:
                yields_to = copies.TRACES | (0 if any(r.asked for r in self.reasons) else copies.FORBIDS)
                _native.remember(
                    request, source.value, None, program, source.view, view, self.target.exporter, yields_to
                )
        if move:
            view = move.carry(view)
        return self.target.receive(view)

    def _rewritten(self, view: View, holder: BaseBackend[Any]) -> tuple[View, Program]:
        encoding = encoding_for(self.dtype, holder)
        fresh = _native.allocate(self.shape, self.dtype, None, encoding)
        _native.describe(fresh, self.meaning)
        if self.dtype is not view.dtype:
            written, planner = fresh, programs.for_values
        else:  # a reshape is written in the source's shape
            written = fresh if self.order else _native.review(fresh, view.shape, self.dtype, None, encoding)
            planner = programs.for_storage  # type: ignore[assignment]
        program = planner(view, written, self.order)
        program.run(view, written)
        return fresh, program


def encoding_for(dtype: DType, holder: BaseBackend[Any]) -> int:
    return Trait.UNPACKED if dtype.bits < 8 and holder.refuses & Trait.PACKED else 0


def as_numbers(view: View) -> np.ndarray[Any, Any]:
    """The values as an array, for a check. It is no hand-off, and is not traced."""
    if not view.device.on_host:
        view = placement.carrier_from(view.device).carry(view)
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
    source = borrow(value, dtype)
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
    if move is None:
        # Handing a value back to its own framework gives nobody a new way to write to it.
        trusted = will_not_write or (source.backend is target and view is source.view)
        work += [each for each in target.obstacles(view) if not (trusted and each.kind == "read_only")]
        if source.backend is None and isinstance(source.value, sources.PYTHON_VALUES):
            work.append(_BUILT)
        if copy:
            work.append(copy if isinstance(copy, Reason) else _COPY_TRUE)
    else:
        work += move.obstacles(view, dtype, result_shape, target)
    if work and not view.device.on_host and not (move and move.device.on_host):
        raise DeviceError(
            f"the tensor is on {view.device} and needs a copy, because {'; '.join(work)}. tensorway copies "
            "on the host only: do that step in the tensor's own framework, or pass device='cpu'."
        )

    nbytes = 0
    if work:
        encoding = encoding_for(dtype, target)
        nbytes = prod(result_shape) if encoding else Layout(result_shape, dtype, None).nbytes
    reasons = [*work]
    if move:
        reasons.append(Reason(f"it moves from {view.device} to {move.device}", "device", asked=True))
        nbytes += nbytes if work and view.device.on_host else view.nbytes
    if producer_copy := reasons_for(source.view, Trait.PRODUCER_COPY):
        reasons += producer_copy
        nbytes += view.nbytes
    return Plan(source, target, view, dtype, order, result_shape, meaning, bool(work), move, reasons, nbytes)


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
