"""Any library's columns and tables, by Arrow's PyCapsule interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from tensorway.adapters.arrow import arrays
from tensorway.core.copy.reasons import Reason
from tensorway.core.errors import UnsupportedError, gist
from tensorway.core.exchange.copied import Copied
from tensorway.core.exchange.tables import Column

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
    return list(zip(table.column_names, table.columns, strict=True))


def _holds_objects(value: Any) -> bool:
    return isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.hasobject


def _in_arrow(value: Any) -> Any:
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value
    with _reading(value):
        # A pandas Series has no stream before pandas 3.
        is_stream = hasattr(value, "__arrow_c_stream__") and not hasattr(value, "iloc")
        return pa.chunked_array(value) if is_stream else pa.array(value)


def column(value: Any) -> Column:
    if not _holds_objects(value):
        return arrays.as_column(_in_arrow(value))
    objects = np.asarray(value)
    if isinstance(next(iter(objects), None), str):  # reading them all only to refuse them would be slow
        raise UnsupportedError("a column of text is not a tensor. Encode or parse the text as numbers first.")
    found = arrays.as_column(_in_arrow(value))

    def whole() -> Copied:
        built = found.whole()
        return built if isinstance(built, Copied) else Copied(_OBJECTS, built)

    return found._replace(whole=whole)


def texts(value: Any) -> np.ndarray[Any, Any]:
    """A column's items as Python objects, with None for a null."""
    items = _in_arrow(value)
    if pa.types.is_dictionary(items.type):
        items = items.cast(pa.large_string()) if items.null_count else items
    found: np.ndarray[Any, Any] = items.to_numpy(zero_copy_only=False)
    return found
