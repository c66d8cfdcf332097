"""The Open Inference Protocol over gRPC, on its own protobuf messages. Nothing in them is trusted."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensorway.core import _native, frameworks
from tensorway.core.copy import tracing
from tensorway.core.copy.reasons import called
from tensorway.core.errors import ArgumentError, TensorwayError, located, type_name
from tensorway.core.tensors import memory
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType
from tensorway.core.types.outputs import Outputs
from tensorway.serving._errors import ProtocolError
from tensorway.serving._protocol import elements as _elements
from tensorway.serving._protocol import encoding as _encoding
from tensorway.serving._protocol import entries as _entries
from tensorway.serving._protocol.json import shown
from tensorway.serving._protocol.limits import DEFAULT, Limits
from tensorway.serving._protocol.messages import InferenceRequest, InferenceResponse, Parameters

# The field of InferTensorContents that holds each datatype, and that field's own dtype.
_FIELDS = {
    "BOOL": ("bool_contents", "?"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "i4")),
    "INT64": ("int64_contents", "i8"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "u4")),
    "UINT64": ("uint64_contents", "u8"),
    "FP32": ("fp32_contents", "f4"),
    "FP64": ("fp64_contents", "f8"),
    "BYTES": ("bytes_contents", "O"),
}


def _require(message: Any, kind: str) -> None:
    if getattr(getattr(message, "DESCRIPTOR", None), "name", None) != kind or isinstance(message, type):
        raise ArgumentError(f"expected a {kind} message, not a {type_name(message)}")


class _Reader:
    """Reads one message, and keeps the totals that Limits bound."""

    def __init__(self, message: Any, kind: str, limits: Limits) -> None:
        _require(message, kind)
        if not isinstance(limits, Limits):
            raise ArgumentError(f"limits must be a Limits, not a {type_name(limits)}")
        self._limits, self._bytes, self._items = limits, 0, 0

    def _add(self, nbytes: int, items: int = 0) -> None:
        self._bytes += nbytes
        self._items += items
        self._limits._check("body_bytes", self._bytes, "the message has {} bytes of data or more")
        self._limits._check("items", self._items, "there are {} BYTES elements and parameters, or more")

    def parameters(self, record: Any) -> Parameters:
        if not record.parameters:
            return {}
        self._add(0, len(record.parameters))
        kinds = (
            (name, each, each.WhichOneof("parameter_choice")) for name, each in record.parameters.items()
        )
        found = {name: getattr(each, kind) for name, each, kind in kinds if kind}
        self._add(sum(len(each) for each in found.values() if isinstance(each, str)))
        return found

    def named(self, records: Any, role: str) -> tuple[dict[str, Any], dict[str, Parameters]]:
        """The records, and the parameters of those that have any."""
        self._limits._check("tensors", len(records), f"there are {{}} {role}s")
        named = {}
        for record in records:
            if record.name in named:
                raise ProtocolError(f"{role} {shown(record.name)} is given twice")
            named[record.name] = record
        return named, {name: own for name, record in named.items() if (own := self.parameters(record))}

    def values(self, named: dict[str, Any], raw: Any, role: str) -> dict[str, Any]:
        if raw and len(raw) != len(named):
            raise ProtocolError(f"there are {len(named)} {role}s, but raw_{role}_contents has {len(raw)}")
        values, measured = {}, {}
        try:
            for name, record in named.items():  # every size is checked before any data is read
                shape = record.shape[:65]
                dtype, count = _entries.measure(record.datatype, shape, self._limits)
                self._add(count * dtype.bits // 8 if dtype else 0, 0 if dtype else count)
                measured[name] = dtype, shape, count
            for index, (name, record) in enumerate(named.items()):
                if not raw:
                    values[name] = self._from_contents(record, *measured[name])
                elif record.contents.ListFields():
                    raise ProtocolError(f"it must not have contents beside raw_{role}_contents")
                else:
                    values[name] = self._from_raw(raw[index], record.datatype, *measured[name])
        except ProtocolError as error:
            raise located(error, f"{role} {shown(name)}") from None
        return values

    def _from_raw(self, data: bytes, datatype: str, dtype: DType | None, shape: list[int], count: int) -> Any:
        if not _entries.fits(len(data), dtype, count):
            raise _entries.size_error(datatype, shape, f"its raw contents have {len(data)}")
        if dtype is None:
            self._add(len(data))
        return _elements.from_binary(memory.bytes_of(data), 0, len(data), dtype, shape)

    def _from_contents(self, record: Any, dtype: DType | None, shape: list[int], count: int) -> Any:
        name, wide = _FIELDS.get(record.datatype, ("raw contents", None))
        for other, _ in record.contents.ListFields():
            if other.name != name:
                raise ProtocolError(f"{record.datatype} elements belong in {name}, not in {other.name}")
        items = getattr(record.contents, name, ())
        if len(items) != count:
            raise ProtocolError(f"the shape {shape} has {count} elements, but {name} has {len(items)}")
        array = np.fromiter(items, wide, count).reshape(shape)
        if dtype is None:
            self._add(sum(map(len, array.ravel())))
            return array
        narrow = array.astype(dtype.numpy, copy=False)
        if narrow is not array and dtype in dtypes.INTEGERS and not np.array_equal(narrow, array):
            raise ProtocolError(f"{name} has a number that does not fit {record.datatype}")
        return _native.as_tensor(narrow)


def decode_grpc_request(message: Any, *, limits: Limits = DEFAULT) -> InferenceRequest:
    """The request in a ModelInferRequest. Raises ProtocolError for a bad one."""
    reader = _Reader(message, "ModelInferRequest", limits)
    inputs, input_parameters = reader.named(message.inputs, "input")
    outputs, output_parameters = reader.named(message.outputs, "output")
    return InferenceRequest(
        parameters=reader.parameters(message),
        inputs=reader.values(inputs, message.raw_input_contents, "input"),
        outputs=list(outputs) or None,
        id=message.id or None,
        input_parameters=input_parameters,
        output_parameters=output_parameters,
    )


def decode_grpc_response(message: Any, *, limits: Limits = DEFAULT) -> InferenceResponse:
    """The response in a ModelInferResponse. Raises ProtocolError for a bad one."""
    reader = _Reader(message, "ModelInferResponse", limits)
    outputs, output_parameters = reader.named(message.outputs, "output")
    return InferenceResponse(
        parameters=reader.parameters(message),
        outputs=reader.values(outputs, message.raw_output_contents, "output"),
        model_name=message.model_name or None,
        model_version=message.model_version or None,
        id=message.id or None,
        output_parameters=output_parameters,
    )


def _new(kind: str, message_type: type | None, **fields: object) -> Any:
    if message_type is None:
        message_type = getattr(frameworks.require("tritonclient.grpc.service_pb2", "gRPC", "grpc"), kind)
    if not isinstance(message_type, type):
        raise ArgumentError(f"message_type must be the class {kind}, not a {type_name(message_type)}")
    message = message_type()
    _require(message, kind)
    for name, value in fields.items():
        if value is not None:
            setattr(message, name, _encoding.text(value, name))
    return message


def _set_parameters(record: Any, parameters: Mapping[str, Any]) -> None:
    for name, value in parameters.items():
        kind = "string" if isinstance(value, str) else "double" if isinstance(value, float) else "bool"
        if isinstance(value, int) and not isinstance(value, bool):
            kind = "int64" if value < 2**63 else "uint64"
        try:
            setattr(record.parameters[name], f"{kind}_param", value)
        except (AttributeError, ValueError) as error:  # KServe's messages have no double and no uint64
            raise ArgumentError(f"the parameter {name!r} does not fit this message: {error}") from None


def _add_tensors(values: dict[str, Any], role: str, records: Any, raw: Any) -> None:
    for name, given in values.items():
        try:
            value, datatype, parameters = _elements.prepare(given)
            data = _elements.to_binary(value)
        except TensorwayError as error:
            raise located(error, f"{role} {name!r}") from error.__cause__
        _set_parameters(records.add(name=name, datatype=datatype, shape=value.shape), parameters)
        raw.append(data.tobytes())
        tracing.record([called("a gRPC encoder")], len(data))


def encode_grpc_request(
    inputs: Mapping[str, Any] | Outputs,
    outputs: str | Iterable[str] | None = None,
    *,
    model_name: str,
    model_version: str | None = None,
    id: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    message_type: type | None = None,
) -> Any:
    """A ModelInferRequest with any framework's tensors, as raw contents.

    message_type: the class from your own generated stubs; by default tritonclient's.
    """
    model_name = _encoding.text(model_name, "model_name")
    message = _new(
        "ModelInferRequest", message_type, model_name=model_name, model_version=model_version, id=id
    )
    _set_parameters(message, _encoding.checked_parameters(parameters))
    for name in _encoding.output_names(outputs):
        message.outputs.add(name=name)
    _add_tensors(_encoding.by_name(inputs, "input"), "input", message.inputs, message.raw_input_contents)
    return message


def encode_grpc_response(
    outputs: Mapping[str, Any] | Outputs,
    request: InferenceRequest | None = None,
    *,
    model_name: str,
    model_version: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    message_type: type | None = None,
) -> Any:
    """A ModelInferResponse with the request's id and the outputs that it asked for, as raw contents.

    message_type: the class from your own generated stubs; by default tritonclient's.
    """
    asked, values = _encoding.asked_for(outputs, request)
    model_name = _encoding.text(model_name, "model_name")
    message = _new(
        "ModelInferResponse", message_type, model_name=model_name, model_version=model_version, id=asked.id
    )
    _set_parameters(message, _encoding.checked_parameters(parameters))
    _add_tensors(values, "output", message.outputs, message.raw_output_contents)
    return message
