"""A table as a model's inputs: its columns by name, or all of it as the one input."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorway._names import some
from tensorway.core import _native
from tensorway.core.errors import InputError, TensorwayError, located
from tensorway.core.exchange import tables
from tensorway.core.models import text
from tensorway.core.models.runtime import ValueInfo
from tensorway.core.types.natives import Nulls


def inputs_from(table: object, wanted: Sequence[ValueInfo], cast: bool, nulls: Nulls) -> dict[Any, Any]:
    """`wanted` are the inputs that the call gave no other value."""
    columns, required = tables.columns_of(table), [each for each in wanted if not each.optional]
    found = {each.name: _named(each.name, columns) for each in wanted}
    only = required[0] if len(required) == 1 else None
    if only and _takes_whole(only, found[only.name], len(columns)):
        return {
            only.name: tables.with_nulls_filled(table, nulls) if only.dtype and nulls is not None else table
        }
    if missing := [each.name for each in required if found[each.name] is None]:
        names = some((name for name, _ in columns), 20) or "none"
        raise InputError(f"the table has no column {some(missing, 20)}. Its columns are: {names}.")
    values = {}
    for info in wanted:
        try:
            if found[info.name] is not None:
                values[info.name] = _array(found[info.name], info, cast, nulls)
        except TensorwayError as error:
            raise located(error, f"column {info.name!r}") from error.__cause__
    return values


def _takes_whole(info: ValueInfo, column: Any, count: int) -> bool:
    """Whether the only input gets all `count` columns, rather than the one of its name, if there is one."""
    shape, is_text = info.shape or (), info.type in text.TYPES
    # ONNX Runtime gives an unknown rank as (). Release 0.2 took a table of strings whole.
    if not ((info.dtype and len(shape) == 2) or (is_text and len(shape) in (0, 2))):
        return False
    if column is None:
        return not (is_text and shape[1:] == (1,) and count > 1)  # its column is missing
    if any(map(np.ndim, np.asarray(column[:1]))):  # each of its cells is a whole row
        return False
    if shape and isinstance(shape[1], int):
        return 1 < count == shape[1]
    if count > 1 and not is_text:
        raise InputError(
            f"the input {info} could be the column of that name or the whole table. Pass that column alone, "
            f"or the table as {info.name}=table."
        )
    return is_text


def _named(name: str, columns: list[tuple[Any, Any]]) -> Any:
    matches = [each for each in columns if each[0] == name]
    matches = matches or [each for each in columns if _as_identifier(str(each[0])) == name]
    if len(matches) > 1:
        raise InputError(
            f"the input {name!r} could be any of the columns {some(each[0] for each in matches)}"
        )
    return matches[0][1] if matches else None


def _as_identifier(name: str) -> str:
    """skl2onnx names the input for "petal width (cm)" so: petal_width__cm_."""
    return re.sub(r"^(?=\d)|[^\w+]", "_", name)


def _array(column: Any, info: ValueInfo, cast: bool, nulls: Nulls) -> Any:
    if info.type in text.TYPES:
        array = text.strings(column)
    else:
        dtype = info.dtype if cast and not info.quant else None
        array = _native.hand_off(column, "numpy", dtype=dtype, nulls=nulls)
    return array[:, np.newaxis] if array.ndim == 1 and len(info.shape or ()) == 2 else array
