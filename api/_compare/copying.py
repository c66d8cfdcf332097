"""Copies a call's inputs, of whatever class, so that a model cannot change the caller's."""

from __future__ import annotations

import copy
import io
import pickle
from collections import UserDict
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, GeneratorType, ModuleType
from typing import Any

from tensorway.core import _native
from tensorway.core.backends.neutral import TENSORS
from tensorway.core.copy.reasons import Reason
from tensorway.core.errors import InputError, TensorwayError, gist, type_name
from tensorway.core.exchange import containers, nesting
from tensorway.core.types.device import Device

_FRESH = Reason("each model gets its own inputs, as it may write to them", "copy", asked=True)
_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)


def fresh(values: dict[Any, Any], device: Device | None = None) -> dict[Any, Any]:
    """With `device`, the tensors are put where a model on that device can take them."""
    copies: dict[int, Any] = {}

    def unshared(value: Any) -> Any:
        """For what `map_tensors` leaves as it is."""
        if type(value) in nesting.PLAIN or _native.is_tensor(value):
            return value
        if not _native.is_container(value):
            if id(value) not in copies:
                copies[id(value)] = _Copier(device).copy(value)
            return copies[id(value)]
        items = containers.children_of(value)
        names = items if isinstance(items, dict) else {}
        twin = containers.with_children(
            value, {key: unshared(items[key]) for key in names} if names is items else [*map(unshared, items)]
        )
        attributes = getattr(twin, "__dict__", {})
        for name in attributes.keys() - names.keys() - ({"data"} if isinstance(twin, UserDict) else set()):
            attributes[name] = _Copier(device).copy(attributes[name])
        return twin

    own = {
        name: _native.map_tensors(lambda leaf: _tensor(leaf, device), each) for name, each in values.items()
    }
    return {name: unshared(each) for name, each in own.items()}


def _tensor(leaf: Any, device: Device | None, is_hidden: bool = False) -> Any:
    """A Model takes any framework's tensors, and carries them from the host, unless an object hides them."""
    if not nesting.is_tensor(leaf):
        return copy.deepcopy(leaf)
    backend = _native.backend_of(leaf)
    if backend is None:
        leaf, backend = _native.as_tensor(leaf), TENSORS
    here = _native.describe(leaf)[0].device
    if device is None or here == device or (here.on_host and (device.on_host or not is_hidden)):
        return _native.hand_off(leaf, backend, why=_FRESH)
    if device in backend.devices():
        return _native.hand_off(leaf, backend, device=device)
    if is_hidden:
        return _native.hand_off(leaf, backend, why=_FRESH)
    return _native.hand_off(leaf, TENSORS, device=device)


def _set_attributes(target: object, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(target).update(attributes)
    for name, value in slots.items():
        object.__setattr__(target, name, value)


class _Copier(pickle.Pickler):
    """A deep copy that treats tensors itself, which `copy.deepcopy` has no hook for.

    PyTorch 2.13 refuses to deep-copy a tensor with a gradient history, as in a cache from an ordinary call.
    """

    def __init__(self, device: Device | None) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._device = device
        self._aside: dict[int, tuple[Any, Any]] = {}
        """By id, each object that bypasses the pickle, and its copy."""

    def copy(self, value: object) -> Any:
        aside = self._aside

        class Reader(pickle.Unpickler):
            def persistent_load(self, pid: int) -> Any:
                return aside[pid][1]

        try:
            self.dump(value)
            return Reader(io.BytesIO(self._file.getvalue())).load()
        except Exception as error:
            raise InputError(
                f"cannot copy an input, a {type_name(value)}, and each model needs its own: {gist(error)}"
            ) from error

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) in nesting.PLAIN or type(obj) in (list, tuple, dict):
            return None
        if id(obj) not in self._aside and (twin := self._twin(obj)) is not None:
            self._aside[id(obj)] = obj, twin
        return id(obj) if id(obj) in self._aside else None

    def reducer_override(self, obj: Any) -> Any:
        """pickle would ask a proxy's `__getattr__` for `__setstate__` before the proxy has its target."""
        if not hasattr(type(obj), "__getattr__") or hasattr(type(obj), "__setstate__"):
            return NotImplemented
        parts = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return (*parts, _set_attributes) if len(parts) == 5 else parts

    def _twin(self, value: Any) -> Any:
        """None leaves it to the pickle."""
        if isinstance(value, _CODE) or type(value) is object:  # a bare object is a marker, known by identity
            return value
        if _native.backend_of(value) is not None:
            with suppress(TensorwayError):  # such as a sparse tensor
                return _tensor(value, self._device, True)
        if hasattr(type(value), "__deepcopy__"):
            with suppress(RuntimeError):
                return copy.deepcopy(value)
        try:
            is_global = isinstance(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str)
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError):
            # A lock or a file can be shared. The first model would use a generator up.
            return None if isinstance(value, GeneratorType) else value
        return value if is_global else None
