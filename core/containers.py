"""Applies a function to the tensors in nested dicts, lists, tuples and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tensorway.core import registry, sources
from tensorway.core.errors import ArgumentError, TensorwayError, located
from tensorway.core.outputs import Outputs

MAX_DEPTH = 100

_NEVER_TENSORS = (str, bytes, bytearray, int, float, complex, type(None))


def is_tensor(leaf: object) -> bool:
    """Inside a container, bytes are more likely a key or a text than a tensor."""
    if (backend := registry.backend_of(leaf)) is not None:
        return backend.is_tensor(leaf)
    return not isinstance(leaf, _NEVER_TENSORS) and sources.has_memory(leaf)


def is_text(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SUT"


def is_container(value: object) -> bool:
    if registry.backend_of(value) is not None:
        return False
    return isinstance(value, Mapping | list | tuple | Outputs) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type) and not sources.has_memory(value)
    )


def map_tensors(function: Callable[[Any], Any], value: object, reuses: bool = False) -> Any:
    """The same structure with `function` applied to each tensor; once, if it appears twice.

    With `reuses`, a container in which nothing changes is itself, so that changes to it reach its owner.
    """
    return _Walk(function, reuses).visit(value, 0)


def tensors_in(value: object) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: object) -> object:
        found.append(leaf)
        return leaf

    map_tensors(collect, value, reuses=True)
    return found


def _refilled(original: Any, contents: object, items: Iterable[tuple[Any, Any]]) -> Any:
    """A copy keeps what a subclass of dict or list carries: a default factory, a tokenizer's encodings."""
    twin = copy.copy(original)
    try:
        for key, item in items:
            twin[key] = item
    except (TypeError, NotImplementedError):  # an immutable one
        return type(original)(contents)
    if getattr(original, "__dict__", None) is original:  # its keys are its attributes
        twin.__dict__ = twin
    return twin


def _tuple_like(original: tuple[Any, ...], children: list[Any]) -> Any:
    """A subclass's constructor may take any arguments, so it is passed by."""
    try:
        twin = tuple.__new__(type(original), children)
    except TypeError:  # one made in C, such as torch.return_types.max
        return type(original)(children)
    getattr(twin, "__dict__", {}).update(getattr(original, "__dict__", {}))
    return twin


class _Walk:
    def __init__(self, function: Callable[[Any], Any], reuses: bool) -> None:
        self.function = function
        self.reuses = reuses
        # The original is kept beside its result so that its id cannot be reused.
        self.done: dict[int, tuple[object, Any]] = {}
        self.path: list[object] = []

    def visit(self, value: Any, depth: int) -> Any:
        if type(value) in _NEVER_TENSORS:
            return value
        if id(value) in self.done:
            return self.done[id(value)][1]
        if depth > MAX_DEPTH:
            raise ArgumentError(
                f"the containers are nested more than {MAX_DEPTH} deep, or contain themselves"
            )
        if is_container(value):
            result = self._rebuild(value, depth + 1)
        elif is_tensor(value):
            try:
                result = self.function(value)
            except TensorwayError as error:
                if self.path:
                    located(error, "at " + "".join(f"[{key!r}]" for key in self.path))
                raise
        else:
            return value
        self.done[id(value)] = (value, result)
        return result

    def _child(self, key: object, value: object, depth: int) -> Any:
        self.path.append(key)
        result = self.visit(value, depth)
        self.path.pop()
        return result

    def _rebuild(self, value: Any, depth: int) -> Any:
        if isinstance(value, Mapping | Outputs):
            items = {key: self._child(key, item, depth) for key, item in value.items()}
            if self.reuses and all(items[key] is item for key, item in value.items()):
                return value
            if isinstance(value, Outputs):
                return Outputs.from_items(items)
            plain = type(value) is dict or not isinstance(value, dict | UserDict)
            return items if plain else _refilled(value, items, items.items())
        if isinstance(value, list | tuple):
            children = [self._child(index, item, depth) for index, item in enumerate(value)]
            if (self.reuses or isinstance(value, tuple)) and all(map(operator.is_, children, value)):
                return value
            if isinstance(value, tuple):
                return _tuple_like(value, children)
            return children if type(value) is list else _refilled(value, children, enumerate(children))
        old = {
            each.name: getattr(value, each.name)
            for each in dataclasses.fields(value)
            if hasattr(value, each.name)
        }
        new = {name: self._child(name, item, depth) for name, item in old.items()}
        if self.reuses and all(new[name] is item for name, item in old.items()):
            return value
        # Not dataclasses.replace, which would run __post_init__ again and refuses init=False fields.
        record = copy.copy(value)
        for name, item in new.items():
            object.__setattr__(record, name, item)
        return record
