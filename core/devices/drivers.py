"""What a device's driver does for the core, and whether one is at hand. Nothing loads until it is needed."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, Protocol

from tensorway.core import frameworks
from tensorway.core._native import Operation, Storage, View
from tensorway.core.errors import DeviceError, MissingFrameworkError, TensorwayError, gist
from tensorway.core.types.device import Device

LEGACY, PER_THREAD = 1, 2
"""The two default streams, as DLPack and CUDA number them."""


@dataclass(frozen=True, slots=True)
class Stream:
    """A device's stream, by its handle; by default, the legacy default stream."""

    device: Device
    handle: Any = LEGACY
    owner: object = field(default=None, compare=False)
    """The framework's object, which keeps the handle valid."""

    def __post_init__(self) -> None:
        if not self.handle:  # CUDA's own name for the legacy stream
            object.__setattr__(self, "handle", LEGACY)

    @property
    def is_default(self) -> bool:
        return self.handle in (LEGACY, PER_THREAD)

    @property
    def lasts(self) -> bool:
        """Whether the handle may be used at any later time."""
        return self.owner is not None or self.is_default

    @property
    def for_any_thread(self) -> Stream:
        # Each thread's default stream is ordered with the legacy one, in both directions.
        return replace(self, handle=LEGACY) if self.handle == PER_THREAD else self


Nest = tuple[list[int], list[tuple[int, list[int]]]]
"""Each operand's start, and the loops, outermost first: a length, and each operand's step.

The operands are the source, the destination, and a channel for each of three affine steps.
"""
Affine = tuple[Operation, float, bytes, bytes]
"""An arithmetic step's operation, factor, shifts and scales. See native/kernel/pipeline.h."""


class Loops(NamedTuple):
    """One copy, for a driver's kernel. Steps count bytes, or elements where those are bit-packed."""

    nests: list[Nest]
    blanks: list[Nest]
    """These write zeros."""
    affines: tuple[Affine, ...]


class Driver(Protocol):
    """Work is queued on the stream that is given. Ordering it against other streams is the caller's job."""

    def devices(self) -> Sequence[Device]: ...

    def kernel_obstacle(self, device: Device) -> str | None:
        """Why `run` cannot work on a device where all else does."""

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

    def allocate_for_download(self, size: int) -> Storage:
        """Host memory for a download: pinned while the pool lasts, but labelled as the CPU's."""

    def zero(self, address: int, size: int, stream: Stream) -> None: ...

    def copy(self, source: View, destination: View, stream: Stream) -> None:
        """Copies dense bytes. When it returns, it has finished with any side that is on the host."""

    def run(self, loops: Loops, source: View, destination: View, stream: Stream) -> None: ...


@cache
def _load(family: str) -> Driver | str:
    """The driver, or what is missing."""
    module, package = frameworks.DRIVERS[family]
    try:
        frameworks.require(package, f"driving {family} devices", family)
        driver: Driver = importlib.import_module(module).open_driver()
        return driver
    except (DeviceError, MissingFrameworkError) as error:
        return str(error).rstrip(".")
    except TensorwayError:
        raise
    except ImportError as error:  # a framework may bring some of the extra's packages, and not the rest
        return f"a package cannot be imported ({gist(error)}). Install the extra: tensorway[{family}]"
    except Exception as error:  # a broken install must not stop a framework from carrying data
        return f"the packages of tensorway[{family}] are broken ({type(error).__name__}: {gist(error)})"


def _family(device: Device) -> str:
    return device.kind.partition("_")[0]  # cuda_host and cuda_managed are CUDA's


def absence(device: Device) -> str | None:
    """What is missing to drive the device, for an error. None if nothing is, or no driver could."""
    if _family(device) not in frameworks.DRIVERS:
        return None
    driver = _load(_family(device))
    if isinstance(driver, str):
        return driver
    present = driver.devices()
    return None if device.index < len(present) else f"this machine has only {', '.join(map(str, present))}"


def find(device: Device) -> Driver | None:
    driver = _load(_family(device)) if _family(device) in frameworks.DRIVERS else ""
    return None if isinstance(driver, str) or device.index >= len(driver.devices()) else driver


def require(device: Device, purpose: str) -> Driver:
    if driver := find(device):
        return driver
    raise DeviceError(f"cannot {purpose}: {absence(device) or f'tensorway has no driver for {device.kind}'}")


def devices() -> list[Device]:
    found = (_load(family) for family in frameworks.DRIVERS)
    return [device for driver in found if not isinstance(driver, str) for device in driver.devices()]


def processor(device: Device) -> Device:
    """The device that works on memory of this kind, and holds the results."""
    return Device(_family(device), device.index) if device.kind.endswith("_managed") else device
