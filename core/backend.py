"""The Backend protocol, and the behaviour that all backends share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar, runtime_checkable

from tensorway.core import _native, dtypes, handoff, registry, streams
from tensorway.core._native import Exporter, Importer, View
from tensorway.core.borrowing import Scattered
from tensorway.core.device import CPU, Device, DeviceLike
from tensorway.core.dtypes import DType, DTypeLike
from tensorway.core.errors import ArgumentError, DeviceError, UnsupportedError, type_name
from tensorway.core.reasons import Reason, reasons_for
from tensorway.core.shapes import ENCODINGS, Shape, ShapeLike
from tensorway.core.streams import Stream

if TYPE_CHECKING:
    from tensorway.core.tensor import Tensor

Native = TypeVar("Native")


@runtime_checkable
class Backend(Protocol[Native]):
    """One framework's tensors. `tensorway.backend(name)` returns one."""

    name: str

    def owns(self, value: object) -> bool:
        """Whether the value is this framework's tensor. The answer depends on its type alone."""

    def to_tensor(self, value: Native) -> Tensor:
        """A Tensor on the value's memory, or on one copy if the memory alone is not the values."""

    def obstacles(self, tensor: Tensor) -> Sequence[Reason]:
        """Why this framework cannot share the tensor; empty if it can."""

    def from_tensor(self, tensor: Tensor) -> Native:
        """A value on the tensor's memory. Raises CopyRequiredError if there are obstacles."""

    def devices(self) -> Sequence[Device]:
        """The devices on which this framework can hold a tensor here."""

    def to_device(self, value: Native, device: DeviceLike) -> Native: ...

    def cast(self, value: Native, dtype: DTypeLike) -> Native: ...

    def reshape(self, value: Native, shape: ShapeLike) -> Native: ...


class BaseBackend(ABC, Generic[Native]):
    """Implements Backend from two tables, `dtypes` and `refuses`, and two hooks, `borrow` and `adopt`."""

    name: str
    dtypes: Collection[DType]
    refuses: int = ENCODINGS
    """The traits that this framework cannot share."""
    immutable = False
    """Whether its values never change, so that each is fit for its own framework however it lies."""
    falls_back = False
    """Whether a result that it cannot hold comes in NumPy, unless `returns` named this framework."""
    exporter: Exporter | None = None
    """The fast path to this framework, for some or all of its dtypes."""
    importers: Mapping[type, Importer] = {}
    """The fast path from this framework, by exact type."""

    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def borrow(self, value: Native) -> View | Scattered:
        """The value's memory as it lies, with any encodings noted. It reads no data."""

    @abstractmethod
    def adopt(self, view: View) -> Native:
        """A value on the memory of a view that has no obstacles."""

    def is_tensor(self, value: Native) -> bool:
        """False for a value of a type that it owns which a container's walk must leave alone."""
        return True

    def advice(self, value: object) -> str | None:
        """What to do with one of the framework's values that is no tensor."""
        return None

    def rebuilds(self, dtype: DType) -> Reason | None:
        """Why `adopt` copies elements of this dtype into a form of the framework's own, if it does."""
        return None

    def is_plain(self, value: Native) -> bool:
        """Whether the value itself can stand for the result of a hand-off to its own framework."""
        return True

    def dtype_of(self, dtype: object) -> DType | None:
        """The DType of one of this framework's dtype objects."""
        return None

    def require(self, dtype: DType, shape: Shape) -> None:
        """Raises unless this framework has a form for such a tensor."""
        if dtype not in self.dtypes:
            known = ", ".join(each.name for each in dtypes.ALL if each in self.dtypes)
            raise UnsupportedError(f"{self.name} has no {dtype} tensors. Cast to one of: {known}.")

    def require_on(self, device: Device, dtype: DType) -> None:
        """Raises if it has the dtype on the host alone."""

    def devices(self) -> Sequence[Device]:
        return (CPU,)

    def reaches(self, device: Device) -> bool:
        return device.on_host or device in self.devices()

    def lacks(self, device: Device) -> str | None:
        """Why a device is not among `devices()`, if the framework's build is the cause."""
        return None

    def default_device(self) -> Device:
        """Where a tensor from the host goes, if the framework holds none there."""
        return CPU

    def stream(self, device: Device) -> Stream | None:
        """The stream on which the caller's next work in this framework will run, if it has such a thing."""
        return None

    def admit(self, view: View, writes: bool) -> None:
        """Makes the framework's next work wait for a device tensor's data."""
        streams.lend(view, self.stream(view.device), writes)

    def allocate(self, shape: Shape, dtype: DType, device: Device) -> Native | None:
        """A dense value from the framework's own allocator, if that is the better home for a result."""
        return None

    def carries(self, here: Device, there: Device) -> bool:
        """Whether `transfer` can stand in for a driver."""
        if type(self).transfer is BaseBackend.transfer:
            return False
        return there in self.devices() and (here.on_host or here in self.devices())

    def transfer(self, value: Native, device: Device) -> Native:
        """A dense copy on another of `devices()`, made by the framework."""
        raise DeviceError(f"{self.name} cannot move tensors to {device}")

    def assign(self, destination: Native, values: Native) -> None:
        """Writes values on the host into a tensor on another of `devices()`."""
        raise DeviceError(f"{self.name} cannot write to its devices")

    def pin(self, value: Native) -> None:
        """Keeps the framework from moving or freeing the memory of a value that is now shared."""

    def receive(self, view: View, writes: bool = True) -> Native:
        if not view.device.on_host:
            self.admit(view, writes)
        # To a framework, pinned memory is host memory like any other.
        return self.adopt(_native.as_cpu(view))

    def obstacles(self, tensor: View) -> Sequence[Reason]:
        return reasons_for(View(tensor), self.refuses)

    def to_tensor(self, value: Native) -> Tensor:
        tensor: Tensor = handoff.hand_off(self._mine(value), registry.backend("tensorway"))
        return tensor

    def from_tensor(self, tensor: Tensor) -> Native:
        return handoff.hand_off(tensor, self, copy=False)

    def to_device(self, value: Native, device: DeviceLike) -> Native:
        return handoff.hand_off(self._mine(value), self, device=Device(device))

    def cast(self, value: Native, dtype: DTypeLike) -> Native:
        return handoff.hand_off(self._mine(value), self, dtype=dtypes.dtype(dtype))

    def reshape(self, value: Native, shape: ShapeLike) -> Native:
        return handoff.hand_off(self._mine(value), self, shape=shape)

    def _mine(self, value: Native) -> Native:
        if not self.owns(value):
            raise ArgumentError(
                f"the {self.name} backend was given a {type_name(value)}, which is not its tensor"
            )
        return value

    def __repr__(self) -> str:
        return f"<tensorway backend {self.name!r}>"
