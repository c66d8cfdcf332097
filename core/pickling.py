"""The one, versioned way in which tensorway's objects are pickled.

Stored pickles name `tensorway.core.pickling.restore`, so that function must never move. To change
what a kind stores, raise VERSION and migrate the older fields in `restore`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from tensorway.core.errors import UnsupportedError

VERSION = 2
"""Version 2 only added kinds, and fields that have defaults, so version 1 needs no migration."""

_Restorer = TypeVar("_Restorer", bound=Callable[..., object])
_RESTORERS: dict[str, Callable[..., object]] = {}


def restorer(kind: str) -> Callable[[_Restorer], _Restorer]:
    """Registers the function that rebuilds a kind from its fields."""

    def register(function: _Restorer) -> _Restorer:
        _RESTORERS[kind] = function
        return function

    return register


def reduce(kind: str, /, **fields: object) -> tuple[Any, ...]:
    return restore, (VERSION, kind, fields)


def record(cls: _Restorer, reducer: Callable[..., tuple[Any, ...]] = reduce) -> _Restorer:
    """Pickles a dataclass by its fields' names, so that a later release can add fields with defaults."""

    def by_name(self: Any) -> tuple[Any, ...]:
        return reducer(
            cls.__name__, **{each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        )

    setattr(cls, "__reduce__", by_name)  # noqa: B010
    return restorer(cls.__name__)(cls)


def restore(version: int, kind: str, fields: dict[str, object]) -> object:
    if version > VERSION or kind not in _RESTORERS:
        raise UnsupportedError(
            f"this {kind} was pickled by a newer tensorway (format {version}; this one reads up to "
            f"{VERSION}). Upgrade tensorway."
        )
    return _RESTORERS[kind](**fields)
