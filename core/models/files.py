"""What every runtime needs of a model's source."""

from __future__ import annotations

import os
from typing import Any

from tensorway.core.errors import ModelError, ModelNotFoundError


def require_file(path: str) -> None:
    if not os.path.isfile(path):
        problem = "that is a folder" if os.path.isdir(path) else "there is no such file"
        raise ModelNotFoundError(f"cannot load the model {path!r}: {problem}")


def serialized(proto: Any) -> bytes:
    try:
        return bytes(proto.SerializeToString())
    except Exception as error:
        raise ModelError(
            f"cannot serialize the ModelProto ({error}). "
            "Save one above 2 GB with external data, and pass its path."
        ) from error


def declared_length(length: int | str | None) -> int | str | None:
    """None for what exporters write when they know nothing about a length."""
    return None if length in ("", "?", "*", "None", "-1", -1) else length
