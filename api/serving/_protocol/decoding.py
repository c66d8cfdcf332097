"""Reads the Open Inference Protocol's requests and responses over HTTP. Nothing in them is trusted."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.errors import ArgumentError
from tensorway.core.tensors import memory
from tensorway.serving._errors import ProtocolError, RemoteError
from tensorway.serving._protocol import compression as _compression
from tensorway.serving._protocol import entries as _entries
from tensorway.serving._protocol import framing as _framing
from tensorway.serving._protocol import json as _json
from tensorway.serving._protocol import raw as _raw
from tensorway.serving._protocol.entries import Tensors
from tensorway.serving._protocol.framing import Headers
from tensorway.serving._protocol.json import field, optional, shown
from tensorway.serving._protocol.limits import DEFAULT, Limits
from tensorway.serving._protocol.messages import InferenceRequest, InferenceResponse

if TYPE_CHECKING:
    from tensorway._model import Model

_BYTE = np.dtype(np.uint8)


def _check_request(outline: dict[str, Any], limits: Limits) -> None:
    Tensors(outline, "input", limits).check_outline()


def _check_response(outline: dict[str, Any], limits: Limits) -> None:
    if "error" not in outline:
        Tensors(outline, "output", limits).check_outline()


def _request(
    document: dict[str, Any], inputs: Tensors, raw: View, offset: int, limits: Limits
) -> InferenceRequest:
    names, output_parameters = None, {}
    if "outputs" in document and (records := optional(document, "outputs", list)):
        named = _entries.by_name(records, "output", limits)
        names = list(named)
        for name, record in named.items():
            if own := _entries.parameters(record, "binary_data"):
                output_parameters[name] = own
    return InferenceRequest(
        id=optional(document, "id", str) if "id" in document else None,
        parameters=_entries.parameters(document, "binary_data_output"),
        inputs=inputs.values(raw, offset),
        outputs=names,
        input_parameters=inputs.parameters,
        output_parameters=output_parameters,
    )


def _bytes_of(body: object) -> tuple[View, bytes | bytearray | memoryview]:
    """The body as memory for tensors, and as something to slice."""
    if type(body) is bytes or type(body) is bytearray:
        return _native.from_ndarray(np.frombuffer(body, _BYTE)), body
    raw = memory.bytes_of(body)
    return raw, _native.to_ndarray(raw).data


def decode_request(
    body: object, headers: Headers = None, *, limits: Limits = DEFAULT, model: Model | None = None
) -> InferenceRequest:
    """The request in an HTTP body, which is any buffer. Binary tensors are views of it, if not compressed.

    model: gives a raw binary request, which has no JSON, its input's name, datatype and shape.

    Raises ProtocolError for a bad request.
    """
    claimed, json, encoding = _framing.read(headers, limits)
    raw, data = _bytes_of(body)
    if encoding:
        reader = RequestReader(headers, limits=limits, model=model)
        reader.feed(data)
        return reader.finish()
    if claimed != len(data) or claimed > limits.body_bytes:
        _framing.check_length(max(len(data), claimed or 0), None, limits)
        _framing.check_length(len(data), claimed, limits)
    if json == 0:
        return _raw.request(raw, _raw.only_input(model), limits)
    length = _framing.json_length(len(data), json, limits)
    document = _json.parse(data[:length], limits, _check_request)
    return _request(document, Tensors(document, "input", limits), raw, length, limits)


def decode_response(body: object, headers: Headers = None, *, limits: Limits = DEFAULT) -> InferenceResponse:
    """The response in an HTTP body, whether or not the client has decompressed it. Binary tensors are views.

    Raises RemoteError for the protocol's error reply, and ProtocolError for a bad response.
    """
    claimed, json, encoding = _framing.read(headers, limits)
    raw, data = _bytes_of(body)
    _framing.check_length(len(data), None if encoding else claimed, limits)
    if encoding in _compression.WINDOW_BITS and _compression.looks_compressed(memoryview(data)):
        inflater, whole = _compression.Inflater(encoding), bytearray()
        for piece in inflater.pieces(memoryview(data)):
            limits._check("body_bytes", len(whole) + len(piece), "the inflated body has {} bytes or more")
            whole += piece
            if json is None:
                limits._check("json_bytes", len(whole), "the JSON has {} bytes or more")
        inflater.finish()
        raw, data = _bytes_of(whole)
    length = _framing.json_length(len(data), json, limits)
    document = _json.parse(data[:length], limits, _check_response)
    if "outputs" not in document and "error" in document:
        raise RemoteError(field(document, "error", str))
    outputs = Tensors(document, "output", limits)
    return InferenceResponse(
        model_name=optional(document, "model_name", str),
        model_version=optional(document, "model_version", str),
        id=optional(document, "id", str),
        parameters=_entries.parameters(document),
        outputs=outputs.values(raw, length),
        output_parameters=outputs.parameters,
    )


class RequestReader:
    """Decodes a request whose body arrives in chunks, and refuses a bad one as early as it can.

    It holds only what has arrived, whatever the request claims. Binary data lands in writable memory
    that is aligned for the first tensor, however long the JSON is. Any step may raise ProtocolError.

    model: as for `decode_request`.
    """

    def __init__(
        self, headers: Headers = None, *, limits: Limits = DEFAULT, model: Model | None = None
    ) -> None:
        self._claimed, self._json_length, encoding = _framing.read(headers, limits)
        if encoding and encoding not in _compression.WINDOW_BITS:
            raise ProtocolError(
                f"the Content-Encoding {shown(encoding)} is not supported. Use gzip or deflate."
            )
        self._inflater = _compression.Inflater(encoding) if encoding else None
        self._size = None if encoding else self._claimed
        """Of the whole body once inflated, if the headers tell."""
        _framing.check_length(self._claimed or 0, None, limits)
        if self._size is not None:
            _framing.json_length(self._size, self._json_length, limits)
        limits._check("json_bytes", self._json_length or 0, "the JSON has {} bytes")
        self._raw_input = _raw.only_input(model) if self._json_length == 0 else None
        self._limits, self._received, self._finished = limits, 0, False
        self._json, self._binary = bytearray(), bytearray()
        self._header: tuple[dict[str, Any], Tensors] | None = None

    def feed(self, chunk: bytes | bytearray | memoryview) -> None:
        if self._finished:
            raise ArgumentError("this reader has finished. Make one for each request.")
        data = memoryview(_bytes_of(chunk)[1])
        self._received += len(data)
        self._limits._check("body_bytes", self._received, "the body has {} bytes or more")
        if self._claimed is not None and self._received > self._claimed:
            raise ProtocolError(
                f"Content-Length is {self._claimed}, but the body has {self._received} bytes or more"
            )
        for piece in self._inflater.pieces(data) if self._inflater else [data]:
            self._take(memoryview(piece))

    def _take(self, data: memoryview) -> None:
        size, json = len(self._json) + len(self._binary) + len(data), self._json_length
        self._limits._check("body_bytes", size, "the inflated body has {} bytes or more")
        if json is None:
            self._limits._check("json_bytes", size, "the JSON has {} bytes or more")
            json = size
        cut = json - len(self._json)
        self._json += data[:cut]
        if size <= json:
            return
        if self._raw_input is None:
            inputs = self._parsed()[1]
            self._limits._check("body_bytes", json + inputs.binary_size, "the body would have {} bytes")
            if self._size is not None or size - json > inputs.binary_size:
                inputs.check_binary_size((self._size or size) - json)
        self._binary += data[cut:]

    def _parsed(self) -> tuple[dict[str, Any], Tensors]:
        if self._header is None:
            document = _json.parse(self._json, self._limits, _check_request)
            self._header = document, Tensors(document, "input", self._limits)
        return self._header

    def finish(self) -> InferenceRequest:
        """The request, once the whole body has been fed."""
        self._finished = True
        _framing.check_length(self._received, self._claimed, self._limits)
        if self._inflater:
            self._inflater.finish()
        _framing.json_length(len(self._json) + len(self._binary), self._json_length, self._limits)
        raw, _ = _bytes_of(self._binary)
        if self._raw_input:
            return _raw.request(raw, self._raw_input, self._limits)
        return _request(*self._parsed(), raw, 0, self._limits)
