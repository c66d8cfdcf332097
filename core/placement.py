"""Moves between devices: by a driver where there is one, and otherwise by a framework that drives both."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorway.core import _native, drivers, programs, registry, transfers
from tensorway.core._native import Trait, View
from tensorway.core.device import CPU, Device
from tensorway.core.dtypes import DType
from tensorway.core.errors import DeviceError
from tensorway.core.reasons import Reason, reasons_for
from tensorway.core.shapes import ENCODINGS, Shape

if TYPE_CHECKING:
    from tensorway.core.backend import BaseBackend


@dataclass(slots=True)
class Move:
    """By the driver, which carries dense bytes. Any other work is done first, where the tensor lies."""

    device: Device
    asked = True

    def obstacles(self, view: View, dtype: DType, shape: Shape, target: BaseBackend[Any]) -> list[Reason]:
        """What must be rewritten, before the data leaves or after it arrives."""
        return reasons_for(view, Trait.NOT_DENSE | target.refuses & (ENCODINGS | Trait.PACKED))

    def comes_first(self, view: View) -> bool:
        """Whether the rewriting has to wait until the data has arrived."""
        return False

    def holder(self, target: BaseBackend[Any]) -> BaseBackend[Any]:
        """The framework in whose form the data travels."""
        return target

    def carry(
        self, view: View, value: object = None, target: BaseBackend[Any] | None = None
    ) -> tuple[Any, View]:
        """A dense copy on the device, and the target's value if it allocated that.

        `value` is the framework's value under the view, if there is one.
        """
        if _native.traits(view) & (Trait.NOT_DENSE | ENCODINGS & ~Trait.UNPACKED):
            view = dense_copy(view)
        encoding = _native.traits(view) & Trait.UNPACKED
        result, moved = transfers.fresh(view.shape, view.dtype, encoding, self.device, view, target)
        transfers.copy(view, moved)
        _native.describe(moved, view._meaning)
        return result, moved


class ImpliedMove(Move):
    """To a framework that holds no tensors on the host."""

    asked = False


@dataclass(slots=True)
class FrameworkMove(Move):
    carrier: BaseBackend[Any]

    def obstacles(self, view: View, dtype: DType, shape: Shape, target: BaseBackend[Any]) -> list[Reason]:
        if view.device.on_host:
            self.carrier.require(dtype, shape)
            return reasons_for(view, self.carrier.refuses & ~Trait.READ_ONLY)
        self.carrier.require(view.dtype, view.shape)
        return reasons_for(view, target.refuses & Trait.PACKED)

    def comes_first(self, view: View) -> bool:
        return not view.device.on_host

    def holder(self, target: BaseBackend[Any]) -> BaseBackend[Any]:
        return self.carrier

    def carry(
        self, view: View, value: object = None, target: BaseBackend[Any] | None = None
    ) -> tuple[Any, View]:
        if not self.carrier.owns(value):
            if unfit := reasons_for(view, (self.carrier.refuses | ENCODINGS) & ~Trait.READ_ONLY):
                raise DeviceError(
                    f"{self.carrier.name} cannot fetch it from {view.device}: {'; '.join(unfit)}"
                )
            value = self.carrier.receive(view, writes=False)
        moved = self.carrier.borrow(self.carrier.transfer(value, self.device))
        if not isinstance(moved, View):
            raise DeviceError(f"{self.carrier.name} cannot share what it moved: {moved.reason}")
        _native.describe(moved, view._meaning)
        return None, moved

    def assign(self, view: View, destination: View) -> None:
        """Writes dense host memory into a tensor on the device, of the same shape and dtype."""
        self.carrier.require(view.dtype, view.shape)
        if unfit := reasons_for(destination, self.carrier.refuses):
            raise DeviceError(f"{self.carrier.name} cannot write to it on {self.device}: {'; '.join(unfit)}")
        self.carrier.assign(self.carrier.receive(destination), self.carrier.receive(view))


def home(view: View) -> Device:
    """Where new memory for the view's values goes. That for pinned memory is ordinary."""
    return CPU if view.device.on_host else drivers.processor(view.device)


def dense_copy(view: View) -> View:
    """The stored elements, dense and with no encoding, where they lie."""
    _, dense = transfers.fresh(view.shape, view.dtype, 0, home(view), view)
    _native.describe(dense, view._meaning)
    transfers.run(programs.for_storage(view, dense), view, dense)
    return dense


def carried(view: View, device: Device) -> View:
    """A dense copy on another device."""
    return find(view.device, device).carry(view)[1]


def plan_move(
    here: Device, wanted: Device | None, source: BaseBackend[Any] | None, target: BaseBackend[Any]
) -> Move | None:
    """The move that brings a tensor to the wanted device, or None if it is there."""
    if wanted is None and here.on_host and not target.reaches(here):
        there = target.default_device()
        return ImpliedMove(there) if drivers.find(there) else find(here, there, source, target)
    if wanted is None or wanted == here or (wanted == CPU and here.on_host):
        if not target.reaches(here):
            advice = "" if here.on_host else " Pass device='cpu' to copy it to the host."
            raise DeviceError(f"the tensor is on {here}, and {_has(target)}.{advice}")
        return None
    if not target.reaches(wanted):
        causes = filter(None, (_has(target), target.lacks(wanted), drivers.absence(wanted)))
        raise DeviceError(f"cannot place a tensor on {wanted}: {'; '.join(causes)}")
    return find(here, wanted, source, target)


def find(here: Device, wanted: Device, *preferred: BaseBackend[Any] | None) -> Move:
    ends = [wanted] * (wanted != CPU) + [here] * (not here.on_host)
    if all(map(drivers.find, ends)) and drivers.processor(wanted) == wanted:
        return Move(wanted)
    return by_framework(here, wanted, *preferred)


def by_framework(here: Device, wanted: Device, *preferred: BaseBackend[Any] | None) -> FrameworkMove:
    for carrier in (*preferred, *registry.loaded()):
        if carrier and carrier.carries(here, wanted):
            return FrameworkMove(wanted, carrier)
    missing = dict.fromkeys(filter(None, map(drivers.absence, (wanted, here))))
    raise DeviceError(
        f"cannot move a tensor from {here} to {wanted}: "
        f"{'; '.join(missing) or 'no driver or framework in use reaches both'}"
    )


def _has(backend: BaseBackend[Any]) -> str:
    devices = ", ".join(map(str, backend.devices()))
    return f"{backend.name} has only {devices} here" if devices else f"{backend.name} has no device here"
