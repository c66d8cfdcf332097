"""Serving's pickles are the core's, but for the function that they name.

Naming one in this package makes a receiver import it, and so learn its kinds. It must never move.
"""

from typing import Any, TypeVar

from tensorway.core import pickling

_Record = TypeVar("_Record", bound=type)


def restore(version: int, kind: str, fields: dict[str, object]) -> object:
    return pickling.restore(version, kind, fields)


def reduce(kind: str, /, **fields: object) -> tuple[Any, ...]:
    return restore, (pickling.VERSION, kind, fields)


def record(cls: _Record) -> _Record:
    return pickling.record(cls, reduce)
