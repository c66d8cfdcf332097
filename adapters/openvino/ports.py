"""A model's inputs and outputs, in the words of its source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorway import ModelError, UnsupportedError, ValueInfo
from tensorway.adapters.openvino import elements
from tensorway.adapters.openvino.onnx_header import Declared, Header
from tensorway.plugins import DTYPES


@dataclass(frozen=True, slots=True)
class Ports:
    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    """In OpenVINO's order."""
    slots: dict[str, int]
    """OpenVINO's index of each input. It drops some of those that nothing reads."""


def of_model(model: Any) -> Ports:
    """Of an ov.Model or an ov.CompiledModel."""
    symbols: list[Any] = []
    names = _names(model.inputs, "input")
    inputs = tuple(_describe(name, port, symbols) for name, port in zip(names, model.inputs, strict=True))
    named = zip(_names(model.outputs, "output"), model.outputs, strict=True)
    outputs = tuple(_describe(name, port, symbols) for name, port in named)
    return Ports(inputs, outputs, {name: slot for slot, name in enumerate(names)})


def of_onnx(model: Any, header: Header) -> Ports:
    """Of an ov.Model that was read from ONNX."""
    theirs = model.inputs
    slots = {
        each.name: at for at, port in enumerate(theirs) for each in header.inputs if each.name in port.names
    }
    if len(slots) < len(theirs) == len(header.inputs):
        # OpenVINO 2026.5 renames an input that a Dropout passes on to an output, but keeps the order.
        slots = {each.name: at for at, each in enumerate(header.inputs)}
    if sorted(slots.values()) != list(range(len(theirs))) or len(model.outputs) != len(header.outputs):
        raise ModelError("OpenVINO does not keep the inputs and outputs that the ONNX model declares")
    inputs = tuple(
        _declared(each, theirs[slots[each.name]] if each.name in slots else None) for each in header.inputs
    )
    return Ports(inputs, tuple(map(_declared, header.outputs, model.outputs)), slots)


def _declared(value: Declared, port: Any) -> ValueInfo:
    dtype = next((each for each in DTYPES if each.onnx == value.element), None)
    if port is None:
        if dtype is None:
            raise UnsupportedError(f"the input {value.name!r} is no tensor of numbers. Use runtime='ort'.")
        return ValueInfo(value.name, dtype, value.shape, dtype.name)
    info = _describe(value.name, port, [])
    if dtype is not None and dtype is not info.dtype:
        raise ModelError(f"the model declares {value.name!r} as {dtype}, but to OpenVINO it is {info}")
    return info if value.shape is None else replace(info, shape=value.shape)


def _describe(name: str, port: Any, symbols: list[Any]) -> ValueInfo:
    dtype, kind = elements.dtype_of(port.element_type), port.element_type.get_type_name()
    if kind == "string":  # passing them through an Identity corrupts the heap in OpenVINO 2026.5
        raise UnsupportedError(
            f"{name!r} holds strings, which OpenVINO does not handle safely. Use runtime='ort', or "
            "tokenize outside the model."
        )
    if dtype is None:
        raise UnsupportedError(
            f"{name!r} holds {kind} elements, which tensorway lacks. Convert them in the model."
        )
    shape = port.partial_shape
    lengths = None if shape.rank.is_dynamic else tuple(_length(each, symbols) for each in shape)
    return ValueInfo(name, dtype, lengths, kind)


def _length(dimension: Any, symbols: list[Any]) -> int | str | None:
    if dimension.is_static:
        return int(dimension.get_length())
    if not dimension.has_symbol():
        return None
    symbol = dimension.get_symbol()  # it has no name, and can only be compared
    if symbol not in symbols:
        symbols.append(symbol)
    return f"s{symbols.index(symbol)}"


def _names(ports: Sequence[Any], stem: str) -> list[str]:
    """One name each. A port has any number, and shares them with the ports of equal values."""
    names: list[str] = []
    taken = {name for port in ports for name in port.names}
    for at, port in enumerate(ports):
        own = port.node.friendly_name.removesuffix("/sink_port_0")
        free = sorted(port.names - set(names))
        if free:
            names.append(own if own in free else free[0])
            continue
        name = own if stem == "input" else stem if len(ports) == 1 else f"{stem}_{at}"
        while name in taken or name in names:
            name += "_"
        names.append(name)
    return names
