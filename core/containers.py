"""Applies a function to the tensors in nested dicts, lists, tuples and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

from tensorway.core import registry, sources
from tensorway.core.errors import ArgumentError, TensorwayError, located
from tensorway.core.outputs import Outputs

MAX_DEPTH = 100

_NEVER_TENSORS = (str, bytes, bytearray, int, float, complex, type(None))


def is_tensor(leaf: object) -> bool:
    """Inside a container, bytes are more likely a key or a text than a tensor."""
    if registry.backend_of(leaf) is not None:
        return True
    return not isinstance(leaf, _NEVER_TENSORS) and sources.has_memory(leaf)


def is_container(value: object) -> bool:
    if registry.backend_of(value) is not None:
        return False
    return isinstance(value, Mapping | list | tuple | Outputs) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type) and not sources.has_memory(value)
    )


def map_tensors(function: Callable[[Any], Any], value: object) -> Any:
    """The same structure with `function` applied to each tensor; once, if it appears twice."""
    return _Walk(function).visit(value, 0)


def tensors_in(value: object) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: object) -> object:
        found.append(leaf)
        return leaf

    map_tensors(collect, value)
    return found


class _Walk:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function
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
            if isinstance(value, Outputs):
                return Outputs.from_items(items)
            if type(value) is dict or not isinstance(value, dict | UserDict):
                return items
            # A copy keeps what the subclass carries: a default factory, a tokenizer's encodings.
            mapping = copy.copy(value)
            for key, item in items.items():
                mapping[key] = item
            return mapping
        if isinstance(value, list | tuple):
            children = [self._child(index, item, depth) for index, item in enumerate(value)]
            if type(value) is list:
                return children
            if isinstance(value, list):
                sequence = copy.copy(value)
                sequence[:] = children
                return sequence
            if all(new is old for new, old in zip(children, value, strict=True)):
                return value
            return getattr(type(value), "_make", type(value))(children)
        # Not dataclasses.replace, which would run __post_init__ again and refuses init=False fields.
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(
                    record, field.name, self._child(field.name, getattr(value, field.name), depth)
                )
        return record
