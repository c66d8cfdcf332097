"""Makes a full backend of what a plugin defines, and keeps its faults away from other backends."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorway.core import _native, frameworks
from tensorway.core._native import Trait, View
from tensorway.core.backends.base import BaseBackend
from tensorway.core.copy import tracing
from tensorway.core.copy.reasons import KINDS, Reason
from tensorway.core.devices import streams
from tensorway.core.errors import PluginError, TensorwayError, UnsupportedError, gist, type_name
from tensorway.core.exchange.copied import Copied
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import dtypes
from tensorway.core.types.device import CPU, Device

_REFUSABLE = ("read_only", "not_dense", "negative_stride", "fractional_stride", "unaligned")
_NOT_TENSORS: tuple[object, ...] = (None, 1, 1.0, "", b"", [], (), {}, object(), np.zeros(1))


class PluginBackend(BaseBackend[Any]):
    def __init__(self, plugin: Any, label: str, packages: set[str]) -> None:
        self.plugin, self.label, self.packages = plugin, label, packages
        missing = [] if isinstance(getattr(plugin, "name", None), str) else ["name"]
        missing += [each for each in ("owns", "to_tensor", "from_tensor") if not self._has(each)]
        if missing:
            raise PluginError(f"{label} is not a backend: it has no {', '.join(missing)}")
        self.name = plugin.name
        whole_bytes = (each for each in dtypes.ALL if each.bits >= 8)
        self.dtypes = frozenset(map(dtypes.dtype, self._listed("dtypes", whole_bytes)))
        self._has_obstacles = self._has("obstacles")
        # A plugin that says nothing gets only what any framework can take.
        kinds = self._listed("refuses", () if self._has_obstacles else _REFUSABLE)
        if unknown := set(kinds) - set(_REFUSABLE):
            raise PluginError(f"{label} refuses {sorted(unknown)}. The kinds are: {', '.join(_REFUSABLE)}.")
        self.refuses = Trait.ENCODINGS | sum(KINDS[kind] for kind in set(kinds))
        for value in _NOT_TENSORS:
            if self._call("owns", value):
                raise PluginError(f"{label} claims to own a {type_name(value)}")
        self.devices()

    def _listed(self, member: str, default: Iterable[Any]) -> list[Any]:
        given = getattr(self.plugin, member, default)
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise PluginError(f"{self.label} has {member}={given!r}, where a list or a tuple belongs")
        return list(given)

    def _has(self, method: str) -> bool:
        return callable(getattr(self.plugin, method, None))

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self.plugin, method)(*arguments)
        except TensorwayError:
            raise
        except Exception as error:
            raise PluginError(
                f"{self.label} failed in {method}: {type(error).__name__}: {gist(error)}"
            ) from error

    def owns(self, value: object) -> bool:
        try:
            return bool(self._call("owns", value))
        except TensorwayError:
            if self.packages & frameworks.packages_of(value):
                raise
            return False  # the plugin's fault must not break another package's value

    def borrow(self, value: Any) -> View | Copied:
        tensor, made = tracing.apart(self._call, "to_tensor", value)
        if not isinstance(tensor, Tensor):
            raise PluginError(f"{self.label} gave a {type_name(tensor)} from to_tensor, not a Tensor")
        view = View(tensor)
        if not made:
            return view
        return Copied(Reason(f"the {self.name} plugin copies it ({made[0].reason})", "producer_copy"), view)

    def _overrides(self, hook: str) -> bool:
        return hook == "more_obstacles" and self._has_obstacles

    def more_obstacles(self, view: View) -> Sequence[Reason]:
        # A Tensor has no encodings, and the copy that resolves one lifts every other obstacle.
        if not self._has_obstacles or _native.traits(view) & Trait.ENCODINGS:
            return ()
        theirs = self._call("obstacles", _native.to_tensor(view))
        if not isinstance(theirs, list | tuple):
            raise PluginError(f"{self.label} gave a {type_name(theirs)} from obstacles, not a list")
        return [each if isinstance(each, Reason) else Reason(str(each)) for each in theirs]

    def adopt(self, view: View) -> Any:
        if self._has_obstacles and (
            left := [each for each in self.more_obstacles(view) if each.kind != "read_only"]
        ):
            raise UnsupportedError(f"{self.name} cannot take even a copy of the tensor: {'; '.join(left)}")
        return self._own(self._call("from_tensor", _native.to_tensor(view)), "from_tensor")

    def _own(self, value: object, method: str) -> Any:
        if not self.owns(value):
            raise PluginError(f"{self.label} gave a {type_name(value)} from {method}, which it does not own")
        return value

    def devices(self) -> Sequence[Device]:
        return tuple(map(Device, self._call("devices"))) if self._has("devices") else (CPU,)

    def admit(self, view: View, writes: bool) -> None:
        """A plugin names its stream to `__dlpack__`, or reads `Tensor.stream`."""
        streams.lend_unordered(view)

    def carries(self, here: Device, there: Device) -> bool:
        try:
            return self._has("to_device") and super().carries(here, there)
        except TensorwayError:
            return False  # another backend may be able to make this move

    def transfer(self, value: Any, device: Device) -> Any:
        return self._own(self._call("to_device", value, device), "to_device")
