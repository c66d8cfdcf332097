"""What an ONNX model declares, read from its wire format so that the onnx package is not needed.

OpenVINO 2026.5 drops the names of dimensions, and merges the names of values that are equal.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from mmap import mmap

Span = tuple[int, int]

# Field numbers in onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT = 5, 11, 12
_INITIALIZER_NAME = 8
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR = 1
_TENSOR_ELEMENT, _TENSOR_SHAPE = 1, 2
_SHAPE_DIMENSION = 1
_DIMENSION_LENGTH, _DIMENSION_SYMBOL = 1, 2

_FIXED_WIDTHS = {1: 8, 5: 4}
_NO_SYMBOL = ("", "?", "*", "None", "-1")  # exporters write these for lengths that they know nothing about


@dataclass(frozen=True, slots=True)
class Declared:
    name: str
    element: int
    """ONNX's number for the dtype, or 0."""
    shape: tuple[int | str | None, ...] | None


class Header:
    """Raises ValueError unless the data is a whole ONNX model whose inputs and outputs are tensors."""

    def __init__(self, data: bytes | mmap) -> None:
        self._data = data
        graph = self._last((0, len(data)), _MODEL_GRAPH)
        if graph is None:
            raise ValueError("it is truncated or damaged: it has no graph")
        weights = {self._text(each, _INITIALIZER_NAME) for each in self._all(graph, _GRAPH_INITIALIZER)}
        inputs = map(self._value, self._all(graph, _GRAPH_INPUT))
        self.inputs = [each for each in inputs if each.name not in weights]
        self.outputs = [self._value(each) for each in self._all(graph, _GRAPH_OUTPUT)]

    def _value(self, span: Span) -> Declared:
        name, kind = self._text(span, _VALUE_NAME), self._last(span, _VALUE_TYPE)
        if kind is None or kind[0] == kind[1]:
            return Declared(name, 0, None)
        tensor = self._last(kind, _TYPE_TENSOR)
        if tensor is None:
            raise ValueError(f"{name!r} is a sequence, map, optional or sparse tensor. Use runtime='ort'.")
        shape = self._last(tensor, _TENSOR_SHAPE)
        lengths = shape and tuple(map(self._length, self._all(shape, _SHAPE_DIMENSION)))
        return Declared(name, self._number(tensor, _TENSOR_ELEMENT) or 0, lengths)

    def _length(self, span: Span) -> int | str | None:
        length = self._number(span, _DIMENSION_LENGTH)
        if length is not None:
            return length if length < 2**63 else None  # negative
        symbol = self._text(span, _DIMENSION_SYMBOL)
        return None if symbol in _NO_SYMBOL else symbol

    def _text(self, span: Span, field: int) -> str:
        start, end = self._last(span, field) or (0, 0)
        return self._data[start:end].decode(errors="replace")

    def _number(self, span: Span, field: int) -> int | None:
        return {n: value for n, value in self._fields(span) if isinstance(value, int)}.get(field)

    def _all(self, span: Span, field: int) -> list[Span]:
        return [value for n, value in self._fields(span) if n == field and isinstance(value, tuple)]

    def _last(self, span: Span, field: int) -> Span | None:
        found = self._all(span, field)
        return found[-1] if found else None

    def _fields(self, span: Span) -> Iterator[tuple[int, int | Span]]:
        at, end = span
        while at < end:
            tag, at = self._varint(at, end)
            field, wire = tag >> 3, tag & 7
            if not field or wire not in (0, 2, *_FIXED_WIDTHS):
                raise ValueError(f"it is truncated or damaged: byte {at - 1} starts no field")
            if wire in _FIXED_WIDTHS:
                at += _FIXED_WIDTHS[wire]
                continue
            number, at = self._varint(at, end)
            if wire == 0:
                yield field, number
                continue
            if at + number > end:
                raise ValueError(f"it is truncated or damaged: {at + number - end} bytes are missing")
            yield field, (at, at + number)
            at += number

    def _varint(self, at: int, end: int) -> tuple[int, int]:
        number = 0
        for index in range(at, min(at + 10, end)):
            byte = self._data[index]
            number |= (byte & 127) << 7 * (index - at)
            if byte < 128:
                return number, index + 1
        raise ValueError(f"it is truncated or damaged: the number at byte {at} does not end")
