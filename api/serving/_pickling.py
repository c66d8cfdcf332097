"""Serving's pickles are the core's, but for the function that they name.

Naming one in this package makes a receiver import it, and so learn its kinds. It must never move.
"""

import dataclasses
from typing import Any, TypeVar

from tensorway.core import pickling

_Record = TypeVar("_Record", bound=type)


def restore(version: int, kind: str, fields: dict[str, object]) -> object:
    return pickling.restore(version, kind, fields)


def reduce(kind: str, /, **fields: object) -> tuple[Any, ...]:
    return restore, (pickling.VERSION, kind, fields)


def record(cls: _Record) -> _Record:
    """As the core's `record`."""

    def by_name(self: Any) -> tuple[Any, ...]:
        names = (each.name for each in dataclasses.fields(self))
        return reduce(cls.__name__, **{name: getattr(self, name) for name in names})

    setattr(cls, "__reduce__", by_name)  # noqa: B010
    return pickling.restorer(cls.__name__)(cls)
