"""Writes the Open Inference Protocol's requests and responses over HTTP."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorway.core.devices.moves import ALIGNMENT
from tensorway.core.errors import (
    ArgumentError,
    NoSuchOutputError,
    TensorwayError,
    located,
    type_name,
)
from tensorway.core.types.outputs import Outputs
from tensorway.serving._errors import ProtocolError
from tensorway.serving._protocol import elements as _elements
from tensorway.serving._protocol.json import shown
from tensorway.serving._protocol.messages import JSON_LENGTH, InferenceRequest, Message

_BINARY_ONLY = ("FP16", "BF16")
_UNSUPPORTED_EXTENSIONS = ("classification", "shared_memory_region")


def json_message(document: dict[str, Any], binary: Sequence[memoryview] = (), status: int = 200) -> Message:
    present = {name: value for name, value in document.items() if value is not None}
    head = json.dumps(present, separators=(",", ":")).encode()
    headers = {"Content-Type": "application/json"}
    if binary:
        head += b" " * (-len(head) % ALIGNMENT)  # so that the receiver can use the data where it lands
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}
    # In chunked transfer coding, an empty chunk would end the body.
    chunks = (memoryview(head), *filter(len, binary))
    return Message(chunks, headers | {"Content-Length": str(sum(map(len, chunks)))}, status)


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise ArgumentError(f"{what} must be a string, not a {type_name(value)}")
    return value


def checked_parameters(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ArgumentError(f"parameters must be a dict, not a {type_name(given)}")
    parameters = {}
    for name, value in (given or {}).items():
        parameters[text(name, "a parameter's name")] = (
            value.item() if isinstance(value, np.generic) else value
        )
        if not isinstance(parameters[name], str | int | float):
            raise ArgumentError(
                f"the parameter {name!r} must be a string, a number or a bool, not a {type_name(value)}"
            )
    return parameters


def by_name(tensors: object, role: str) -> dict[str, Any]:
    if not isinstance(tensors, Mapping | Outputs):
        raise ArgumentError(f"the {role}s must be a dict from names to tensors, not a {type_name(tensors)}")
    return {text(name, f"an {role}'s name"): value for name, value in tensors.items()}


def output_names(outputs: object) -> list[str]:
    if not isinstance(outputs, Iterable | None):
        raise ArgumentError(f"outputs must be a list of names, not a {type_name(outputs)}")
    names = [outputs] if isinstance(outputs, str) else outputs or ()
    return list(dict.fromkeys(text(each, "an output's name") for each in names))


def asked_for(outputs: object, request: object) -> tuple[InferenceRequest, dict[str, Any]]:
    """The request, or an empty one for None; and the outputs that it asks for."""
    if not isinstance(request, InferenceRequest | None):
        raise ArgumentError(f"request must be an InferenceRequest, not a {type_name(request)}")
    asked, values = request or InferenceRequest(inputs={}), by_name(outputs, "output")
    for name in asked.outputs or ():
        if name not in values:
            raise NoSuchOutputError(f"there is no output {shown(name)}. The outputs are: {list(values)}")
        # To ignore one would answer another question than was asked.
        for extension in filter(asked.output_parameters.get(name, {}).get, _UNSUPPORTED_EXTENSIONS):
            raise ProtocolError(f'output {shown(name)}: the parameter "{extension}" is not supported')
    return asked, {name: values[name] for name in asked.outputs or values}


def _tensors(
    values: dict[str, Any], role: str, is_binary: Callable[[str], object]
) -> tuple[list[dict[str, Any]], list[memoryview]]:
    records, binary = [], []
    for name, given in values.items():
        try:
            value, datatype, parameters = _elements.prepare(given)
            record: dict[str, Any] = {"name": name, "shape": value.shape, "datatype": datatype}
            if is_binary(name):
                binary.append(_elements.to_binary(value))
                parameters["binary_data_size"] = len(binary[-1])
            else:
                if datatype in _BINARY_ONLY:
                    warning = f"{role} {name!r}: Triton rejects {datatype} as JSON. Use binary data."
                    warnings.warn(warning, stacklevel=3)
                record["data"] = _elements.to_json(value)
        except TensorwayError as error:
            raise located(error, f"{role} {name!r}") from error.__cause__
        records.append(record | {"parameters": parameters} if parameters else record)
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
    names = output_names(outputs)
    records, data = _tensors(by_name(inputs, "input"), "input", lambda _: binary)
    settings = ({"binary_data_output": True} if binary else {}) | checked_parameters(parameters)
    flag = {"binary_data": bool(settings.get("binary_data_output"))}
    document = {
        "id": None if id is None else text(id, "id"),
        "parameters": settings or None,
        "inputs": records,
        "outputs": [{"name": name, "parameters": flag} for name in names] or None,
    }
    return json_message(document, data)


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
    asked, values = asked_for(outputs, request)

    def is_binary(name: str) -> object:
        default = asked.parameters.get("binary_data_output")
        return asked.output_parameters.get(name, {}).get("binary_data", default) if binary is None else binary

    records, data = _tensors(values, "output", is_binary)
    document = {
        "model_name": text(model_name, "model_name"),
        "model_version": None if model_version is None else text(model_version, "model_version"),
        "id": asked.id,
        "parameters": checked_parameters(parameters) or None,
        "outputs": records,
    }
    return json_message(document, data)
