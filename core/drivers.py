"""What a device's driver does for the core, and whether one is at hand. Nothing loads until it is needed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Protocol

from tensorway.core import registry
from tensorway.core._native import Storage, View
from tensorway.core.device import Device
from tensorway.core.errors import DeviceError, MissingFrameworkError, TensorwayError, gist

if TYPE_CHECKING:
    from tensorway.core.programs import Loops
    from tensorway.core.streams import Stream


class Driver(Protocol):
    """Work is queued on the stream that is given. Ordering it against other streams is the caller's job."""

    def devices(self) -> Sequence[Device]: ...

    def device_of(self, address: int) -> Device:
        """Where a pointer leads. It raises for one that the driver does not know."""

    def order(self, before: Stream | Device, after: Stream) -> None:
        """Makes `after` wait for the work now queued on a stream, or on a device. The host does not wait."""

    def reclaim(self) -> None:
        """Waits a while for what `hold` keeps, when memory has run out."""

    def wait(self, stream: Stream) -> None:
        """Makes the host wait for the work that is queued on that one stream."""

    def hold(self, memory: object, device: Device, streams: Sequence[Stream] | None) -> None:
        """Keeps the object until the work now queued on these streams, or on any, is done. Nothing waits."""

    def allocate(self, size: int, stream: Stream) -> Storage:
        """Memory that is usable in that stream's order, and freed in it."""

    def allocate_pinned(self, size: int) -> Storage: ...

    def allocate_landing(self, size: int) -> Storage:
        """Host memory for a download: pinned while the pool lasts, but labelled as the CPU's."""

    def zero(self, address: int, size: int, stream: Stream) -> None: ...

    def copy(self, source: View, destination: View, stream: Stream) -> None:
        """Copies dense bytes. When it returns, it has finished with any side that is on the host."""

    def run(self, loops: Loops, source: View, destination: View, stream: Stream) -> None: ...


@cache
def _load(family: str) -> Driver | str:
    """The driver, or what is missing."""
    try:
        return registry.driver(family)
    except (DeviceError, MissingFrameworkError) as error:
        return str(error).rstrip(".")
    except TensorwayError:
        raise
    except Exception as error:  # a broken install must not stop a framework from carrying data
        return f"the packages of tensorway[{family}] are broken ({type(error).__name__}: {gist(error)})"


def _family(device: Device) -> str:
    return device.kind.partition("_")[0]  # cuda_host and cuda_managed are CUDA's


def absence(device: Device) -> str | None:
    """What is missing to drive the device, for an error. None if nothing is, or no driver could."""
    if _family(device) not in registry.DRIVERS:
        return None
    driver = _load(_family(device))
    if isinstance(driver, str):
        return driver
    present = driver.devices()
    return None if device.index < len(present) else f"this machine has only {', '.join(map(str, present))}"


def find(device: Device) -> Driver | None:
    driver = _load(_family(device)) if _family(device) in registry.DRIVERS else ""
    return None if isinstance(driver, str) or device.index >= len(driver.devices()) else driver


def require(device: Device, purpose: str) -> Driver:
    if driver := find(device):
        return driver
    raise DeviceError(f"cannot {purpose}: {absence(device) or f'tensorway has no driver for {device.kind}'}")


def devices() -> list[Device]:
    found = (_load(family) for family in registry.DRIVERS)
    return [device for driver in found if not isinstance(driver, str) for device in driver.devices()]


def processor(device: Device) -> Device:
    """The device that works on memory of this kind, and holds the results."""
    return Device(_family(device), device.index) if device.kind.endswith("_managed") else device
