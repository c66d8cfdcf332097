"""Walks a model's arguments or results by dotted name, into objects of any class, such as a KV cache."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np

from tensorway.core import _native
from tensorway.core.errors import ArgumentError
from tensorway.core.exchange import containers

PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})


def is_tensor(leaf: object) -> bool:
    """An array of strings or objects is a constant, like any other value that an export cannot take."""
    return _native.is_tensor(leaf) and not (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUT")


def leaves(value: object) -> dict[str, Any]:
    """Tensors, constants and empty containers, by name. An object that is met twice is read once."""
    found: dict[str, Any] = {}
    seen: set[int] = set()

    def visit(item: Any, name: str, depth: int) -> None:
        children = _children(item, depth)
        if not children:
            if name in found:
                raise ArgumentError(f"two values would both be named {name!r}")
            found[name] = item
        elif id(item) not in seen:
            if not _native.is_container(item):
                seen.add(id(item))
            for key, child in _labelled(item, children):
                visit(child, f"{name}.{key}" if depth else str(key), depth + 1)

    visit(value, "", 0)
    return found


def tensors(value: object) -> dict[str, Any]:
    return {name: leaf for name, leaf in leaves(value).items() if is_tensor(leaf)}


def rebuilt(value: Any, change: Callable[[str, Any], Any]) -> Any:
    """New containers and objects like the value's, around `change(name, leaf)` for each leaf.

    State that has no name, such as a random generator's, stays shared with the value.
    """
    twins: dict[int, Any] = {}

    def visit(item: Any, name: str, depth: int) -> Any:
        if id(item) in twins:
            return twins[id(item)]
        children = _children(item, depth)
        if children is None:
            return change(name, item)
        is_object = not _native.is_container(item) and not isinstance(item, deque)
        if is_object:  # before its attributes, which may refer back to it
            twins[id(item)] = copy.copy(item)
        made = [
            visit(child, f"{name}.{key}" if depth else str(key), depth + 1)
            for key, child in _labelled(item, children)
        ]
        if is_object:
            for key, child in zip(children, made, strict=True):
                object.__setattr__(twins[id(item)], key, child)
            return twins[id(item)]
        if isinstance(item, deque):
            return deque(made, item.maxlen)
        contents = dict(zip(children, made, strict=True)) if isinstance(children, dict) else made
        return contents if type(item) is type(contents) else containers.with_children(item, contents)

    return visit(value, "", 0)


def same_constant(ours: Any, theirs: Any) -> bool:
    """For two leaves that are not tensors."""
    if ours is theirs:
        return True
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, np.ndarray):
        return np.array_equal(ours, theirs)
    return _children(ours, 0) is not None or bool(ours == theirs or (ours != ours and theirs != theirs))


def _labelled(item: Any, children: dict[Any, Any] | list[Any]) -> Iterable[tuple[object, Any]]:
    if isinstance(children, dict):
        return children.items()
    return zip(getattr(item, "_fields", range(len(children))), children, strict=True)


def _children(value: Any, depth: int) -> dict[Any, Any] | list[Any] | None:
    """None for what is kept whole."""
    kind = type(value)
    if kind in PLAIN or _native.is_tensor(value):
        return None
    if depth > _native.MAX_DEPTH:
        raise ArgumentError(
            f"the values are nested more than {_native.MAX_DEPTH} deep, or contain themselves"
        )
    if kind is dict or kind is list:
        return value  # type: ignore[no-any-return]
    if _native.is_container(value):
        return containers.children_of(value)
    if isinstance(value, deque):
        return list(value)
    # While PyTorch traces, a length is an object that acts as a number.
    if callable(value) or isinstance(value, Enum | ModuleType) or hasattr(kind, "__int__"):
        return None
    if not hasattr(value, "__dict__") and not getattr(kind, "__slots__", None):
        return None
    try:
        if copy.copy(value) is value:  # as a logger is
            return None
    except (TypeError, RuntimeError):  # a file, a session, a lock
        return None
    state: Any = object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return {**(attributes or {}), **(slots or {})}
