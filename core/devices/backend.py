"""The half of a backend that concerns devices. core/backends/definition.py describes what it calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.devices import streams
from tensorway.core.devices.drivers import Stream
from tensorway.core.errors import DeviceError, PluginError, TensorwayError, gist, type_name
from tensorway.core.types.device import CPU, Device
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape


class DeviceBackend(ABC):
    name: str
    refuses: int
    """The traits that this framework cannot share."""

    def __init__(self, members: Mapping[str, Any], label: str) -> None:
        """`members` are those that the definition has of its own."""
        self._members, self.label = members, label
        self.holds_host = "default_device" not in members
        self.allocates_on_host = bool(members.get("allocates_on_host"))

    def _call(self, method: str, *arguments: object) -> Any:
        """None if the definition lacks the method."""
        try:
            return self._members[method](*arguments) if method in self._members else None
        except Exception as error:
            self._blame(method, error)

    def _blame(self, method: str, error: Exception) -> NoReturn:
        if isinstance(error, TensorwayError | MemoryError):
            raise error
        raise PluginError(
            f"{self.label} failed in {method}: {type(error).__name__}: {gist(error)}"
        ) from error

    def _owned(self, value: object, method: str) -> Any:
        if _native.backend_of(value) is not self and not self.owns(value):
            raise PluginError(f"{self.label} gave a {type_name(value)} from {method}, which it does not own")
        return value

    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def require(self, dtype: DType, shape: Shape) -> None:
        """Raises unless this framework has a form for such a tensor."""

    def require_on(self, device: Device, dtype: DType, shape: Shape) -> None:
        """Raises if it has the dtype, but not there."""
        if limit := self._members.get("limits", {}).get(dtype):
            limit(dtype, shape, device)

    def devices(self) -> Sequence[Device]:
        return tuple(map(Device, self._call("devices"))) if "devices" in self._members else (CPU,)

    def reaches(self, device: Device) -> bool:
        return self.holds_host if device.on_host else device in self.devices()

    def lacks(self, device: Device) -> str | None:
        cause: str | None = self._call("lacks", device)
        return cause

    def default_device(self) -> Device:
        return Device(self._call("default_device") or CPU)

    def stream(self, device: Device) -> Stream | None:
        stream: Stream | None = self._call("stream", device)
        return stream

    def track(self, view: View, value: Any) -> View:
        """The view of a device value that came through DLPack, knowing the stream that produces its data."""
        tracked = self._call("track", _native.to_tensor(view), value)
        return streams.track_foreign(view, Stream(view.device)) if tracked is None else View(tracked)

    def admit(self, view: View, writes: bool) -> None:
        """Makes the framework's next work wait for a device tensor's data."""
        if "stream" in self._members:
            streams.lend(view, self.stream(view.device), writes)
        else:
            streams.lend_unordered(view)

    def receive(self, view: View, writes: bool = True) -> Any:
        """The framework's value on the memory of a view that has no obstacles."""
        return _native.export(self, view, writes)

    def allocate(self, shape: Shape, dtype: DType, device: Device) -> Any:
        return self._call("allocate", shape, dtype, device)

    def carries(self, here: Device, there: Device) -> bool:
        """Whether `transfer` can stand in for a driver."""
        try:
            devices = self.devices() if "to_device" in self._members else ()
        except TensorwayError:
            return False  # another backend may be able to make this move
        return there in devices and (here.on_host or here in devices)

    def transfer(self, value: Any, device: Device) -> Any:
        """A dense copy on another of `devices()`, made by the framework."""
        return self._owned(self._call("to_device", value, device), "to_device")

    def assign(self, destination: Any, values: Any) -> None:
        if "assign" not in self._members:
            raise DeviceError(f"{self.name} cannot write to its devices")
        self._call("assign", destination, values)
