"""What the HTTP headers say of a body: its length, its JSON's length, and its compression."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorway.core.errors import ArgumentError, type_name
from tensorway.serving._errors import ProtocolError
from tensorway.serving._protocol.json import shown
from tensorway.serving._protocol.limits import Limits
from tensorway.serving._protocol.messages import JSON_LENGTH

Headers = Mapping[str, str] | Mapping[bytes, bytes] | None

_NAMES = ("Content-Length", JSON_LENGTH, "Content-Encoding")
_POSITIONS = {key: at for at, name in enumerate(_NAMES) for key in (name.lower(), name.lower().encode())}


def read(headers: Any, limits: Limits) -> tuple[int | None, int | None, str | None]:
    """The lengths of the body as it is sent and of its JSON, and its encoding. None for what is not given."""
    if not isinstance(limits, Limits):
        raise ArgumentError(f"limits must be a Limits, not a {type_name(limits)}")
    found: list[Any] = [None, None, None]
    if headers is None:
        return None, None, None
    if not hasattr(headers, "items"):
        raise ArgumentError(f"headers must be a mapping, not a {type_name(headers)}")
    for key, value in headers.items():
        at = _POSITIONS.get(key.lower() if isinstance(key, (str, bytes)) else key)
        if at is None:
            continue
        if type(value) is not str:
            value = value.decode("latin-1") if isinstance(value, bytes) else str(value)
        value = value.strip()
        if at == 2:
            value = value.lower()
        elif value.isdigit() and value.isascii() and len(value) <= 20:
            value = int(value)
        else:
            raise ProtocolError(f"the header {_NAMES[at]} must be a number of bytes, not {shown(value)}")
        if found[at] is not None and found[at] != value:
            raise ProtocolError(f"the header {_NAMES[at]} is given twice")
        found[at] = value
    body, json, encoding = found
    return body, json, None if encoding == "identity" else encoding


def check_length(size: int, claimed: int | None, limits: Limits) -> None:
    if size > limits.body_bytes:
        limits._check("body_bytes", size, "the body has {} bytes")
    if claimed != size and claimed is not None:
        raise ProtocolError(f"Content-Length is {claimed}, but the body has {size} bytes")


def json_length(size: int, json: int | None, limits: Limits) -> int:
    """The length of the JSON in a whole, uncompressed body of that size."""
    if json is None:
        json = size
    if json > limits.json_bytes:
        limits._check("json_bytes", json, "the JSON has {} bytes")
    if json > size:
        raise ProtocolError(f"{JSON_LENGTH} is {json}, but the body has only {size} bytes")
    return json
