"""Any library's columns and tables, by Arrow's PyCapsule interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from tensorway import (
    Reason,
    UnsupportedError,
)
from tensorway.adapters.arrow import arrays
from tensorway.plugins import (
    Copied,
    gist,
)

_OBJECTS = Reason("it holds Python objects", "python_values")


@contextmanager
def _reading(value: object) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        if isinstance(error, MemoryError):
            raise
        raise UnsupportedError(f"Arrow cannot read this {type(value).__name__}: {gist(error)}") from error


def columns_of(table: Any) -> list[tuple[str, Any]]:
    with _reading(table):
        table = table if isinstance(table, pa.Table | pa.RecordBatch) else pa.table(table)
        index = (table.schema.pandas_metadata or {}).get("index_columns", ())
    return [each for each in zip(table.column_names, table.columns, strict=True) if each[0] not in index]


def _holds_objects(value: Any) -> bool:
    return isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.hasobject


def _in_arrow(value: Any) -> Any:
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value
    with _reading(value):
        # A pandas Series has no stream before pandas 3.
        is_stream = hasattr(value, "__arrow_c_stream__") and not hasattr(value, "isna")
        if is_stream:
            return pa.chunked_array(value)
        if _holds_objects(value):  # a NaN inside a row is a value
            return pa.array(np.asarray(value), mask=np.asarray(value.isna()), from_pandas=False)
        return pa.array(value)


def column(value: Any) -> tuple[Any, ...]:
    """See `arrays.as_column`."""
    if _holds_objects(value) and isinstance(
        next(iter(np.asarray(value)), None), str
    ):  # reading them all to refuse them would be slow
        raise UnsupportedError("a column of text is not a tensor. Encode or parse the text as numbers first.")
    items = _in_arrow(value)
    *fields, borrow = arrays.as_column(items.cast(pa.float64()) if pa.types.is_null(items.type) else items)

    def whole() -> Copied:
        built = borrow()
        return built if isinstance(built, Copied) or not _holds_objects(value) else Copied(_OBJECTS, built)

    return (*fields, whole)
