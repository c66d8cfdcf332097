"""The Open Inference Protocol's datatypes, and a tensor's elements as JSON and as binary data."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from tensorway.core import _native
from tensorway.core._native import StridedShape, Trait, View
from tensorway.core.backends import registry
from tensorway.core.backends.neutral import TENSORS
from tensorway.core.copy import tracing
from tensorway.core.copy.reasons import Reason, reasons_for
from tensorway.core.errors import UnsupportedError
from tensorway.core.models.runtime import ValueInfo
from tensorway.core.tensors import writes
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import dtypes, shapes
from tensorway.core.types.dtypes import DType
from tensorway.serving import _text
from tensorway.serving._errors import ProtocolError
from tensorway.serving._protocol.json import Constant, shown
from tensorway.serving._text import Array

DATATYPES: dict[str, DType | None] = {
    "BOOL": dtypes.bool,
    **{each.name.upper(): each for each in dtypes.ALL if each in dtypes.INTEGERS and each.bits >= 8},
    "FP16": dtypes.float16,
    "FP32": dtypes.float32,
    "FP64": dtypes.float64,
    "BF16": dtypes.bfloat16,
    "BYTES": None,
}
NAMES = {dtype: name for name, dtype in DATATYPES.items()}
_LENGTH = struct.Struct("<I")
_ODD_BOOLS = Reason("a bool's byte is above 1, and the protocol allows only 0 and 1", "bool", asked=True)


def is_string(value: ValueInfo) -> bool:
    return value.type in ("tensor(string)", "optional(tensor(string))")


def datatype(dtype: DType | None) -> str:
    if dtype not in NAMES:
        raise UnsupportedError(f"the protocol has no {dtype}. Cast to one of: {', '.join(DATATYPES)}.")
    return NAMES[dtype]


def _objects(items: list[bytes], shape: Sequence[int]) -> Array:
    return np.fromiter(items, object, len(items)).reshape(shape)


def from_binary(
    raw: View, offset: int, size: int, dtype: DType | None, shape: Sequence[int]
) -> Tensor | Array:
    """`size` is known to fit the shape, and to lie within the bytes."""
    if dtype is None or dtype is dtypes.bool:
        data = _native.to_ndarray(raw)[offset : offset + size]
        if dtype is None:
            return _objects(_strings(data.data, prod(shape)), shape)
        if data.max(initial=0) > 1:  # frameworks compute wrongly with any other byte
            raise ProtocolError(f"a BOOL must be the byte 0 or 1, not {data.max()}")
    view = (
        _native.as_strided(raw, shape, dtype, None, 0, offset)
        if size
        else _native.allocate(StridedShape(shape, dtype))
    )
    return _native.to_tensor(view)


def _strings(data: memoryview, count: int) -> list[bytes]:
    items, stop = [], 0
    for index in range(count):
        start = stop + _LENGTH.size
        if start > len(data) or (stop := start + _LENGTH.unpack_from(data, stop)[0]) > len(data):
            raise ProtocolError(f"BYTES element {index} runs past the tensor's {len(data)} bytes")
        items.append(data[start:stop].tobytes())
    if stop != len(data):
        raise ProtocolError(f"{len(data) - stop} bytes follow the last of the {count} BYTES elements")
    return items


def miscounted(shape: Sequence[int], count: int) -> ProtocolError:
    return ProtocolError(f'the shape {list(shape)} has {prod(shape)} elements, but "data" has {count}')


def _flat(data: list[Any], shape: Sequence[int]) -> list[Any]:
    if len(shape) < 2 or not data or type(data[0]) is not list:
        if len(data) != prod(shape):
            raise miscounted(shape, len(data))
        return data
    level: list[Any] = [data]
    for axis, length in enumerate(shape):
        if not all(type(row) is list and len(row) == length for row in level):
            raise ProtocolError(f'"data" is nested, but on axis {axis} not as the shape {list(shape)}')
        level = list(chain.from_iterable(level))
    return level


def from_json(data: list[Any], dtype: DType | None, shape: Sequence[int]) -> Tensor | Array:
    """No element changes on the way, but for a number's rounding to a float dtype."""
    items, name = _flat(data, shape), NAMES[dtype]
    if dtype is None or dtype is dtypes.bool:
        allowed: set[type] = {str} if dtype is None else {bool}
    else:
        allowed = {int, float, Constant}
    kinds = set(map(type, items))
    if not kinds <= allowed:
        at = next(at for at, item in enumerate(items) if type(item) not in allowed)
        raise ProtocolError(f"{shown(items[at])} is not a {name} element, at index {_text.index(at, shape)}")
    if dtype is None:
        try:
            return _objects([item.encode() for item in items], shape)
        except UnicodeEncodeError as error:
            raise ProtocolError(f"a BYTES element is not text: {error}") from None
    try:
        array = _floats(items, dtype) if dtype in dtypes.FLOATS else _integers(items, kinds, dtype)
    except OverflowError:
        raise ProtocolError(f'"data" has a number that does not fit {name}') from None
    return _native.to_tensor(_native.from_ndarray(array.reshape(shape)))


def _integers(items: list[Any], kinds: set[type], dtype: DType) -> Array:
    if not kinds <= {int, bool}:
        # From 2**52 on, the parser may have rounded it.
        if not all(type(item) is int or (item.is_integer() and abs(item) < 2**52) for item in items):
            raise OverflowError
        items = list(map(int, items))
    return np.array(items, dtype.numpy)


def _floats(items: list[Any], dtype: DType) -> Array:
    array: Array = _native.hand_off(np.array(items, np.float64), registry.backend("numpy"), dtype=dtype)
    if any(type(items[at]) is not Constant for at in np.flatnonzero(np.isinf(array))):
        raise OverflowError
    return array


def _class_scores(maps: list[Any]) -> tuple[Array, str]:
    """ZipMap's output, a map from classes to scores for each row, as a matrix and its columns' names."""
    classes = list(maps[0])
    for index, row in enumerate(maps):
        if not isinstance(row, dict) or row.keys() != maps[0].keys():
            raise UnsupportedError(f"maps go as a matrix, so row {index} must have the keys of row 0")
    rows = [[row[name] for name in classes] for row in maps]
    if set(map(type, classes)) - {int, str} or set(map(type, chain.from_iterable(rows))) - {float}:
        raise UnsupportedError("a map must be from integers or strings to floats")
    scores = np.array(rows, np.float64)
    with np.errstate(over="ignore"):
        narrow = scores.astype(np.float32)
    return narrow if np.array_equal(narrow, scores, equal_nan=True) else scores, json.dumps(classes)


def prepare(value: object) -> tuple[Tensor | Array, str, dict[str, Any]]:
    """A tensor that the protocol can carry, or an array of bytes objects; its datatype; its parameters."""
    if _text.is_text(value):
        array = _text.strings(value)
        try:
            items = [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]
        except UnicodeEncodeError as error:
            raise UnsupportedError(f"a string has no UTF-8 form: {error}") from None
        return _objects(items, array.shape), "BYTES", {}
    parameters = {}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value, parameters["classes"] = _class_scores(value)
    try:
        tensor = _native.as_tensor(value)
    except UnsupportedError:
        _text.refuse_mixed(value)
        raise
    name = datatype(tensor.dtype)
    if tensor._metadata and (tensor._metadata.format or tensor._metadata.quant):
        raise UnsupportedError(
            "the protocol cannot say that a tensor is packed or quantized. Send to_format('ND') or "
            "astype('float32') for its values, or numpy() for its stored elements."
        )
    return tensor.to_host(), name, parameters


def to_binary(value: Tensor | Array) -> memoryview:
    if isinstance(value, np.ndarray):
        items = value.ravel()  # in NumPy 2.4, `flat` stops at rank 32
        if max(map(len, items), default=0) >= 2**32:
            raise UnsupportedError("a BYTES element is shorter than 4 GiB")
        return memoryview(b"".join(part for item in items for part in (_LENGTH.pack(len(item)), item)))
    if gaps := reasons_for(value, Trait.NOT_DENSE):
        tracing.check("the message", gaps, value.nbytes)
        value = _native.hand_off(value, TENSORS, why=gaps[0])
    data = _native.to_ndarray(shapes.as_bytes(value))
    if value.dtype is dtypes.bool and data.max(initial=0) > 1:
        tracing.record([_ODD_BOOLS], data.size)
        data = np.minimum(data, 1)
    return data.data.toreadonly()


def to_json(value: Tensor | Array) -> list[Any]:
    if isinstance(value, Tensor):
        return writes.as_numbers(View(value)).ravel().tolist()  # type: ignore[no-any-return]
    try:
        return [item.decode() for item in value.ravel()]
    except UnicodeDecodeError as error:
        raise UnsupportedError(
            f"JSON cannot hold BYTES that are not UTF-8 ({error}). Use binary data."
        ) from None
