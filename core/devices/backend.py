"""The half of a backend that concerns devices. A framework for the host alone overrides none of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorway.core import _native
from tensorway.core._native import Trait, View
from tensorway.core.devices import streams
from tensorway.core.devices.drivers import Stream
from tensorway.core.errors import DeviceError
from tensorway.core.types.device import CPU, Device
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape


class DeviceBackend:
    name: str
    refuses: int = Trait.ENCODINGS
    """The traits that this framework cannot share."""
    holds_host = True
    """Whether it has tensors in the host's memory at all."""
    allocates_on_host = False
    """Whether `allocate` is asked for host memory too."""

    def owns(self, value: object) -> bool:
        return False

    def require(self, dtype: DType, shape: Shape) -> None:
        """Raises unless this framework has a form for such a tensor."""

    def require_on(self, device: Device, dtype: DType) -> None:
        """Raises if it has the dtype on the host alone."""

    def devices(self) -> Sequence[Device]:
        return (CPU,)

    def reaches(self, device: Device) -> bool:
        return self.holds_host if device.on_host else device in self.devices()

    def lacks(self, device: Device) -> str | None:
        """Why a device is not among `devices()`, if the framework's build is the cause."""
        return None

    def default_device(self) -> Device:
        """Where a tensor from the host goes, if the framework holds none there."""
        return CPU

    def stream(self, device: Device) -> Stream | None:
        """The stream on which the caller's next work in this framework will run, if it has such a thing."""
        return None

    def track(self, view: View, value: Any) -> View:
        """The view of a device value that came through DLPack, knowing the stream that produces its data."""
        return streams.track_foreign(view, Stream(view.device))

    def admit(self, view: View, writes: bool) -> None:
        """Makes the framework's next work wait for a device tensor's data."""
        streams.lend(view, self.stream(view.device), writes)

    def receive(self, view: View, writes: bool = True) -> Any:
        """The framework's value on the memory of a view that has no obstacles."""
        return _native.export(self, view, writes)

    def allocate(self, shape: Shape, dtype: DType, device: Device) -> Any:
        """A dense value from the framework's own allocator, or None to leave the allocation to tensorway."""
        return None

    def carries(self, here: Device, there: Device) -> bool:
        """Whether `transfer` can stand in for a driver."""
        if type(self).transfer is DeviceBackend.transfer:
            return False
        return there in self.devices() and (here.on_host or here in self.devices())

    def transfer(self, value: Any, device: Device) -> Any:
        """A dense copy on another of `devices()`, made by the framework."""
        raise DeviceError(f"{self.name} cannot move tensors to {device}")

    def assign(self, destination: Any, values: Any) -> None:
        """Writes values on the host into a tensor on another of `devices()`."""
        raise DeviceError(f"{self.name} cannot write to its devices")
