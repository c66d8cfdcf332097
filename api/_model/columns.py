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
    if only and only.dtype and len(only.shape or ()) == 2 and found[only.name] is None:
        return {only.name: table if nulls is None else tables.with_nulls_filled(table, nulls)}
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
