"""Columns and tables, of any library that speaks Arrow's PyCapsule interface, and of pandas.

pandas is read column by column, which leaves its index out, and shares the columns that NumPy holds.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import isnan
from types import ModuleType
from typing import Any, NamedTuple, cast

import numpy as np

from tensorway.core import _native, frameworks
from tensorway.core._native import Mode, Transform, View
from tensorway.core.copy.reasons import Reason
from tensorway.core.errors import (
    ArgumentError,
    OutOfRangeError,
    TensorwayError,
    UnsupportedError,
    located,
    type_name,
)
from tensorway.core.exchange import python_values
from tensorway.core.exchange.copied import Copied, gathered
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape

Array = np.ndarray[Any, Any]
Piece = tuple[Array, Array | None]
"""Some rows of a column, and a mask of their nulls if they have any."""

_VALUES, _TRANSPOSED = Transform(Mode.VALUES), Transform(Mode.VALUES, (1, 0))
# For dense rows, a table is copied in blocks that stay in the cache while they are transposed.
_BLOCK_BYTES, _MIN_BLOCK_ROWS = 1 << 22, 1024
_MEMORY = ("__dlpack__", "__array_interface__", "__cuda_array_interface__")


class Column(NamedTuple):
    dtype: DType
    shape: Shape
    null_count: int
    pieces: Callable[[], Iterator[Piece]]
    whole: Callable[[], View | Copied]
    """Its elements as they lie. It is called only if there is no null."""


@dataclass(frozen=True, slots=True)
class _WithNulls:
    value: object
    fill: float


def _is_pandas(kind: type) -> bool:
    """A Series, a DataFrame, an Index or an extension array."""
    return hasattr(kind, "isna") and hasattr(kind, "__array__")


def _has_columns(kind: type) -> bool:
    return hasattr(kind, "columns")


def _speaks_arrow(kind: type) -> bool:
    exports = hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "__arrow_c_array__")
    return hasattr(kind, "__arrow_array__") or (exports and not hasattr(kind, "ndim"))  # xarray has that


def is_tabular(kind: type) -> bool:
    """Whether it is a column or a table that offers its memory in no more direct way."""
    is_direct = any(hasattr(kind, name) for name in _MEMORY)
    return kind is _WithNulls or ((_is_pandas(kind) or _speaks_arrow(kind)) and not is_direct)


def is_table(value: object) -> bool:
    return _has_columns(type(value)) and is_tabular(type(value))


def is_column(value: object) -> bool:
    """Whether it is converted in a container."""
    kind = type(value)
    is_labels = _is_pandas(kind) and hasattr(kind, "get_loc")
    return is_tabular(kind) and hasattr(kind, "__len__") and not _has_columns(kind) and not is_labels


def _arrow() -> ModuleType:
    adapter = frameworks.find("arrow")
    assert adapter is not None
    return frameworks.load(adapter)


def columns_of(table: Any) -> list[tuple[Any, Any]]:
    """Each column with its name. A pandas index is none, even after a trip through Arrow or Parquet."""
    return list(table.items()) if _is_pandas(type(table)) else list(_arrow().columns_of(table))


def filler(nulls: Any) -> float:
    if isinstance(nulls, str) and nulls.lower() == "nan":
        return float("nan")
    if not isinstance(nulls, numbers.Real | np.bool_):
        raise ArgumentError(f'nulls must be "nan" or a number, not {nulls!r}')
    return cast(float, nulls)


def with_nulls_filled(value: object, nulls: object) -> object:
    """What to read in the value's place, given `nulls=`."""
    backend = _native.backend_of(value)
    can_have_nulls = _speaks_arrow(type(value)) if backend else is_tabular(type(value))
    return _WithNulls(value, filler(nulls)) if can_have_nulls else value


def read(value: Any, wanted: DType | None) -> View | Copied:
    """A column's elements, or a table as rows × columns. A copy is cast to `wanted` at once."""
    value, fill = (value.value, value.fill) if type(value) is _WithNulls else (value, None)
    if not hasattr(value, "__len__"):
        raise UnsupportedError(
            f"a {type_name(value)} has no length, and reading it may use it up. Collect it first."
        )
    if _has_columns(type(value)):
        return _table(value, wanted, fill)
    column = _column(value, wanted, fill)
    if not column.null_count:
        return column.whole()
    reason = Reason(f"its {column.null_count} nulls are filled with {fill}", "nulls", asked=True)
    return gathered(reason, column.shape, wanted or column.dtype, partial(_write_column, column, fill))


def _column(value: Any, wanted: DType | None, fill: float | None) -> Column:
    array = _held_by_numpy(value) if _is_pandas(type(value)) else None
    column = Column(*_arrow().column(value)) if array is None else _in_numpy(array, wanted, fill)
    if not column.null_count:
        return column
    if fill is None:
        raise UnsupportedError(
            f"it has {column.null_count} null{'s' * (column.null_count > 1)}, and a tensor has none. "
            'Pass nulls="nan" or a number to fill them, or filter their rows out.'
        )
    dtype = wanted or column.dtype
    _native.check_cast(column.dtype, dtype)
    if not python_values.fits(python_values.to_array(fill), dtype):
        raise OutOfRangeError(f"{dtype} cannot hold nulls={fill}. Pass a dtype= that can.")
    return column


def _held_by_numpy(column: Any) -> Array | None:
    """The array under a pandas column of numbers, unless a mask beside it marks nulls."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        return None if dtype.hasobject else np.asarray(column)
    plain = None if hasattr(dtype, "pyarrow_dtype") else getattr(dtype, "numpy_dtype", None)
    is_masked = hasattr(column, "__arrow_array__") or hasattr(column, "array")
    if plain is None or plain.hasobject or (is_masked and column.isna().any()):
        return None
    array: Array = column.to_numpy(plain)
    return array


def _in_numpy(array: Array, wanted: DType | None, fill: float | None) -> Column:
    """pandas writes a null as NaN. That may stay, unless it is to be filled or the dtype has no NaN."""
    view = _native.from_ndarray(array)
    stays = (fill is None or isnan(fill)) and (wanted is None or python_values.fits(np.array(np.nan), wanted))
    mask = np.isnan(array) if array.dtype.kind == "f" and not stays else None
    count = 0 if mask is None else int(np.count_nonzero(mask))
    return Column(
        view.dtype, view.shape, count, lambda: iter([(array, mask if count else None)]), lambda: view
    )


def _table(table: Any, wanted: DType | None, fill: float | None) -> Copied:
    columns: list[Column] = []
    names: dict[DType, object] = {}
    for name, value in columns_of(table):
        try:
            column = _column(value, wanted, fill)
            if len(column.shape) > 1:
                raise UnsupportedError(f"it has the shape {column.shape}. Convert that column on its own.")
            _native.check_cast(column.dtype, wanted or column.dtype)
        except TensorwayError as error:
            raise located(error, f"column {name!r}") from error.__cause__
        columns.append(column)
        names.setdefault(column.dtype, name)
    if wanted is None and len(names) != 1:
        found = ", ".join(f"{name!r} is {dtype}" for dtype, name in names.items()) or "it has none"
        raise UnsupportedError(
            f"the table's columns have no one dtype ({found}). Pass dtype=, or cast_inputs=True to a Model."
        )
    dtype = wanted or columns[0].dtype
    is_asked = names.keys() != {dtype} or any(each.null_count for each in columns)
    reason = Reason(f"its columns are gathered as {dtype}", "table", is_asked)
    shape, item = (len(table), len(columns)), dtype.numpy.itemsize
    return gathered(reason, shape, dtype, partial(_write_table, columns, fill), (item, len(table) * item))


def _copy(source: Array, destination: Array, transform: Transform = _VALUES) -> None:
    transform.run_on_host(_native.from_ndarray(source), _native.from_ndarray(destination))


def _write(piece: Piece, fill: float | None, out: Array) -> None:
    values, nulls = piece
    _copy(values, out)
    if nulls is not None:
        filler = np.empty((), out.dtype)
        _copy(python_values.to_array(fill), filler)
        np.copyto(out, filler, where=nulls)


def _write_column(column: Column, fill: float | None, out: Array) -> None:
    for piece in column.pieces():
        _write(piece, fill, out[: len(piece[0])])
        out = out[len(piece[0]) :]


def _blocks(column: Column, fill: float | None, out: Array) -> Iterator[None]:
    """Writes the column's next rows to `out` at each step, however its pieces are cut."""
    size, filled = len(out), 0
    for values, nulls in column.pieces():
        start = 0
        while start < len(values):
            end = min(start + size - filled, len(values))
            mask = None if nulls is None else nulls[start:end]
            _write((values[start:end], mask), fill, out[filled : filled + end - start])
            start, filled = end, (filled + end - start) % size
            if not filled:
                yield
    yield


def _write_table(columns: Sequence[Column], fill: float | None, out: Array) -> None:
    if out.flags.f_contiguous:
        for column, each in zip(columns, out.T, strict=True):
            _write_column(column, fill, each)
        return
    step = min(max(_BLOCK_BYTES // out.strides[0], _MIN_BLOCK_ROWS), len(out))
    block = np.empty((len(columns), step), out.dtype)
    writers = [_blocks(column, fill, row) for column, row in zip(columns, block, strict=True)]
    for start in range(0, len(out), step):
        for writer in writers:
            next(writer)
        rows = out[start : start + step]
        _copy(block[:, : len(rows)], rows, _TRANSPOSED)
