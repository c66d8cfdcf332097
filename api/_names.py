"""Names of tensors: dotted ones for nested values, and any name made safe to print."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tensorway.core import _native
from tensorway.core.errors import ArgumentError
from tensorway.core.types.outputs import Outputs

MAX_VALUES = 2_000_000
"""A small pickle can share its containers so that they unfold into billions of names."""

_PLAIN = {bool, int, float, complex, str, bytes, type(None)}


def flatten(tree: object, root: str = "") -> dict[str, Any]:
    """Every leaf by its dotted name. A list of plain values is one leaf."""
    leaves: dict[str, Any] = {}
    plain: dict[int, tuple[bool, object]] = {}  # each list is held, so that its id cannot be reused
    visited = 0
    # Not by recursion, which would depend on how much of the stack the caller has left.
    stack: list[Iterator[tuple[str | None, Any]]] = [iter([(None, tree)])]
    while stack:
        for name, value in stack[-1]:
            visited += 1 + len(name or "") // 1000  # shared keys make long names for nothing, too
            if len(stack) > _native.MAX_DEPTH + 1:
                raise ArgumentError(
                    f"the containers are nested more than {_native.MAX_DEPTH} deep, or contain themselves"
                )
            check_count(visited)
            is_sequence = isinstance(value, list | tuple)
            if is_sequence and id(value) not in plain:
                plain[id(value)] = _PLAIN.issuperset(map(type, value)), value
            if _native.is_container(value) and not (is_sequence and plain[id(value)][0]):
                stack.append(_children(name, value))
                break
            if (label := root if name is None else name) in leaves:
                raise ArgumentError(f"two values would both be named {label!r}")
            leaves[label] = value
        else:
            stack.pop()
    return leaves


def check_count(values: float) -> None:
    if values > MAX_VALUES:
        raise ArgumentError(f"the containers unfold into more than {MAX_VALUES:,} values")


def dotted(name: str | None, key: object) -> str:
    return str(key) if name is None else f"{name}.{key}"


def _children(name: str | None, value: Any) -> Iterator[tuple[str, Any]]:
    return ((dotted(name, key), item) for key, item in _items(value))


def _items(value: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(value, Mapping | Outputs):
        return value.items()
    if isinstance(value, list | tuple):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))


def printable(text: object) -> str:
    """The text with its control characters spelled out, so that it cannot steer a terminal."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(map(repr, listed[:most])) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned lines. No name is ever cut, and a very long one does not widen the other rows."""
    cells = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(len(cell) for cell in column if len(cell) <= 120) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
