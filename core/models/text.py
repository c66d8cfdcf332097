"""A model's string inputs."""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np

from tensorway.core.errors import InputError
from tensorway.core.exchange.array_protocols import is_masked

TYPES = ("tensor(string)", "optional(tensor(string))")
_ONLY_STR = frozenset({str})


def holds_objects(leaf: object) -> bool:
    """Whether it is an array of strings or other objects, which no other framework takes."""
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUT"


def strings(value: Any) -> np.ndarray[Any, Any]:
    """A dense object array of str. Runtimes would spell a missing value out, as "None" or "nan"."""
    if type(value) is not np.ndarray and is_masked(type(value)):
        value = value.tolist()  # with None for what is masked
    elif hasattr(value, "to_pylist") and getattr(value, "null_count", None):
        value = value.to_pylist()  # pyarrow 27 gives NumPy another item for a null in a dictionary
    # ONNX Runtime 1.32 garbles NumPy's own string dtypes, and turns bytes into "b'...'".
    array = np.asarray(value, object, "C")
    if _ONLY_STR.issuperset(map(type, array.ravel().tolist())):
        return array
    array = array.copy()
    flat = array.ravel()
    for at, item in enumerate(flat):
        if isinstance(item, list | tuple | np.ndarray):
            raise InputError("the strings are ragged: their rows differ in length")
        try:
            flat[at] = _text(item)
        except InputError as error:
            index = ", ".join(map(str, np.unravel_index(at, array.shape)))
            raise InputError(f"expected strings, but the value at index [{index}] {error}") from None
    return array


def _text(item: object) -> str:
    if isinstance(item, str):
        return str.__str__(item)  # str() of an enum's member would give its name
    if not isinstance(item, bytes):
        raise InputError(f"is {reprlib.repr(item)}")
    try:
        return item.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"is not UTF-8: {error}") from None
