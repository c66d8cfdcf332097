"""The Backend protocol, and the behaviour that all backends share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from tensorway.core import _native
from tensorway.core._native import Exporter, Importer, Target, Trait, View
from tensorway.core.copy.reasons import Reason, reasons_for
from tensorway.core.devices.backend import DeviceBackend
from tensorway.core.errors import ArgumentError, UnsupportedError, type_name
from tensorway.core.exchange.copied import Copied
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import dtypes
from tensorway.core.types.device import Device, DeviceLike
from tensorway.core.types.dtypes import DType, DTypeLike
from tensorway.core.types.shapes import Shape, ShapeLike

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


class BaseBackend(DeviceBackend, Generic[Native]):
    """Implements Backend from a few tables, one way in and one way out.

    The way in is `borrow`, or a built-in route from `importer`. The way out is `adopt`, or for some or all
    dtypes a built-in route in `exporter`.
    """

    dtypes: Collection[DType]
    doubtful: Collection[DType] = ()
    """The dtypes for which an override of `require` may still refuse a tensor."""
    rebuilt: Mapping[DType, Reason] = {}
    """The dtypes that `adopt` copies into a form of the framework's own, and why."""
    immutable = False
    """Whether its values never change, so that each is fit for its own framework however it lies."""
    falls_back = False
    """Whether a result that it cannot hold comes in NumPy, unless `returns` named this framework."""
    exporter: Exporter | None = None

    @cached_property
    def target(self) -> Target:
        """The tables, as the planner reads them."""
        certain = [each for each in self.dtypes if each not in self.doubtful]
        return Target(self, certain, *map(self._overrides, ("more_obstacles", "is_tensor", "mark_written")))

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(BaseBackend, hook)

    def importer(self, kind: type) -> Importer:
        """How to read values of a type that it owns."""
        return Importer((self.borrow,), self)

    def borrow(self, value: Native) -> View | Copied:
        """The value's memory as it lies, with any encodings noted. It reads no data."""
        raise NotImplementedError

    def refuse(self, value: Native) -> None:
        """Reading the value has failed. This may raise an error that names the cause better."""

    def adopt(self, view: View) -> Native:
        """A value on the memory of a view that has no obstacles."""
        raise NotImplementedError

    def more_obstacles(self, view: View) -> Sequence[Reason]:
        """Why it cannot share the view, beside the traits in `refuses`."""
        return ()

    def is_tensor(self, value: Native) -> bool:
        """False for a value of a type that it owns which a container's walk must leave alone."""
        return True

    def mark_written(self, value: Native) -> None:
        """tensorway is about to write to the value's memory."""

    def flatten(self, value: object) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
        """The children of a container that only this framework knows, and what rebuilds it from others."""
        return None

    def advice(self, value: object) -> str | None:
        """What to do with one of the framework's values that is no tensor."""
        return None

    def dtype_of(self, dtype: object) -> DType | None:
        """The DType of one of this framework's dtype objects."""
        return None

    def require(self, dtype: DType, shape: Shape) -> None:
        if dtype not in self.dtypes:
            known = ", ".join(each.name for each in dtypes.ALL if each in self.dtypes)
            raise UnsupportedError(f"{self.name} has no {dtype} tensors. Cast to one of: {known}.")

    def holds(self, dtype: DType, shape: Shape) -> bool:
        try:
            self.require(dtype, shape)
        except UnsupportedError:
            return False
        return True

    def obstacles(self, tensor: View) -> Sequence[Reason]:
        view = _native.with_bools_checked(tensor)
        return [*reasons_for(view, self.refuses | Trait.SCATTERED), *self.more_obstacles(view)]

    def to_tensor(self, value: Native) -> Tensor:
        return _native.as_tensor(self._mine(value))

    def from_tensor(self, tensor: Tensor) -> Native:
        return self._hand_off(tensor, copy=False)

    def to_device(self, value: Native, device: DeviceLike) -> Native:
        return self._hand_off(self._mine(value), device=Device(device))

    def cast(self, value: Native, dtype: DTypeLike) -> Native:
        return self._hand_off(self._mine(value), dtype=dtypes.dtype(dtype))

    def reshape(self, value: Native, shape: ShapeLike) -> Native:
        return self._hand_off(self._mine(value), shape=shape)

    def _hand_off(self, value: object, **options: Any) -> Native:
        result: Native = _native.hand_off(value, self, **options)
        return result

    def _mine(self, value: Native) -> Native:
        if not self.owns(value):
            raise ArgumentError(
                f"the {self.name} backend was given a {type_name(value)}, which is not its tensor"
            )
        return value

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "target"}

    def __repr__(self) -> str:
        return f"<tensorway backend {self.name!r}>"
