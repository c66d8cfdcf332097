"""The memory of Arrow's arrays: of numbers, of lists of one length, and of fixed-shape tensors."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import tensorway as tw
from tensorway import (
    DeviceError,
    DType,
    ExchangeError,
    Reason,
    Tensor,
    UnsupportedError,
    plugins,
)
from tensorway.plugins import (
    Copied,
    Marks,
    gathered,
    gist,
)

TO_ARROW = {each: pa.from_numpy_dtype(each.numpy) for each in plugins.NUMPY_DTYPES if each.numpy.kind != "c"}
FROM_ARROW: dict[int, DType] = {native.id: ours for ours, native in TO_ARROW.items()}
NUMBER_ARRAYS = {type(pa.nulls(0, kind)) for each, kind in TO_ARROW.items() if each is not tw.bool}

BITS = Reason("Arrow holds bool as one bit for each element", "bit_packed")

# The first that applies says what to do with a type that is not a tensor's.
_ADVICE = (
    ("dictionary", "Pass the categories' values or their codes: in Arrow, .dictionary_decode() or .indices."),
    ("run_end_encoded", "Call pyarrow.compute.run_end_decode on it."),
    ("decimal", "Cast it to pyarrow.float64(), which may round."),
    ("interval", "Extract the numbers that you need."),
    ("temporal", "Cast it to the integer type of its width, for a count of its unit."),
    ("list_view large_list_view", "If its lists have one length, cast it to pyarrow.list_(type, size)."),
    ("struct", "Pick a field."),
    ("string large_string string_view", "Encode or parse the text as numbers first."),
)

# An array takes no attributes, so the Storage under each that `adopt` made is noted here, by the array's id.
_ADOPTED: Marks = {}


class _Row(NamedTuple):
    """One item of an array, as a tensor. Strides count elements."""

    dtype: DType
    shape: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()


def row_of(kind: Any) -> _Row:
    if dtype := FROM_ARROW.get(kind.id):
        return _Row(dtype)
    if isinstance(kind, pa.FixedSizeListType):
        item, physical, order = row_of(kind.value_type), [kind.list_size], [0]
    elif isinstance(kind, pa.FixedShapeTensorType):
        item, physical = row_of(kind.value_type), kind.shape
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


def has_free_lengths(kind: Any) -> bool:
    """Whether it is a list, at some level, whose type does not give its length."""
    if isinstance(kind, pa.FixedSizeListType):
        return has_free_lengths(kind.value_type)
    return isinstance(kind, pa.ListType | pa.LargeListType) and not isinstance(kind, pa.MapType)


def _with_fixed_lengths(kind: Any, chunks: list[Any]) -> tuple[Any, list[Any]]:
    """The same memory as fixed-size lists, provided that the lists of each level have one length."""
    if not has_free_lengths(kind):
        return kind, chunks
    if isinstance(kind, pa.FixedSizeListType):
        size = kind.list_size
    else:
        lengths = [each.value_lengths().drop_null().to_numpy() for each in chunks]
        found = {int(end(each)) for each in lengths if each.size for end in (np.min, np.max)}
        if len(found) > 1:
            raise UnsupportedError(
                f"the Arrow array is ragged: its lists have {min(found)} to {max(found)} items. Pad them."
            )
        size = found.pop() if found else 0
        # A null list has no items, so they have to be made.
        chunks = [each.cast(pa.list_(kind.value_type, size)) if each.null_count else each for each in chunks]
    items = [
        _children(each) if isinstance(each, pa.FixedSizeListArray) else each.flatten() for each in chunks
    ]
    item_kind, items = _with_fixed_lengths(kind.value_type, items)
    kind = pa.list_(item_kind, size)
    valid = [each.is_valid().buffers()[1] if each.null_count else None for each in chunks]
    return kind, [
        pa.Array.from_buffers(kind, len(lists), [bitmap], children=[inside])
        for lists, bitmap, inside in zip(chunks, valid, items, strict=True)
    ]


def _checked_chunks(value: Any) -> tuple[_Row, list[Any]]:
    """Of an Array or a ChunkedArray."""
    chunks = list(filter(len, value.chunks if isinstance(value, pa.ChunkedArray) else [value]))
    for each in chunks:
        _check(each)
    kind, chunks = _with_fixed_lengths(value.type, chunks)
    return row_of(kind), chunks


def _levels(chunk: Any) -> list[Any]:
    """The chunk, its lists' items, and so on down to the flat array of just its elements."""
    chunk = chunk.storage if isinstance(chunk, pa.ExtensionArray) else chunk
    return [chunk, *(_levels(_children(chunk)) if isinstance(chunk, pa.FixedSizeListArray) else ())]


def _elements(chunks: list[Any]) -> list[Any]:
    """For each chunk, the flat array of just its elements, provided that no level has a null."""
    levels = list(zip(*map(_levels, chunks), strict=True))
    for level in levels:
        if count := sum([each.null_count for each in level]):
            raise UnsupportedError(
                f"the Arrow array has {count} null {'element' if level is levels[-1] else 'list'}"
                f"{'s' * (count > 1)}, and a tensor has no nulls. "
                'Pass nulls="nan" or a number to fill them, or filter their rows out.'
            )
    return list(levels[-1])


def _view(elements: Any, length: int, row: _Row, owner: object = None) -> Tensor:
    """The flat elements as `length` rows. Those of bool are unpacked into new memory."""
    data, start, count = elements.buffers()[1], elements.offset, len(elements)
    size, packed = row.dtype.numpy.itemsize, row.dtype is tw.bool
    # pyarrow 18 lets a negative offset pass validation.
    if not 0 <= start <= (data.size * 8 if packed else data.size // size) - count:
        raise ExchangeError(f"the Arrow array is malformed: it reaches past its buffer of {data.size} bytes")
    if packed:
        bits = np.frombuffer(data, np.uint8)[start // 8 :]
        data, start = pa.py_buffer(np.unpackbits(bits, count=start % 8 + count, bitorder="little")), start % 8
    stride = [step * size for step in (prod(row.shape), *row.stride)] if row.shape else None
    address, shape = data.address + start * size, (length, *row.shape)
    return plugins.borrow(owner or data, address, shape, row.dtype, stride, None, True, data)


def _gather(chunks: list[Any], row: _Row, out: np.ndarray[Any, Any]) -> None:
    start = 0
    for elements in chunks:
        length = len(elements) // prod(row.shape)
        out[start : start + length] = _view(elements, length, row).numpy()
        start += length


def borrow(value: Any) -> Tensor | Copied:
    """An Array or a ChunkedArray."""
    (row, chunks), length = _checked_chunks(value), len(value)
    chunks = _elements(chunks) if length else []
    if not length or 0 in row.shape:
        return plugins.borrow(value, 0, (length, *row.shape), row.dtype, readonly=True)
    if len(chunks) == 1 and row.dtype is not tw.bool:
        adopted = _ADOPTED.get(id(value))
        return _view(chunks[0], length, row, adopted and adopted[0])
    reason = Reason(f"it lies in {len(chunks)} chunks", "chunked") if len(chunks) > 1 else BITS
    return gathered(reason, (length, *row.shape), row.dtype, partial(_gather, chunks, row))


def _pieces(chunks: list[Any], row: _Row) -> Iterator[tuple[Any, Any]]:
    for chunk in chunks if all(row.shape) else ():
        levels, nulls = _levels(chunk), None
        values = _view(levels[-1], len(chunk), row).numpy()
        for level in levels:
            if level.null_count:
                here = level.is_null().to_numpy(zero_copy_only=False).repeat(values.size // len(level))
                nulls = here if nulls is None else nulls | here
        if nulls is not None:  # it lies as the elements do
            nulls = np.ndarray(values.shape, bool, nulls, strides=(prod(row.shape), *row.stride))
        yield values, nulls


def as_column(value: Any) -> tuple[Any, ...]:
    """An Array or a ChunkedArray, which may have nulls, as the fields of a Column in core/exchange/."""
    row, chunks = _checked_chunks(value)
    count = sum(level.null_count for each in chunks for level in _levels(each))
    return (row.dtype, (len(value), *row.shape), count, partial(_pieces, chunks, row), partial(borrow, value))


def export_numbers(array: Any) -> object:
    """One flat array, by Arrow's own DLPack export, which refuses nulls and device memory."""
    if id(array) in _ADOPTED:
        return borrow(array)
    array.validate()
    return array.__dlpack__(max_version=(1, 0))


def exports_read_only() -> bool:
    """pyarrow 18 has only legacy capsules, which cannot say that Arrow's memory is read-only."""
    try:
        return tw.from_dlpack(export_numbers(pa.nulls(0, pa.int8()))).readonly
    except TypeError:
        return False


def borrow_one(scalar: Any) -> Tensor | Copied:
    """One tensor of an array of them, as `array[i]` gives."""
    if not scalar.is_valid:
        raise UnsupportedError("the Arrow tensor is null. Check .is_valid first.")
    kind = scalar.type
    found = borrow(
        kind.wrap_array(pa.Array.from_buffers(kind.storage_type, 1, [None], 0, 0, [scalar.value.values]))
    )
    row = row_of(kind)
    if isinstance(found, Copied):
        fill = found.fill
        assert fill is not None
        return gathered(found.reason, row.shape, row.dtype, lambda out: fill(out[None]))
    return plugins.as_strided(found, row.shape, row.dtype, (found.stride or ())[1:])


def adopt(tensor: Tensor) -> Any:
    kind, (length, *shape) = TO_ARROW[tensor.dtype], tensor.shape
    if tensor.dtype is tw.bool:
        data = pa.py_buffer(np.packbits(tensor.numpy(), axis=None, bitorder="little"))
    else:
        data = pa.foreign_buffer(tensor.address, tensor.nbytes, tensor.buffer)
    array = pa.Array.from_buffers(kind, tensor.size, [None, data], 0)
    if shape:
        kind = pa.fixed_shape_tensor(kind, shape)
        array = kind.wrap_array(pa.Array.from_buffers(kind.storage_type, length, [None], 0, 0, [array]))
    if tensor.dtype is not tw.bool:
        plugins.mark(array, tensor.buffer, _ADOPTED)
    return array
