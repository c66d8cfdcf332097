"""Arrays from nested lists and scalars, and whether their numbers fit a dtype."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from tensorway.core import _native
from tensorway.core.copy import tracing
from tensorway.core.errors import UnsupportedError
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType

PYTHON_VALUES = (bool, int, float, complex, list, tuple, range)
"""The types that have values but no memory to share."""


def to_array(value: Any, wanted: DType | None = None, truncates: bool = True) -> np.ndarray[Any, Any]:
    """Nested lists or a scalar, in a dtype that holds them exactly, or as nearly as `wanted` needs.

    Without `truncates`, a fraction is kept where a cast to `wanted` would drop it, so that `fits` sees it.
    """
    kinds = _leaf_types(value)
    if not all(kind is np.ndarray or issubclass(kind, int | float | complex | np.generic) for kind in kinds):
        value, _ = tracing.apart(_with_arrays, value)  # the list is copied in any case
    try:
        array = np.array(value)
    except ValueError as error:
        raise UnsupportedError(
            f"the list is ragged: its items differ in shape. Pad them. ({error})"
        ) from None
    except (TypeError, RuntimeError) as error:
        raise UnsupportedError(f"cannot make a tensor from this list: {error}") from error
    if array.dtype == bool:
        return np.asarray(array.view(np.uint8) != 0)  # an array in the list may hold other bytes than 0 and 1
    integers = [issubclass(kind, int | np.integer) for kind in kinds]
    if not array.size or array.dtype.kind not in "fO" or not any(integers):
        return array
    # NumPy 2.4 rounds integers to float64, or keeps them as objects, beside a float or one above int64.
    numeric = all(issubclass(kind, int | float | np.integer | np.floating) for kind in kinds)
    if numeric and wanted in dtypes.FLOATS | dtypes.COMPLEX:
        with suppress(OverflowError):
            return array.astype(np.float64, copy=False)
    if all(integers) or (numeric and wanted in dtypes.INTEGERS and not (abs(array) < 2**53).all()):
        exact = np.array(value, object)
        floats = (float(each) for each in exact.flat if isinstance(each, float | np.floating))
        if not truncates and not all(map(float.is_integer, floats)):
            return array
        for dtype in (np.int64, np.uint64):
            with suppress(OverflowError, ValueError):
                return np.array([int(each) for each in exact.reshape(-1)], dtype).reshape(exact.shape)
        if all(integers):
            raise UnsupportedError("the integers fit neither int64 nor uint64")
    return array


def _with_arrays(item: Any) -> Any:
    """Converts the tensors in a list. NumPy could misread them, and would lose masks and nulls."""
    if isinstance(item, list | tuple):
        return [_with_arrays(each) for each in item]
    if type(item) is np.ndarray or isinstance(item, np.generic):
        return item
    is_column = hasattr(item, "__arrow_c_stream__") or hasattr(item, "isna")
    return _native.hand_off(item, "numpy") if is_column or _native.is_tensor(item) else item


def fits(numbers: np.ndarray[Any, Any], dtype: DType) -> bool:
    """Whether an integer dtype holds the numbers exactly, or a float dtype holds them but for rounding."""
    if not numbers.size or dtype in dtypes.COMPLEX:
        return True
    if numbers.dtype.kind == "c":
        return False
    given = dtypes.dtype(numbers.dtype)
    wide = numbers.dtype if given in dtypes.NUMPY_OWN else np.dtype(np.float32)
    if dtype in dtypes.NUMPY_OWN and np.can_cast(wide, dtype.numpy):
        return True
    pieces = np.nditer(
        numbers, ["external_loop", "buffered"], op_dtypes=[wide], casting="unsafe", buffersize=1 << 15
    )
    check = _floats_fit if dtype in dtypes.FLOATS else _integers_fit
    return all(check(np.asarray(piece), dtype) for piece in pieces)


def _floats_fit(numbers: np.ndarray[Any, Any], dtype: DType) -> bool:
    info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    # What lies within half a step of the largest value rounds to it.
    over = abs(numbers.astype(np.float64)) >= float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2)
    if dtype.bits > 8:  # a cast to the narrower ones saturates infinity
        over &= np.isfinite(numbers)
    if dtype is dtypes.float4_e2m1fn:
        over |= np.isnan(numbers)
    if dtype is dtypes.float8_e8m0fnu:
        over |= numbers <= 0
    return not over.any()


def _integers_fit(numbers: np.ndarray[Any, Any], dtype: DType) -> bool:
    if numbers.dtype.kind == "f" and not (np.isfinite(numbers) & (numbers == np.trunc(numbers))).all():
        return False
    limits = None if dtype is dtypes.bool else ml_dtypes.iinfo(dtype.numpy)  # type: ignore[no-untyped-call]
    low, high = (0, 1) if limits is None else (limits.min, limits.max)
    return bool(low <= int(numbers.min()) and int(numbers.max()) <= high)


def _leaf_types(value: object) -> set[type]:
    kinds: set[type] = set()
    level: list[Any] = [[value]]
    for _ in range(66):
        found = {kind for row in level for kind in set(map(type, row))}
        nested = tuple(kind for kind in found if issubclass(kind, list | tuple))
        kinds |= found.difference(nested)
        if not nested:
            return kinds
        level = list({id(item): item for row in level for item in row if isinstance(item, nested)}.values())
    raise UnsupportedError("the list is nested deeper than the rank limit of 64, or contains itself")
