"""Tensors of strings, which are NumPy arrays of str or bytes objects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorway.core.errors import UnsupportedError, type_name
from tensorway.core.exchange.array_protocols import is_masked

Array = np.ndarray[Any, Any]


def is_text(value: object) -> bool:
    """Whether it is meant as strings, to judge by its first element."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OSUT"
    for _ in range(64):
        if not isinstance(value, list | tuple) or not value:
            break
        value = value[0]
    return isinstance(value, str | bytes)


def refuse_mixed(value: object) -> None:
    """For lists that make no tensor: if they hold strings after something else, such as None, says where."""
    if isinstance(value, list | tuple):
        try:
            array = np.array(value, object)
        except (ValueError, TypeError, RuntimeError):
            return
        if any(isinstance(item, str | bytes) for item in array.ravel()):
            strings(array)


def index(at: int, shape: Sequence[int]) -> list[int]:
    return list(map(int, np.unravel_index(at, shape)))


def strings(value: object) -> Array:
    """An array of objects, each of which is a str or bytes."""
    if is_masked(type(value)):
        raise UnsupportedError("a masked array's mask would be lost. Pass x.filled(value).")
    array = np.asarray(value, object)
    items = array.ravel().tolist()
    if not all(issubclass(kind, str | bytes) for kind in set(map(type, items))):
        at = next(at for at, item in enumerate(items) if not isinstance(item, str | bytes))
        found = "None" if items[at] is None else f"a {type_name(items[at])}"
        raise UnsupportedError(
            f"the string at index {index(at, array.shape)} must be a str or bytes, not {found}"
        )
    return array
