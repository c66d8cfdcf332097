"""Opens and rebuilds containers for the native walk, which knows only exact dicts, lists and tuples."""

from __future__ import annotations

import copy
import dataclasses
import operator
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tensorway.core import _native, frameworks
from tensorway.core.exchange import foreign
from tensorway.core.types.outputs import Outputs

_NEVER_TENSORS = (str, bytes, bytearray, int, float, complex, type(None))


def is_foreign_tensor(leaf: object) -> bool:
    """For a value of no backend. Inside a container, bytes are more likely a key or a text than a tensor."""
    return not isinstance(leaf, _NEVER_TENSORS) and foreign.has_memory(leaf)


def is_text(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SUT"


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _flattened(value: object) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The children of a container that only a framework knows, such as a pytree, and how to rebuild it."""
    if sys.modules.get("jax"):
        frameworks.load(next(each for each in frameworks.ADAPTERS if each.name == "jax"))
    return next(filter(None, (each.flatten(value) for each in frameworks.loaded_backends())), None)


def has_children(value: object, enters_pytrees: bool = False) -> bool:
    """For a value of no backend."""
    return isinstance(value, Mapping | list | tuple | Outputs) or (
        not foreign.has_memory(value) and (_is_record(value) or (enters_pytrees and bool(_flattened(value))))
    )


def children_of(value: Any) -> dict[Any, Any] | list[Any]:
    if isinstance(value, Mapping | Outputs):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if not _is_record(value) and (flat := _flattened(value)):
        return flat[0]
    names = (each.name for each in dataclasses.fields(value))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def with_children(value: Any, children: Any) -> Any:
    """A container like the value, around what the walk made of `children_of`."""
    if isinstance(value, Outputs):
        return Outputs.from_items(children)
    if isinstance(value, Mapping):
        return (
            _refilled(value, children, children.items()) if isinstance(value, dict | UserDict) else children
        )
    if isinstance(value, tuple):
        return _tuple_like(value, children)
    if isinstance(value, list):
        return _refilled(value, children, enumerate(children))
    if not _is_record(value) and (flat := _flattened(value)):
        before, rebuild = flat
        # One whose class insists on its own framework's arrays is left alone, like any other object.
        with suppress(TypeError, ValueError, AssertionError, AttributeError):
            return rebuild(children) if any(map(operator.is_not, before, children)) else value
        return value
    # Not dataclasses.replace, which would run __post_init__ again and refuses init=False fields.
    record = copy.copy(value)
    for name, item in children.items():
        object.__setattr__(record, name, item)
    return record


def tensors_in(value: object) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: object) -> object:
        found.append(leaf)
        return leaf

    _native.map_tensors(collect, value, reuses=True)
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
    """A subclass's constructor may take any arguments, so it is not called."""
    try:
        twin = tuple.__new__(type(original), children)
    except TypeError:  # one made in C, such as torch.return_types.max
        return type(original)(children)
    getattr(twin, "__dict__", {}).update(getattr(original, "__dict__", {}))
    return twin
