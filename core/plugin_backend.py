"""Makes a full backend of what a plugin defines, and keeps the plugin's faults to itself."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorway.core import copies, dtypes, plugins, streams
from tensorway.core._native import View
from tensorway.core.backend import BaseBackend
from tensorway.core.borrowing import Scattered
from tensorway.core.device import CPU, Device
from tensorway.core.errors import PluginError, TensorwayError, UnsupportedError, gist, type_name
from tensorway.core.reasons import KINDS, Reason
from tensorway.core.shapes import ENCODINGS
from tensorway.core.tensor import TENSORS, Tensor

_REFUSABLE = ("read_only", "not_dense", "negative_stride", "fractional_stride", "unaligned")
_STRANGERS: tuple[object, ...] = (None, 1, 1.0, "", b"", [], (), {}, object(), np.zeros(1))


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
        # One that says nothing gets only what any framework can take.
        kinds = self._listed("refuses", () if self._has("obstacles") else _REFUSABLE)
        if unknown := set(kinds) - set(_REFUSABLE):
            raise PluginError(f"{label} refuses {sorted(unknown)}. The kinds are: {', '.join(_REFUSABLE)}.")
        self.refuses = ENCODINGS | sum(KINDS[kind] for kind in set(kinds))
        for stranger in _STRANGERS:
            if self._call("owns", stranger):
                raise PluginError(f"{label} claims to own a {type_name(stranger)}")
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
            if self.packages & plugins.packages_of(value):
                raise
            return False  # a stranger's value must not suffer for it

    def borrow(self, value: Any) -> View | Scattered:
        tensor, made = copies.apart(self._call, "to_tensor", value)
        if not isinstance(tensor, Tensor):
            raise PluginError(f"{self.label} gave a {type_name(tensor)} from to_tensor, not a Tensor")
        view = View(tensor)
        if not made:
            return view
        reason = Reason(f"the {self.name} plugin copies it ({made[0].reason})", "producer_copy")
        return Scattered(reason, view.shape, view.dtype, lambda _: None, view)

    def obstacles(self, tensor: View) -> Sequence[Reason]:
        view = View(tensor)
        found = [*super().obstacles(view)]
        # A Tensor has no encodings, and the copy that resolves one lifts every other obstacle.
        if self._has("obstacles") and not any(KINDS[each.kind] & ENCODINGS for each in found):
            theirs = self._call("obstacles", TENSORS.adopt(view))
            if not isinstance(theirs, list | tuple):
                raise PluginError(f"{self.label} gave a {type_name(theirs)} from obstacles, not a list")
            found += [each if isinstance(each, Reason) else Reason(str(each)) for each in theirs]
        return found

    def adopt(self, view: View) -> Any:
        if left := [each for each in self.obstacles(view) if each.kind != "read_only"]:
            raise UnsupportedError(f"{self.name} cannot take even a copy of the tensor: {'; '.join(left)}")
        streams.lend_unordered(view)
        return self._own(self._call("from_tensor", TENSORS.adopt(view)), "from_tensor")

    def _own(self, value: object, method: str) -> Any:
        if not self.owns(value):
            raise PluginError(f"{self.label} gave a {type_name(value)} from {method}, which it does not own")
        return value

    def devices(self) -> Sequence[Device]:
        return tuple(map(Device, self._call("devices"))) if self._has("devices") else (CPU,)

    def admit(self, view: View, writes: bool) -> None:
        """A plugin names its stream to `__dlpack__`, or reads `Tensor.stream`."""

    def carries(self, here: Device, there: Device) -> bool:
        try:
            return self._has("to_device") and super().carries(here, there)
        except TensorwayError:
            return False  # the move may be none of this plugin's business

    def transfer(self, value: Any, device: Device) -> Any:
        return self._own(self._call("to_device", value, device), "to_device")
