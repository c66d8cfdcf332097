"""Writes the Open Inference Protocol's requests, responses, errors and model metadata."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorway.core.devices.moves import ALIGNMENT
from tensorway.core.errors import (
    ArgumentError,
    NoSuchOutputError,
    TensorwayError,
    UnsupportedError,
    located,
    type_name,
)
from tensorway.core.models.runtime import ValueInfo
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types.outputs import Outputs
from tensorway.serving._errors import MessageTooLargeError, ProtocolError
from tensorway.serving._protocol import elements as _elements
from tensorway.serving._protocol.json import shown
from tensorway.serving._protocol.messages import JSON_LENGTH, InferenceRequest, Message

if TYPE_CHECKING:
    from tensorway._model import Model

_LONGEST_ERROR = 2000
_PLATFORMS = {"ort": "onnx_onnxv1"}
_UNSUPPORTED_EXTENSIONS = ("classification", "shared_memory_region")


def _message(document: dict[str, Any], binary: Sequence[memoryview] = (), status: int = 200) -> Message:
    present = {name: value for name, value in document.items() if value is not None}
    text = json.dumps(present, separators=(",", ":")).encode()
    headers = {"Content-Type": "application/json"}
    if binary:
        text += b" " * (-len(text) % ALIGNMENT)  # so that the receiver can use the data where it lands
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(text))}
    # In chunked transfer coding, an empty chunk would end the body.
    chunks = (memoryview(text), *filter(len, binary))
    return Message(chunks, headers | {"Content-Length": str(sum(map(len, chunks)))}, status)


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise ArgumentError(f"{what} must be a string, not a {type_name(value)}")
    return value


def _parameters(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ArgumentError(f"parameters must be a dict, not a {type_name(given)}")
    parameters = {}
    for name, value in (given or {}).items():
        parameters[_text(name, "a parameter's name")] = (
            value.item() if isinstance(value, np.generic) else value
        )
        if not isinstance(parameters[name], str | int | float):
            raise ArgumentError(
                f"the parameter {name!r} must be a string, a number or a bool, not a {type_name(value)}"
            )
    return parameters


def _by_name(tensors: object, role: str) -> dict[str, Any]:
    if not isinstance(tensors, Mapping | Outputs):
        raise ArgumentError(f"the {role}s must be a dict from names to tensors, not a {type_name(tensors)}")
    return {_text(name, f"an {role}'s name"): value for name, value in tensors.items()}


def _tensors(
    values: dict[str, Any], role: str, is_binary: Callable[[str], object]
) -> tuple[list[dict[str, Any]], list[memoryview]]:
    records, binary = [], []
    for name, given in values.items():
        try:
            value = _elements.prepare(given)
            datatype = _elements.datatype(value.dtype if isinstance(value, Tensor) else None)
            record: dict[str, Any] = {"name": name, "shape": value.shape, "datatype": datatype}
            if is_binary(name):
                binary.append(_elements.to_binary(value))
                record["parameters"] = {"binary_data_size": len(binary[-1])}
            else:
                record["data"] = _elements.to_json(value)
        except TensorwayError as error:
            raise located(error, f"{role} {name!r}") from error.__cause__
        records.append(record)
    return records, binary


def encode_request(
    inputs: Mapping[str, Any] | Outputs,
    outputs: str | Iterable[str] | None = None,
    *,
    binary: bool = True,
    id: str | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Message:
    """A request with any framework's tensors. Strings and bytes, alone or in arrays or lists, go as BYTES.

    outputs: the names to ask for; by default all.
    binary: whether to send, and to ask for, binary data rather than JSON.
    """
    if not isinstance(outputs, Iterable | None):
        raise ArgumentError(f"outputs must be a list of names, not a {type_name(outputs)}")
    names = (
        [outputs] if isinstance(outputs, str) else [_text(each, "an output's name") for each in outputs or ()]
    )
    records, data = _tensors(_by_name(inputs, "input"), "input", lambda _: binary)
    settings = ({"binary_data_output": True} if binary else {}) | _parameters(parameters)
    flag = {"binary_data": bool(settings.get("binary_data_output"))}
    document = {
        "id": None if id is None else _text(id, "id"),
        "parameters": settings or None,
        "inputs": records,
        "outputs": [{"name": name, "parameters": flag} for name in dict.fromkeys(names)] or None,
    }
    return _message(document, data)


def encode_response(
    outputs: Mapping[str, Any] | Outputs,
    request: InferenceRequest | None = None,
    *,
    model_name: str,
    model_version: str | None = None,
    binary: bool | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Message:
    """The answer to a request: its id, and the outputs that it asked for, in the form that it asked for.

    binary: overrides the request's choice of binary data or JSON. With neither, it is JSON.
    """
    if not isinstance(request, InferenceRequest | None):
        raise ArgumentError(f"request must be an InferenceRequest, not a {type_name(request)}")
    asked, values = request or InferenceRequest(inputs={}), _by_name(outputs, "output")
    for name in asked.outputs or ():
        if name not in values:
            raise NoSuchOutputError(f"there is no output {shown(name)}. The outputs are: {list(values)}")
        # To ignore one would answer another question than was asked.
        for extension in filter(asked.output_parameters.get(name, {}).get, _UNSUPPORTED_EXTENSIONS):
            raise ProtocolError(f'output {shown(name)}: the parameter "{extension}" is not supported')

    def is_binary(name: str) -> object:
        default = asked.parameters.get("binary_data_output")
        return asked.output_parameters.get(name, {}).get("binary_data", default) if binary is None else binary

    records, data = _tensors({name: values[name] for name in asked.outputs or values}, "output", is_binary)
    document = {
        "model_name": _text(model_name, "model_name"),
        "model_version": None if model_version is None else _text(model_version, "model_version"),
        "id": asked.id,
        "parameters": _parameters(parameters) or None,
        "outputs": records,
    }
    return _message(document, data)


def encode_error(error: BaseException | str, status: int | None = None) -> Message:
    """The protocol's error reply. Its status is 413 for a MessageTooLargeError, and otherwise 400."""
    text = str(error)
    if len(text) > _LONGEST_ERROR:  # it may quote the request
        text = f"{text[: _LONGEST_ERROR // 2]} ... {text[-_LONGEST_ERROR // 2 :]}"
    return _message(
        {"error": text}, status=status or (413 if isinstance(error, MessageTooLargeError) else 400)
    )


def _described(value: ValueInfo) -> dict[str, Any]:
    try:
        if value.dtype is None and value.type not in ("tensor(string)", "optional(tensor(string))"):
            raise UnsupportedError("the protocol carries only tensors of a declared dtype")
        datatype = _elements.datatype(value.dtype)
    except TensorwayError as error:
        raise located(error, f"cannot describe {value}") from None
    shape = [
        length if isinstance(length, int) else -1
        for length in ((None,) if value.shape is None else value.shape)
    ]
    return {"name": value.name, "datatype": datatype, "shape": shape}


def model_metadata(model: Model, name: str) -> dict[str, Any]:
    """The JSON object for a model's metadata route. Raises if the protocol cannot carry its values."""
    return {
        "name": _text(name, "name"),
        "platform": _PLATFORMS.get(model.runtime, model.runtime),
        "inputs": list(map(_described, model.inputs)),
        "outputs": list(map(_described, model.outputs)),
    }
