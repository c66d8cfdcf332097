"""The tensors in a model's inputs and outputs, which may lie in containers that only a framework knows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorway.core import _native
from tensorway.core.errors import ArgumentError
from tensorway.core.exchange import containers

_CONTAINERS = (dict, list, tuple)


def map_tensors(
    function: Callable[[Any], Any], value: Any, reuses: bool = False, pytrees: bool = False
) -> Any:
    """The value with `function(tensor)` in place of each tensor. One that occurs twice is mapped once.

    reuses: a container in which nothing changes is kept, rather than copied.
    pytrees: it also enters the containers that a backend can `flatten`.
    """
    if not pytrees:
        return _native.map_tensors(function, value, reuses)
    return function(value) if _is_tensor(value) else _rebuilt(function, value, reuses, {}, 0)


def _rebuilt(
    function: Callable[[Any], Any], value: Any, reuses: bool, done: dict[int, Any], depth: int
) -> Any:
    """`done` keeps each child beside its result, so that its id is not reused."""
    is_exact = type(value) in _CONTAINERS
    if not is_exact and (_native.backend_of(value) or not containers.has_children(value, True)):
        return value
    if depth > _native.MAX_DEPTH:
        raise ArgumentError(f"the containers are nested more than {depth - 1} deep, or contain themselves")
    children: Any = value.copy() if type(value) is dict else containers.children_of(value)
    is_same = True
    for key, child in children.items() if isinstance(children, dict) else enumerate(children):
        if id(child) not in done:
            result = (
                function(child) if _is_tensor(child) else _rebuilt(function, child, reuses, done, depth + 1)
            )
            done[id(child)] = child, result
        children[key] = done[id(child)][1]
        is_same &= children[key] is child
    if is_same and reuses:
        return value
    return type(value)(children) if is_exact else containers.with_children(value, children)


def _is_tensor(value: object) -> bool:
    return type(value) not in _CONTAINERS and _native.is_tensor(value)


def tensors_in(value: object, pytrees: bool = False) -> list[Any]:
    """The distinct tensors that `map_tensors` meets, in its order."""
    if not pytrees:
        return containers.tensors_in(value)
    found: list[Any] = []

    def collect(leaf: object) -> object:
        found.append(leaf)
        return leaf

    map_tensors(collect, value, True, True)
    return found
