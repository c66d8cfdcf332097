"""Moves between devices. tensorway has no driver of its own, so a framework carries the data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorway.core import _native, registry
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
    carrier: BaseBackend[Any]
    device: Device

    def obstacles(self, view: View, dtype: DType, shape: Shape, target: BaseBackend[Any]) -> list[Reason]:
        """What the host must rewrite, before the data leaves it or after it arrives."""
        if view.device.on_host:
            self.carrier.require(dtype, shape)
            return reasons_for(view, self.carrier.refuses & ~Trait.READ_ONLY)
        self.carrier.require(view.dtype, view.shape)
        return reasons_for(view, target.refuses & Trait.PACKED)

    def carry(self, view: View, value: object = None) -> View:
        """A dense copy on the device. `value` is the framework's value under the view, if there is one."""
        if not self.carrier.owns(value):
            if unfit := reasons_for(view, (self.carrier.refuses | ENCODINGS) & ~Trait.READ_ONLY):
                raise DeviceError(
                    f"{self.carrier.name} cannot fetch it from {view.device}: {'; '.join(unfit)}"
                )
            value = self.carrier.receive(view)
        moved = self.carrier.borrow(self.carrier.transfer(value, self.device))
        assert isinstance(moved, View)
        _native.describe(moved, view._meaning)
        return moved

    def assign(self, view: View, destination: View) -> None:
        """Writes dense host memory into a tensor on the device, of the same shape and dtype."""
        self.carrier.require(view.dtype, view.shape)
        if unfit := reasons_for(destination, self.carrier.refuses):
            raise DeviceError(f"{self.carrier.name} cannot write to it on {self.device}: {'; '.join(unfit)}")
        self.carrier.assign(self.carrier.receive(destination), self.carrier.receive(view))


def plan_move(
    here: Device, wanted: Device | None, source: BaseBackend[Any] | None, target: BaseBackend[Any]
) -> Move | None:
    """The move that brings a tensor to the wanted device, or None if it is there."""
    if wanted is None or wanted == here or (wanted == CPU and here.on_host):
        if not target.reaches(here):
            raise DeviceError(
                f"the tensor is on {here}, and {_has(target)}. Pass device='cpu' to copy it to the host."
            )
        return None
    if not target.reaches(wanted):
        raise DeviceError(f"cannot place a tensor on {wanted}: {_has(target)}")
    return _find(here, wanted, source, target)


def carrier_to(device: Device) -> Move:
    return _find(CPU, device)


def carrier_from(device: Device) -> Move:
    return _find(device, CPU)


def _find(here: Device, wanted: Device, *preferred: BaseBackend[Any] | None) -> Move:
    for carrier in (*preferred, *registry.loaded()):
        if carrier and wanted in carrier.devices() and (here.on_host or here in carrier.devices()):
            return Move(carrier, wanted)
    raise DeviceError(
        f"cannot move a tensor from {here} to {wanted}: no framework in use drives both "
        f"({'; '.join(map(_has, registry.loaded()))})"
    )


def _has(backend: BaseBackend[Any]) -> str:
    return f"{backend.name} has only {', '.join(map(str, backend.devices()))} here"
