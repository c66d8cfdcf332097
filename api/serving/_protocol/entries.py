"""A message's tensors as it describes them, checked as far as they can be without their binary data."""

from __future__ import annotations

from math import prod
from typing import Any

from tensorway.core._native import View
from tensorway.core.errors import located
from tensorway.core.types.dtypes import DType
from tensorway.serving._errors import ProtocolError
from tensorway.serving._protocol import elements as _elements
from tensorway.serving._protocol.elements import DATATYPES
from tensorway.serving._protocol.json import Constant, field, optional, shown
from tensorway.serving._protocol.limits import Limits
from tensorway.serving._protocol.messages import Parameters

_MAX_RANK = 64
_PLAIN = (str, int, bool, float)

Entry = tuple[DType | None, list[int], list[Any] | None, int]
"""The dtype, or None for BYTES; the shape; the JSON data, if it has that; the bytes of its binary data."""


def parameters(record: dict[str, Any], flag: str = "") -> Parameters:
    given: dict[str, Any] | None = record.get("parameters")
    if given is None:
        return {}
    if type(given) is not dict:
        field(record, "parameters", dict)
    kept = {}
    for name, value in given.items():
        if type(value) in _PLAIN:
            kept[name] = value
        elif type(value) is Constant:
            kept[name] = float(value)
        elif value is not None:
            raise ProtocolError(f"the parameter {shown(name)} must be a string, a number, true or false")
    if flag and type(kept.get(flag, False)) is not bool:
        field(kept, flag, bool)
    return kept


def by_name(records: list[Any], role: str, limits: Limits) -> dict[str, dict[str, Any]]:
    if len(records) > limits.tensors:
        limits._check("tensors", len(records), f"there are {{}} {role}s")
    named: dict[str, dict[str, Any]] = {}
    for record in records:
        if type(record) is not dict or type(name := record.get("name")) is not str:
            raise ProtocolError(f'{role} {len(named)} must be an object with a "name", not {shown(record)}')
        if name in named:
            raise ProtocolError(f"{role} {shown(name)} is given twice")
        named[name] = record
    return named


def measure(datatype: str, shape: list[Any], limits: Limits) -> tuple[DType | None, int]:
    """The dtype and the number of elements."""
    if datatype not in DATATYPES:
        raise ProtocolError(f"unknown datatype {shown(datatype)}. There are: {', '.join(DATATYPES)}.")
    span, is_short = 1, len(shape) <= _MAX_RANK
    for length in shape:
        if not is_short or type(length) is not int or not 0 <= length < 2**64:
            raise ProtocolError(
                f"a shape must be at most {_MAX_RANK} lengths, each an integer from 0 to 2**64 - 1, "
                f"not {shown(shape)}"
            )
        span *= length or 1
    if span > limits.body_bytes or span > 2**55:
        raise ProtocolError(f"the shape {shown(shape)} is too large for a body of {limits.body_bytes} bytes")
    if 0 in shape:  # it sends nothing, yet a model would allocate by its other axes
        limits._check("items", span, "the other axes of an empty tensor span {} elements")
        span = 0
    return DATATYPES[datatype], span


def size_error(datatype: str, shape: list[int], found: str) -> ProtocolError:
    dtype = DATATYPES[datatype]
    needed = f"{prod(shape) * dtype.bits // 8} bytes" if dtype else f"{prod(shape) * 4} bytes or more"
    return ProtocolError(f"the shape {shape} of {datatype} needs {needed}, but {found}")


def fits(size: int, dtype: DType | None, count: int) -> bool:
    """Whether binary data may have that size. A BYTES element starts with its length."""
    return size * 8 == count * dtype.bits if dtype else size >= count * 4


class Tensors:
    """The inputs or the outputs in a message's JSON."""

    __slots__ = ("_entries", "_role", "binary_size", "parameters")

    def __init__(self, document: dict[str, Any], role: str, limits: Limits) -> None:
        self._role = role
        self._entries: dict[str, Entry] = {}
        self.parameters: dict[str, Parameters] = {}
        self.binary_size = strings = 0
        for name, record in by_name(field(document, role + "s", list), role, limits).items():
            try:
                datatype, shape, data = record.get("datatype"), record.get("shape"), record.get("data")
                if type(datatype) is not str or type(shape) is not list:
                    datatype, shape = field(record, "datatype", str), field(record, "shape", list)
                dtype, count = measure(datatype, shape, limits)
                own = parameters(record)
                size = own.get("binary_data_size")
                if (size is None) == (data is None):
                    raise ProtocolError('it must have either "data" or the parameter "binary_data_size"')
                if size is None:
                    data, size = optional(record, "data", list), 0
                else:
                    if type(size) is not int:
                        size = field(own, "binary_data_size", int)
                    if not fits(size, dtype, count):
                        raise size_error(datatype, shape, f"binary_data_size is {shown(size)}")
                    if size > limits.body_bytes:
                        limits._check("body_bytes", size, "binary_data_size is {}")
                    del own["binary_data_size"]
            except ProtocolError as error:
                raise located(error, f"{role} {shown(name)}") from None
            self._entries[name] = dtype, shape, data, size
            self.binary_size += size
            if own:
                self.parameters[name] = own
            if dtype is None:
                strings += count
        if strings:
            limits._check("items", strings, "there are {} BYTES elements")

    def check_outline(self) -> None:
        for name, (_, shape, data, _) in self._entries.items():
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
        for name, (dtype, shape, data, size) in self._entries.items():
            try:
                if data is None:
                    values[name] = _elements.from_binary(raw, offset, size, dtype, shape)
                else:
                    values[name] = _elements.from_json(data, dtype, shape)
            except ProtocolError as error:
                raise located(error, f"{self._role} {shown(name)}") from None
            offset += size
        return values
