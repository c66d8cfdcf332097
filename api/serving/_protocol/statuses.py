"""The error replies, and whose fault each error is."""

from __future__ import annotations

from typing import Any

from tensorway.core import frameworks
from tensorway.core.errors import ClosedError, DeviceError, FileError, ModelError, PluginError, TensorwayError
from tensorway.serving._errors import MessageTooLargeError, QueueFullError, RemoteError
from tensorway.serving._protocol.encoding import json_message
from tensorway.serving._protocol.messages import Message

_LONGEST = 2000
# The first row that fits: the errors, the HTTP status, and gRPC's.
_STATUSES: tuple[tuple[tuple[type, ...], int, str], ...] = (
    ((MessageTooLargeError,), 413, "RESOURCE_EXHAUSTED"),
    ((QueueFullError,), 429, "RESOURCE_EXHAUSTED"),
    ((MemoryError, ClosedError), 503, "UNAVAILABLE"),
    ((TimeoutError,), 504, "DEADLINE_EXCEEDED"),
    ((RemoteError,), 502, "UNKNOWN"),
    ((ModelError, DeviceError, PluginError, FileError, ImportError, OSError), 500, "INTERNAL"),
    ((TensorwayError, ValueError, TypeError, LookupError, str), 400, "INVALID_ARGUMENT"),
    ((object,), 500, "INTERNAL"),
)


def _reply(error: BaseException | str) -> tuple[str, int, str]:
    text = str(error) or type(error).__name__
    if len(text) > _LONGEST:  # it may quote the request
        text = f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"
    _, status, code = next(row for row in _STATUSES if isinstance(error, row[0]))
    return text, status, code


def encode_error(error: BaseException | str, status: int | None = None) -> Message:
    """The protocol's error reply. By default its status is a 4xx for the client's fault, and else a 5xx."""
    text, default, _ = _reply(error)
    return json_message({"error": text}, status=status or default)


def encode_grpc_error(error: BaseException | str) -> tuple[Any, str]:
    """The grpc.StatusCode and the details, for `context.abort`."""
    text, _, code = _reply(error)
    # Details travel percent-encoded in a header, which clients limit to 8 kB.
    details = text.encode(errors="backslashreplace")[: _LONGEST + 100].decode(errors="ignore")
    return frameworks.require("grpc", "gRPC", "grpc").StatusCode[code], details
