"""Backend: what a caller sees of a framework, and the one class that makes it from a definition."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from tensorway.core import _native, frameworks, pickling
from tensorway.core._native import Target, Trait, View
from tensorway.core.backends.definition import BackendDefinition, Exporter, Importer
from tensorway.core.copy import tracing
from tensorway.core.copy.reasons import KINDS, Reason, reasons_for
from tensorway.core.devices.backend import DeviceBackend
from tensorway.core.errors import ArgumentError, PluginError, TensorwayError, UnsupportedError, type_name
from tensorway.core.exchange.copied import Copied
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import dtypes
from tensorway.core.types.device import CPU, Device, DeviceLike
from tensorway.core.types.dtypes import DType, DTypeLike
from tensorway.core.types.shapes import Shape, ShapeLike

_USUALLY_REFUSED = ("read_only", "not_dense", "negative_stride", "fractional_stride", "unaligned")
_REFUSABLE = (*_USUALLY_REFUSED, "packed")
# A definition that is no BackendDefinition may use other names for purposes of its own.
_BASIC = (
    "name",
    "owns",
    "to_tensor",
    "from_tensor",
    "dtypes",
    "refuses",
    "obstacles",
    "devices",
    "to_device",
)
_ALL = ("name", *(name for name in vars(BackendDefinition) if not name.startswith("_")))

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


def _equals_only_itself(value: object) -> bool:
    return next(base for base in type(value).__mro__ if "__eq__" in vars(base)) is object


def _members_of(definition: object) -> dict[str, Any]:
    """Those that it has of its own."""
    found = {}
    for name in _ALL if isinstance(definition, BackendDefinition) else _BASIC:
        member, default = getattr(definition, name, None), getattr(BackendDefinition, name, None)
        is_inherited = (
            isinstance(definition, BackendDefinition) and getattr(member, "__func__", member) is default
        )
        if hasattr(definition, name) and not is_inherited and (callable(member) or not callable(default)):
            found[name] = member
    return found


class BaseBackend(DeviceBackend, Generic[Native]):
    """It checks the definition, and keeps that one's faults away from other backends."""

    def __init__(self, definition: object, label: str | None = None, packages: Collection[str] = ()) -> None:
        """`packages` define the types of a plugin's values."""
        members = _members_of(definition)
        super().__init__(members, label or f"the {members.get('name')} backend")
        self.definition, self.packages = definition, set(packages)
        missing = [] if isinstance(members.get("name"), str) else ["name"]
        ways = (("owns",), ("to_tensor", "importer"), ("from_tensor", "exporter"))
        if missing := missing + [names[0] for names in ways if members.keys().isdisjoint(names)]:
            raise PluginError(f"{self.label} is not a backend: it has no {', '.join(missing)}")
        self.name = members["name"]
        self._read_dtypes()
        self.refuses = self._refused_traits()
        self.rebuilt = dict(members.get("rebuilt", {}))
        self.immutable = bool(members.get("immutable"))
        exporter: Exporter | None = members.get("exporter")
        self.exporter = exporter and _native.Exporter(**vars(exporter))
        certain = self.dtypes.difference(members.get("limits", ()))
        self.target = Target(
            self, certain, *(name in members for name in ("obstacles", "is_tensor", "mark_written"))
        )

    def _listed(self, member: str, default: Iterable[Any]) -> list[Any]:
        given = self._members.get(member, default)
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise PluginError(f"{self.label} has {member}={given!r}, where a list or a tuple belongs")
        return list(given)

    def _read_dtypes(self) -> None:
        self.dtypes = frozenset(map(dtypes.dtype, self._listed("dtypes", BackendDefinition.dtypes)))
        given = self._members.get("dtypes")
        pairs = (
            given.items()
            if isinstance(given, Mapping) and isinstance(self.definition, BackendDefinition)
            else ()
        )
        self._spellings = [(theirs, dtypes.dtype(ours)) for ours, theirs in pairs]
        # The planner finds these at once. One that can equal a string could shadow a name.
        dtypes.SPELLINGS.update(each for each in self._spellings if _equals_only_itself(each[0]))

    def _refused_traits(self) -> int:
        # A definition that says nothing gets only what any framework can take.
        kinds = set(self._listed("refuses", () if "obstacles" in self._members else _USUALLY_REFUSED))
        if unknown := kinds.difference(_REFUSABLE):
            raise PluginError(
                f"{self.label} refuses {sorted(unknown)}. The kinds are: {', '.join(_REFUSABLE)}."
            )
        takes = Trait.UNPACKED * ("packed" in kinds)
        takes |= Trait.LOOSE_BOOLS * bool(self._members.get("takes_any_bool_byte"))
        return Trait.ENCODINGS & ~takes | sum(KINDS[kind] for kind in kinds)

    def owns(self, value: object) -> bool:
        try:
            return bool(self._call("owns", value))
        except TensorwayError:
            if self.packages & frameworks.packages_of(value):
                raise
            return False  # the fault must not break another package's value

    # The planner calls these.

    def importer(self, kind: type) -> _native.Importer:
        given: Importer = self._call("importer", kind) or Importer((self._borrow,))
        return _native.Importer(backend=self, **vars(given))

    def _borrow(self, value: Native) -> View | Copied:
        found, made = tracing.apart(self._call, "to_tensor", value)
        if not isinstance(found, Tensor | Copied):
            raise PluginError(f"{self.label} gave a {type_name(found)} from to_tensor, not a Tensor")
        if not made or isinstance(found, Copied):
            return found
        return Copied(Reason(f"the {self.name} plugin copies it ({made[0].reason})", "producer_copy"), found)

    def adopt(self, tensor: Tensor) -> Any:
        return self._owned(self._call("from_tensor", tensor), "from_tensor")

    def more_obstacles(self, view: View) -> Sequence[Reason]:
        # A Tensor has no encodings, and the copy that resolves one lifts every other obstacle.
        if "obstacles" not in self._members or _native.traits(view) & (Trait.ENCODINGS | Trait.SCATTERED):
            return ()
        theirs = self._call("obstacles", _native.to_tensor(view))
        if not isinstance(theirs, list | tuple):
            raise PluginError(f"{self.label} gave a {type_name(theirs)} from obstacles, not a list")
        return theirs and [each if isinstance(each, Reason) else Reason(str(each)) for each in theirs]

    def check_copy(self, view: View) -> None:
        if left := [each for each in self.more_obstacles(view) if each.kind != "read_only"]:
            raise UnsupportedError(f"{self.name} cannot take even a copy of the tensor: {'; '.join(left)}")

    def refuse(self, value: Native) -> None:
        self._call("refuse", value)

    def is_tensor(self, value: Native) -> bool:
        return bool(self._call("is_tensor", value))

    def mark_written(self, value: Native) -> None:
        self._call("mark_written", value)

    def flatten(self, value: object) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
        return self._call("flatten", value)  # type: ignore[no-any-return]

    def dtype_of(self, dtype: object) -> DType | None:
        """The DType of one of this framework's dtype objects."""
        matches = (
            ours for theirs, ours in self._spellings if type(theirs) is type(dtype) and theirs == dtype
        )
        return next(matches, None)

    def require(self, dtype: DType, shape: Shape) -> None:
        if dtype not in self.dtypes:
            known = ", ".join(each.name for each in dtypes.ALL if each in self.dtypes)
            raise UnsupportedError(f"{self.name} has no {dtype} tensors. Cast to one of: {known}.")
        self.require_on(CPU, dtype, shape)

    def holds(self, dtype: DType, shape: Shape) -> bool:
        try:
            self.require(dtype, shape)
        except UnsupportedError:
            return False
        return True

    # The Backend protocol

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

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce("Backend", name=self.name)

    def __repr__(self) -> str:
        return f"<tensorway backend {self.name!r}>"
