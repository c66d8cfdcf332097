"""The one decision: share, or copy once and say why. `plan` decides, `explain` reads it, `run` acts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tensorway.core import _native, copies, dtypes, placement, registry, shapes, sources
from tensorway.core._native import Trait, View
from tensorway.core.device import Device
from tensorway.core.dtypes import DType
from tensorway.core.errors import ArgumentError, DeviceError, UnsupportedError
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


def borrow(value: object) -> Borrowed:
    if isinstance(value, Borrowed):
        return value
    backend = registry.backend_of(value)
    if backend is not None:
        view = backend.borrow(value)
    elif isinstance(value, sources.PYTHON_VALUES):
        view = sources.from_array(sources.from_python(value))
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
    rewrite: bool
    """Whether the kernel writes the values into new host memory."""
    move: Move | None
    reasons: list[Reason]
    nbytes: int

    def run(self, copy: bool | None = None) -> Native:
        if self.reasons:
            copies.check(self.target.name, self.reasons, self.nbytes, copy)
        result = self._result()
        if self.reasons:
            copies.record(self.reasons, self.nbytes)
        return result

    def _result(self) -> Native:
        source, view, move = self.source, self.view, self.move
        untouched = view is source.view and not self.rewrite
        if untouched and not move and source.backend is self.target and self.target.is_plain(source.value):
            return source.value  # type: ignore[no-any-return]
        if move and not view.device.on_host:
            view = move.carry(view, source.value if view is source.view else None)
            move = None
        if self.rewrite:
            view = self._rewritten(view, move.carrier if move else self.target)
        if move:
            view = move.carry(view)
        return self.target.receive(view)

    def _rewritten(self, view: View, holder: BaseBackend[Any]) -> View:
        order = self.order or range(view.rank)
        encoding = _encoding(self.dtype, holder)
        fresh = _native.allocate([view.shape[axis] for axis in order], self.dtype, None, encoding)
        _native.copy_values(view, fresh, order)
        return (
            fresh
            if fresh.shape == self.shape
            else _native.review(fresh, self.shape, self.dtype, None, encoding)
        )


def _encoding(dtype: DType, holder: BaseBackend[Any]) -> int:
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
    source = borrow(value)
    view = source.view
    dtype = dtype or view.dtype
    work: list[Reason] = []
    order = None
    result_shape = view.shape

    if dtype is not view.dtype:
        if view.dtype in dtypes.COMPLEX and dtype not in dtypes.COMPLEX and dtype is not dtypes.bool:
            raise UnsupportedError(
                f"cannot cast {view.dtype} to {dtype}: the imaginary part would be lost. "
                "Take the real part first."
            )
        work.append(Reason(f"the dtype changes from {view.dtype} to {dtype}", "dtype", asked=True))
    if layout is not None:
        order = shapes.axis_order(layout, view.rank)
        result_shape = tuple(view.shape[axis] for axis in order)
        if (dense := shapes.permuted_if_dense(view, order)) is not None:
            view, order = dense, None
        else:
            work.append(Reason(f"the layout {layout} moves the elements", "layout", asked=True))
    elif shape is not None:
        result_shape = shapes.resolve_shape(shape, view)
        if (same := shapes.reshaped(view, result_shape)) is not None:
            view = same
        else:
            text = f"no view of shape {result_shape} exists on byte strides {view.stride}"
            work.append(Reason(text, "reshape"))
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
        encoding = _encoding(dtype, target)
        nbytes = view.size if encoding else _native.measure(result_shape, dtype, None)[1]
    reasons = [*work]
    if move:
        reasons.append(Reason(f"it moves from {view.device} to {move.device}", "device", asked=True))
        nbytes += nbytes if work and view.device.on_host else view.nbytes
    if producer_copy := reasons_for(source.view, Trait.PRODUCER_COPY):
        reasons += producer_copy
        nbytes += view.nbytes
    return Plan(source, target, view, dtype, order, result_shape, bool(work), move, reasons, nbytes)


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
    **changes: Any,
) -> Native:
    """`value` in the target's framework. `changes` are `plan`'s dtype, device, layout and shape."""
    if not copy and not changes and target.exporter is not None:
        shared: Native | None = target.exporter.share(value, will_not_write)
        if shared is not None:
            return shared
    decision = plan(value, target, copy=copy, will_not_write=will_not_write, **changes)
    return decision.run(False if copy is False else None)
