"""Arrow's arrays: of numbers, of fixed-size lists, and of fixed-shape tensors."""

from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tensorway.core import _native
from tensorway.core._native import Importer, Trait, View
from tensorway.core.backends.base import BaseBackend
from tensorway.core.copy.reasons import Reason
from tensorway.core.errors import DeviceError, ExchangeError, UnsupportedError, gist
from tensorway.core.exchange.copied import Copied, gathered
from tensorway.core.exchange.marks import Marks, mark
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape

_TO_ARROW = {each: pa.from_numpy_dtype(each.numpy) for each in dtypes.NUMPY_OWN - dtypes.COMPLEX}
_FROM_ARROW: dict[int, DType] = {native.id: ours for ours, native in _TO_ARROW.items()}
_BOOL = dtypes.bool
_NUMBER_ARRAYS = {type(pa.nulls(0, kind)) for each, kind in _TO_ARROW.items() if each is not _BOOL}
_MAX_LIST_SIZE = 2**31 - 1

_BITS = Reason("Arrow holds bool as one bit for each element", "bit_packed")

# The first that applies says what to do with a type that is not a tensor's.
_ADVICE = (
    ("dictionary", "Call .dictionary_decode(), or take its .indices."),
    ("run_end_encoded", "Call pyarrow.compute.run_end_decode on it."),
    ("decimal", "Cast it to pyarrow.float64(), which may round."),
    ("interval", "Extract the numbers that you need."),
    ("temporal", "Cast it to the integer type of its width, for a count of its unit."),
    (
        "list large_list list_view large_list_view",
        "Its lists may differ in length. If they do not, cast it to pyarrow.list_(type, size).",
    ),
    ("struct", "Pick a field."),
    ("string large_string string_view", "Encode or parse the text as numbers first."),
)

# An array takes no attributes, so the Storage under each that `adopt` made is noted here, by the array's id.
_ADOPTED: Marks = {}


class _Row(NamedTuple):
    """One item of an array, as a tensor. Strides count elements."""

    dtype: DType
    shape: Shape = ()
    stride: Shape = ()


def _row(kind: Any) -> _Row:
    if dtype := _FROM_ARROW.get(kind.id):
        return _Row(dtype)
    if isinstance(kind, pa.FixedSizeListType):
        item, physical, order = _row(kind.value_type), [kind.list_size], [0]
    elif isinstance(kind, pa.FixedShapeTensorType):
        item, physical = _row(kind.value_type), kind.shape
        order = kind.permutation or list(range(len(physical)))
        # The strides rest on this, and a type may come from a stream that nobody checked.
        fits = min(physical, default=0) >= 0 and prod(physical) == kind.storage_type.list_size
        if not fits or sorted(order) != list(range(len(physical))):
            raise ExchangeError(f"the Arrow type {kind} is malformed: check its shape and permutation")
    else:
        raise UnsupportedError(f"an Arrow array of {kind} is not a tensor. {_advice(kind)}")
    # By the format, logical axis i is physical axis permutation[i]. pyarrow 27's own conversions
    # misread every permutation that is not its own inverse.
    step = prod(item.shape)
    shape = (*(physical[axis] for axis in order), *item.shape)
    return _Row(item.dtype, shape, (*(step * prod(physical[axis + 1 :]) for axis in order), *item.stride))


def _advice(kind: Any) -> str:
    if isinstance(kind, pa.BaseExtensionType):
        return "The extension type's meaning would be lost. Take its .storage to drop it."
    for names, advice in _ADVICE:
        if any(getattr(pa.types, f"is_{name}")(kind) for name in names.split()):
            return advice
    return "tensorway takes numbers and bool, alone or in fixed-size lists or fixed-shape tensors."


def _check(array: Any) -> None:
    if not array.is_cpu:
        raise DeviceError(
            f"the Arrow array is in {array.device_type.name} memory, and only the CPU's is supported. "
            "Call .copy_to(pyarrow.default_cpu_memory_manager())."
        )
    try:
        array.validate()  # the sizes of the buffers, at every level; it reads no values
    except pa.ArrowException as error:
        raise ExchangeError(f"the Arrow array is malformed: {gist(error)}") from error


def _children(lists: Any) -> Any:
    # `values` ignores the lists' own offset and length, and pyarrow 18 validates without that offset.
    size, values = lists.type.list_size, lists.values
    start, count = lists.offset * size, len(lists) * size
    if not 0 <= start <= len(values) - count:
        raise ExchangeError(f"the Arrow array is malformed: its lists reach past their {len(values)} values")
    return values.slice(start, count)


def _elements(chunks: list[Any]) -> list[Any]:
    """For each chunk, the flat array of just its elements, provided that no level has a null."""
    if isinstance(chunks[0], pa.ExtensionArray):
        chunks = [each.storage for each in chunks]
    nested = isinstance(chunks[0], pa.FixedSizeListArray)
    if count := sum([each.null_count for each in chunks]):
        raise UnsupportedError(
            f"the Arrow array has {count} null {'list' if nested else 'element'}{'s' * (count > 1)}, and "
            "a tensor has no nulls. Fill them with pyarrow.compute.fill_null, or filter their rows out."
        )
    return _elements(list(map(_children, chunks))) if nested else chunks


def _view(elements: Any, length: int, row: _Row, owner: object = None) -> View:
    """The flat elements as `length` rows. Those of bool are unpacked into new memory."""
    data, start, count = elements.buffers()[1], elements.offset, len(elements)
    size, packed = row.dtype.numpy.itemsize, row.dtype is dtypes.bool
    # pyarrow 18 lets a negative offset pass validation.
    if not 0 <= start <= (data.size * 8 if packed else data.size // size) - count:
        raise ExchangeError(f"the Arrow array is malformed: it reaches past its buffer of {data.size} bytes")
    if packed:
        bits = np.frombuffer(data, np.uint8)[start // 8 :]
        data, start = pa.py_buffer(np.unpackbits(bits, count=start % 8 + count, bitorder="little")), start % 8
    stride = [step * size for step in (prod(row.shape), *row.stride)] if row.shape else None
    address, shape = data.address + start * size, (length, *row.shape)
    return _native.wrap(owner or data, address, shape, row.dtype, stride, 0, (1, 0), True, data)


def _gather(chunks: list[Any], row: _Row, out: np.ndarray[Any, Any]) -> None:
    start = 0
    for elements in chunks:
        length = len(elements) // prod(row.shape)
        out[start : start + length] = _native.to_ndarray(_view(elements, length, row))
        start += length


def _borrow(value: Any) -> View | Copied:
    """An Array or a ChunkedArray."""
    row, length = _row(value.type), len(value)
    chunks = list(filter(len, value.chunks)) if isinstance(value, pa.ChunkedArray) else [value]
    for each in chunks:
        _check(each)
    chunks = _elements(chunks) if length else []
    if not length or 0 in row.shape:
        return _native.wrap(value, 0, (length, *row.shape), row.dtype, readonly=True)
    if len(chunks) == 1 and row.dtype is not dtypes.bool:
        adopted = _ADOPTED.get(id(value))
        return _view(chunks[0], length, row, adopted and adopted[0])
    reason = Reason(f"it lies in {len(chunks)} chunks", "chunked") if len(chunks) > 1 else _BITS
    return gathered(reason, (length, *row.shape), row.dtype, partial(_gather, chunks, row))


def _export_numbers(array: Any) -> object:
    """One flat array, by Arrow's own DLPack export, which refuses nulls and device memory."""
    if id(array) in _ADOPTED:
        return _borrow(array)
    array.validate()
    return array.__dlpack__(max_version=(1, 0))


def _exports_read_only() -> bool:
    """pyarrow 18 has only legacy capsules, which cannot say that Arrow's memory is read-only."""
    try:
        return _native.from_capsule(_export_numbers(pa.nulls(0, pa.int8()))).readonly
    except TypeError:
        return False


def _borrow_one(scalar: Any) -> View | Copied:
    """One tensor of an array of them, as `array[i]` gives."""
    if not scalar.is_valid:
        raise UnsupportedError("the Arrow tensor is null. Check .is_valid first.")
    kind = scalar.type
    found = _borrow(
        kind.wrap_array(pa.Array.from_buffers(kind.storage_type, 1, [None], 0, 0, [scalar.value.values]))
    )
    if isinstance(found, Copied):
        whole, fill = found.view, found.fill
        assert fill is not None
        return gathered(found.reason, whole.shape[1:], whole.dtype, lambda out: fill(out[None]))
    return _native.as_strided(found, found.shape[1:], found.dtype, (found.stride or ())[1:])


def _adopt(view: View) -> Any:
    kind, (length, *shape) = _TO_ARROW[view.dtype], view.shape
    if view.dtype is dtypes.bool:
        data = pa.py_buffer(np.packbits(_native.to_ndarray(view), axis=None, bitorder="little"))
    else:
        data = pa.foreign_buffer(view.address, view.nbytes, view.buffer)
    array = pa.Array.from_buffers(kind, view.size, [None, data], 0)
    if shape:
        kind = pa.fixed_shape_tensor(kind, shape)
        array = kind.wrap_array(pa.Array.from_buffers(kind.storage_type, length, [None], 0, 0, [array]))
    if view.dtype is not dtypes.bool:
        mark(_ADOPTED, array, view.buffer)
    return array


class ArrowBackend(BaseBackend[Any]):
    name = "arrow"
    dtypes = frozenset(_TO_ARROW)
    # A permutation could describe some strided memory, but pyarrow 27 would misread it.
    refuses = Trait.ENCODINGS | Trait.NOT_DENSE | Trait.UNALIGNED
    immutable = falls_back = True
    doubtful = dtypes
    rebuilt = {_BOOL: _BITS}  # noqa: RUF012

    def owns(self, value: object) -> bool:
        # Not a Buffer, which is a plain buffer, nor a Table or another scalar, which a container may hold.
        return isinstance(value, pa.Array | pa.ChunkedArray | pa.Tensor | pa.FixedShapeTensorScalar)

    def dtype_of(self, dtype: object) -> DType | None:
        return _FROM_ARROW.get(dtype.id) if isinstance(dtype, pa.DataType) else None

    def require(self, dtype: DType, shape: Shape) -> None:
        super().require(dtype, shape)
        if not shape:
            raise UnsupportedError(
                "an Arrow array has a length, and a tensor of rank 0 has none. Reshape it to (1,)."
            )
        if prod(shape[1:]) > _MAX_LIST_SIZE:
            raise UnsupportedError(
                f"an Arrow tensor has at most {_MAX_LIST_SIZE} elements, and each row of the shape {shape} "
                "has more. Reshape it so that its first axis is longer."
            )

    def is_tensor(self, value: Any) -> bool:
        try:
            return not isinstance(value, pa.ChunkedArray) or bool(_row(value.type))
        except UnsupportedError:  # a table's column of text, say
            return False

    def advice(self, value: object) -> str | None:
        if isinstance(value, pa.Table | pa.RecordBatch):
            return "Pick a column, or pass a dict of columns."
        return "Call .as_py() on it." if isinstance(value, pa.Scalar) else None

    def importer(self, kind: type) -> Importer:
        return Importer(
            (_export_numbers if kind in _NUMBER_ARRAYS and _exports_read_only() else self.borrow,), self
        )

    def refuse(self, value: Any) -> None:
        if type(value) in _NUMBER_ARRAYS:
            _borrow(value)  # which names the cause

    def borrow(self, value: Any) -> View | Copied:
        if isinstance(value, pa.Tensor):
            array = value.to_numpy()
            array.flags.writeable = False
            return _native.from_ndarray(array)
        return _borrow_one(value) if isinstance(value, pa.FixedShapeTensorScalar) else _borrow(value)

    def adopt(self, view: View) -> Any:
        return _adopt(view)


BACKEND = ArrowBackend()
