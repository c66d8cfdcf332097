"""How large a message may be."""

from __future__ import annotations

from dataclasses import dataclass, fields

from tensorway.core.errors import ArgumentError
from tensorway.serving import _pickling
from tensorway.serving._errors import MessageTooLargeError


@_pickling.record
@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """What a decoder takes. A message past any of these is refused before it is parsed or allocated."""

    body_bytes: int = 256 * 2**20
    """The whole body."""
    json_bytes: int = 32 * 2**20
    """The part of it that is JSON, which takes several times its size once parsed."""
    items: int = 2**20
    """Its BYTES elements; and the strings, and the arrays, in its JSON. Each becomes a Python object."""
    tensors: int = 4096
    """Its inputs, and its outputs."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if type(value) is not int or value < 1:
                raise ArgumentError(f"the limit {field.name} must be an integer, 1 or more, not {value!r}")

    def _check(self, name: str, found: int, what: str) -> None:
        if found > (limit := getattr(self, name)):
            raise MessageTooLargeError(f"{what.format(found)}, and the limit is {limit} (Limits.{name})")


DEFAULT = Limits()
