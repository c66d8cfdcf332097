"""The Open Inference Protocol's messages, decoded and encoded."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tensorway.core import pickling
from tensorway.core.copy import tracing
from tensorway.core.copy.reasons import called
from tensorway.core.errors import ArgumentError
from tensorway.serving import _pickling
from tensorway.serving._protocol import compression

JSON_LENGTH = "Inference-Header-Content-Length"

Parameters = dict[str, str | int | float | bool]


@_pickling.record
@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class InferenceRequest:
    inputs: dict[str, Any]
    """By name: a Tensor, or for BYTES a NumPy array of bytes objects."""
    outputs: list[str] | None = None
    """The outputs asked for, or None for all."""
    id: str | None = None
    parameters: Parameters = field(default_factory=dict)
    input_parameters: dict[str, Parameters] = field(default_factory=dict)
    output_parameters: dict[str, Parameters] = field(default_factory=dict)


@_pickling.record
@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class InferenceResponse:
    outputs: dict[str, Any]
    """By name: a Tensor, or for BYTES a NumPy array of bytes objects."""
    model_name: str | None = None
    model_version: str | None = None
    id: str | None = None
    parameters: Parameters = field(default_factory=dict)
    output_parameters: dict[str, Parameters] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Message:
    """An HTTP body and its headers."""

    chunks: tuple[memoryview, ...]
    """The body in pieces. Binary data is the tensors' own memory: leave them unchanged until it is sent."""
    headers: dict[str, str]
    status: int = 200

    @property
    def body(self) -> bytes:
        """The chunks joined, which copies them."""
        body = b"".join(self.chunks)
        if binary := len(body) - len(self.chunks[0]):
            tracing.record([called("Message.body")], binary)
        return body

    def compressed(self, encoding: str = "gzip") -> Message:
        """The message with its body in "gzip" or "deflate"."""
        if "Content-Encoding" in self.headers:
            raise ArgumentError("the message is already compressed")
        body = compression.compress(self.chunks, encoding)
        headers = self.headers | {"Content-Encoding": encoding, "Content-Length": str(len(body))}
        return Message((memoryview(body),), headers, self.status)

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickling.reduce(
            "Message", chunks=list(map(bytes, self.chunks)), headers=self.headers, status=self.status
        )

    def __repr__(self) -> str:
        return f"Message(status={self.status}, headers={self.headers})"


@pickling.restorer("Message")
def _restore(chunks: list[bytes], headers: dict[str, str], status: int) -> Message:
    return Message(tuple(map(memoryview, chunks)), headers, status)
