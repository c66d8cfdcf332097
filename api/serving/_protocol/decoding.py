"""Reads the Open Inference Protocol's requests and responses. Nothing in them is trusted."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.errors import ArgumentError, located, type_name
from tensorway.core.tensors import memory
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape
from tensorway.serving._errors import ProtocolError, RemoteError
from tensorway.serving._protocol import elements as _elements
from tensorway.serving._protocol import json as _json
from tensorway.serving._protocol.json import Constant, field, optional, shown
from tensorway.serving._protocol.limits import DEFAULT, Limits
from tensorway.serving._protocol.messages import JSON_LENGTH, InferenceRequest, InferenceResponse, Parameters

_MAX_RANK = 64
_HEADERS = {name.lower(): name for name in (JSON_LENGTH, "Content-Length", "Content-Encoding")}

Headers = Mapping[str, str] | Mapping[bytes, bytes] | None


class _Framing(NamedTuple):
    """What the HTTP headers say of the body's length, and of its JSON's."""

    body: int | None
    json: int | None

    @classmethod
    def read(cls, headers: Any, limits: Limits, decompressed: bool = False) -> _Framing:
        if not isinstance(limits, Limits):
            raise ArgumentError(f"limits must be a Limits, not a {type_name(limits)}")
        if headers is not None and not hasattr(headers, "items"):
            raise ArgumentError(f"headers must be a mapping, not a {type_name(headers)}")
        found: dict[str, str] = {}
        for pair in () if headers is None else headers.items():
            key, value = (each.decode("latin-1") if isinstance(each, bytes) else str(each) for each in pair)
            if (name := _HEADERS.get(key.lower())) and found.setdefault(name, value) != value:
                raise ProtocolError(f"the header {name} is given twice")
        if (encoding := found.pop("Content-Encoding", "identity")).lower() != "identity":
            if not decompressed:
                raise ProtocolError(f"the Content-Encoding {shown(encoding)} is not supported")
            found.pop("Content-Length", None)
        for name, value in found.items():
            if not re.fullmatch("[0-9]{1,20}", value.strip()):
                raise ProtocolError(f"the header {name} must be a number of bytes, not {shown(value)}")
        body, json = (int(found[name]) if name in found else None for name in ("Content-Length", JSON_LENGTH))
        framing = cls(body, json)
        if body is not None:
            framing.check(body, limits)
        limits._check("json_bytes", json or 0, "the JSON has {} bytes")
        return framing

    def check(self, size: int, limits: Limits) -> int:
        """The length of the JSON in a whole body of that size."""
        limits._check("body_bytes", size, "the body has {} bytes")
        if self.body not in (None, size):
            raise ProtocolError(f"Content-Length is {self.body}, but the body has {size} bytes")
        json = size if self.json is None else self.json
        if json > size:
            raise ProtocolError(f"{JSON_LENGTH} is {json}, but the body has only {size} bytes")
        limits._check("json_bytes", json, "the JSON has {} bytes")
        return json


class _Entry(NamedTuple):
    """A tensor as the JSON describes it."""

    dtype: DType | None
    shape: Shape
    parameters: Parameters
    data: list[Any] | None
    binary_size: int


def _parameters(record: dict[str, Any], flag: str = "") -> Parameters:
    parameters: dict[str, Any] = optional(record, "parameters", dict) or {}
    for name, value in parameters.items():
        if type(value) is Constant:
            parameters[name] = float(value)
        elif isinstance(value, list | dict):
            raise ProtocolError(f"the parameter {shown(name)} must be a string, a number, true or false")
    if flag:
        optional(parameters, flag, bool)
    return {name: value for name, value in parameters.items() if value is not None}


def _named(records: list[Any], role: str, limits: Limits) -> Iterator[tuple[str, dict[str, Any]]]:
    limits._check("tensors", len(records), f"there are {{}} {role}s")
    seen = set()
    for index, record in enumerate(records):
        if type(record) is not dict or type(name := record.get("name")) is not str:
            raise ProtocolError(f'{role} {index} must be an object with a "name", not {shown(record)}')
        if name in seen:
            raise ProtocolError(f"{role} {shown(name)} is given twice")
        seen.add(name)
        yield name, record


def _entry(record: dict[str, Any], limits: Limits) -> _Entry:
    datatype, shape = field(record, "datatype", str), field(record, "shape", list)
    if datatype not in _elements.DATATYPES:
        raise ProtocolError(
            f"unknown datatype {shown(datatype)}. There are: {', '.join(_elements.DATATYPES)}."
        )
    if len(shape) > _MAX_RANK or not all(type(length) is int and 0 <= length < 2**64 for length in shape):
        raise ProtocolError(
            f"a shape must be at most {_MAX_RANK} lengths, each an integer from 0 to 2**64 - 1, "
            f"not {shown(shape)}"
        )
    if prod(filter(None, shape)) > min(limits.body_bytes, 2**55):
        raise ProtocolError(f"the shape {shown(shape)} is too large for a body of {limits.body_bytes} bytes")
    if 0 in shape:  # it sends nothing, yet a model would allocate by its other axes
        limits._check(
            "items", prod(filter(None, shape)), "the other axes of an empty tensor span {} elements"
        )
    dtype, count, parameters = _elements.DATATYPES[datatype], prod(shape), _parameters(record)
    size, data = optional(parameters, "binary_data_size", int), optional(record, "data", list)
    if (size is None) == (data is None):
        raise ProtocolError('it must have either "data" or the parameter "binary_data_size"')
    needed = count * (dtype.bits // 8 if dtype else 4)  # a BYTES element starts with its length
    if size is not None and (size != needed if dtype else size < needed):
        raise ProtocolError(
            f"the shape {shape} of {datatype} needs {needed} bytes{'' if dtype else ' or more'}, but "
            f"binary_data_size is {shown(size)}"
        )
    limits._check("body_bytes", size or 0, "binary_data_size is {}")
    parameters.pop("binary_data_size", None)
    return _Entry(dtype, tuple(shape), parameters, data, size or 0)


class _Tensors:
    """A message's inputs or outputs, checked as far as they can be without the binary data."""

    def __init__(self, document: dict[str, Any], role: str, limits: Limits) -> None:
        self._role = role
        self._entries: dict[str, _Entry] = {}
        for name, record in _named(field(document, f"{role}s", list), role, limits):
            try:
                self._entries[name] = _entry(record, limits)
            except ProtocolError as error:
                raise located(error, f"{role} {shown(name)}") from None
        entries = self._entries.values()
        strings = sum(prod(each.shape) for each in entries if each.dtype is None)
        limits._check("items", strings, "there are {} BYTES elements")
        self.binary_size = sum(each.binary_size for each in entries)
        self.parameters = {name: each.parameters for name, each in self._entries.items() if each.parameters}

    def check_outline(self) -> None:
        for name, (_, shape, _, data, _) in self._entries.items():
            match data:
                # Where there are no elements, it is the empty rows that were counted.
                case [{"count": int(count)}] if count > prod(filter(None, shape)) or count < prod(shape):
                    raise located(_elements.miscounted(shape, count), f"{self._role} {shown(name)}")

    def check_binary_size(self, size: int) -> None:
        if size != self.binary_size:
            raise ProtocolError(
                f"the {self._role}s have {self.binary_size} bytes of binary data, but {size} follow the JSON"
            )

    def values(self, raw: View, offset: int) -> dict[str, Any]:
        self.check_binary_size(raw.size - offset)
        values = {}
        for name, (dtype, shape, _, data, size) in self._entries.items():
            try:
                if data is None:
                    values[name] = _elements.from_binary(raw, offset, size, dtype, shape)
                else:
                    values[name] = _elements.from_json(data, dtype, shape)
            except ProtocolError as error:
                raise located(error, f"{self._role} {shown(name)}") from None
            offset += size
        return values


class _Request:
    def __init__(self, document: dict[str, Any], limits: Limits) -> None:
        self.inputs = _Tensors(document, "input", limits)
        self._id, self._parameters = (
            optional(document, "id", str),
            _parameters(document, "binary_data_output"),
        )
        outputs = _named(optional(document, "outputs", list) or [], "output", limits)
        self._outputs = {name: _parameters(record, "binary_data") for name, record in outputs}

    def finish(self, raw: View, offset: int) -> InferenceRequest:
        return InferenceRequest(
            inputs=self.inputs.values(raw, offset),
            outputs=list(self._outputs) or None,
            id=self._id,
            parameters=self._parameters,
            input_parameters=self.inputs.parameters,
            output_parameters={name: each for name, each in self._outputs.items() if each},
        )


def _parse(text: bytes | bytearray, role: str, limits: Limits) -> dict[str, Any]:
    def check(outline: dict[str, Any]) -> None:
        if "error" not in outline or role == "input":
            _Tensors(outline, role, limits).check_outline()

    return _json.parse(text, limits, check)


def _open(body: object, framing: _Framing, role: str, limits: Limits) -> tuple[dict[str, Any], View, int]:
    raw = memory.bytes_of(body)
    length = framing.check(raw.size, limits)
    return _parse(_native.to_ndarray(raw)[:length].tobytes(), role, limits), raw, length


def decode_request(body: object, headers: Headers = None, *, limits: Limits = DEFAULT) -> InferenceRequest:
    """The request in an HTTP body, which is any buffer. Binary tensors are views of it.

    Raises ProtocolError for a bad request.
    """
    document, raw, offset = _open(body, _Framing.read(headers, limits), "input", limits)
    return _Request(document, limits).finish(raw, offset)


def decode_response(body: object, headers: Headers = None, *, limits: Limits = DEFAULT) -> InferenceResponse:
    """The response in an HTTP body, as a client library gives it: decompressed. Binary tensors are views.

    Raises RemoteError for the protocol's error reply, and ProtocolError for a bad response.
    """
    document, raw, offset = _open(body, _Framing.read(headers, limits, decompressed=True), "output", limits)
    if "outputs" not in document and "error" in document:
        raise RemoteError(field(document, "error", str))
    outputs = _Tensors(document, "output", limits)
    return InferenceResponse(
        model_name=optional(document, "model_name", str),
        model_version=optional(document, "model_version", str),
        id=optional(document, "id", str),
        parameters=_parameters(document),
        outputs=outputs.values(raw, offset),
        output_parameters=outputs.parameters,
    )


class RequestReader:
    """Decodes a request whose body arrives in chunks, and refuses a bad one as early as it can.

    It holds only what has arrived, whatever the request claims. Binary data lands in writable memory
    that is aligned for the first tensor, however long the JSON is. Any step may raise ProtocolError.
    """

    def __init__(self, headers: Headers = None, *, limits: Limits = DEFAULT) -> None:
        self._framing, self._limits = _Framing.read(headers, limits), limits
        self._json, self._binary = bytearray(), bytearray()
        self._request: _Request | None = None
        self._finished = False

    def feed(self, chunk: bytes | bytearray | memoryview) -> None:
        if self._finished:
            raise ArgumentError("this reader has finished. Make one for each request.")
        data, (body, json) = _native.to_ndarray(memory.bytes_of(chunk)).data, self._framing
        size = len(self._json) + len(self._binary) + len(data)
        self._limits._check("body_bytes", size, "the body has {} bytes or more")
        if body is not None and size > body:
            raise ProtocolError(f"Content-Length is {body}, but the body has {size} bytes or more")
        if json is None:
            self._limits._check("json_bytes", size, "the JSON has {} bytes or more")
            json = size
        cut = json - len(self._json)
        self._json += data[:cut]
        if size > json:
            inputs = self._parsed().inputs
            self._limits._check("body_bytes", json + inputs.binary_size, "the body would have {} bytes")
            if body is not None or size - json > inputs.binary_size:
                inputs.check_binary_size((body or size) - json)
            self._binary += data[cut:]

    def _parsed(self) -> _Request:
        if self._request is None:
            self._request = _Request(_parse(self._json, "input", self._limits), self._limits)
        return self._request

    def finish(self) -> InferenceRequest:
        """The request, once the whole body has been fed."""
        self._finished = True
        self._framing.check(len(self._json) + len(self._binary), self._limits)
        return self._parsed().finish(memory.bytes_of(self._binary), 0)
