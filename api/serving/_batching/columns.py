"""Takes requests apart into one column of tensors for each input, in one dtype."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, repeat
from typing import Any, TypeVar

import numpy as np

from tensorway.core import _native
from tensorway.core._native import Column
from tensorway.core.copy import tracing
from tensorway.core.errors import (
    ArgumentError,
    InputError,
    TensorwayError,
    UnsupportedError,
    located,
    type_name,
)
from tensorway.core.exchange import python_values
from tensorway.core.types import dtypes
from tensorway.core.types.outputs import Outputs
from tensorway.serving import _text
from tensorway.serving._text import Array

Path = tuple[Any, ...]
"""The keys and positions that lead from a request to one of its tensors."""

_Error = TypeVar("_Error", bound=TensorwayError)
_NAMED = (dict, Outputs, Mapping)


def name_of(path: Path) -> Any:
    """What options and errors call it: a key, a position, or several with dots between them."""
    return ".".join(map(str, path)) if len(path) > 1 else path[0] if path else None


def names_of(path: Path) -> list[Any]:
    """Its own name, and then those of the containers around it."""
    return [name_of(path[:depth]) for depth in range(len(path), 0, -1)] or [None]


def chosen(names: str | Iterable[Any], paths: Iterable[Path], what: str) -> dict[Path, Any]:
    """The paths that the names stand for, each with the nearest name."""
    if not isinstance(names, Iterable):
        raise ArgumentError(f"{what} must be a list of names, not {names!r}")
    given = [names] if isinstance(names, str) else list(names)
    known = {path: names_of(path) for path in paths}
    for name in given:
        if not any(name in each for each in known.values()):
            there = (
                "A lone tensor has no name" if () in known else f"The names are: {list(map(name_of, known))}"
            )
            raise ArgumentError(f"{what} names {name!r}, which is not there. {there}.")
    return {path: name for path, each in known.items() for name in reversed(each) if name in given}


def _place(index: int, path: Path) -> str:
    return f"request {index}, input {name_of(path)!r}" if path else f"request {index}"


def _about(index: int, error: _Error) -> _Error:
    error.index = index  # type: ignore[attr-defined]
    return error


def misfit(index: int, path: Path, problem: str) -> InputError:
    return _about(index, InputError(f"{_place(index, path)} {problem}"))


def _is_record(value: object) -> bool:
    """Whether it is a tuple of inputs. One of numbers alone, or of lists of numbers alone, is a tensor."""
    if not isinstance(value, tuple):
        return False
    if all(isinstance(item, int | float | complex | np.number | np.bool) for item in value):
        return False
    return not all(isinstance(item, list | tuple) and not _holds_more(item) for item in value)


def _holds_more(item: Sequence[object]) -> bool:
    return _text.is_text(item) or (isinstance(item, tuple) and _is_record(item))


def _is_one_tensor(value: object) -> bool:
    try:
        tracing.apart(_native.hand_off, value, "numpy")
    except TensorwayError:
        return False
    return True


def _are_records(values: list[Any], path: Path) -> bool:
    """Whether these are tuples of inputs. Those that stack into one tensor in every request are that."""
    if not _is_record(values[0]):
        return False
    if not all(map(_is_one_tensor, values)):
        return True
    warnings.warn(
        f"{_place(0, path)} is a tuple of tensors of one shape, which collate stacks into one tensor. "
        "Pass a list for that, or a dict for several inputs.",
        stacklevel=4 + len(path),
    )
    return False


def take_apart(values: list[Any], path: Path, columns: dict[Path, list[Any]]) -> Any:
    """Adds each input's value in each request to `columns`. Returns the form that `put_together` takes."""
    first = values[0]
    if (
        type(first) is np.ndarray
        or _native.backend_of(first)
        or not (isinstance(first, _NAMED) or _are_records(values, path))
    ):
        columns[path] = values
        return None
    if len(path) > _native.MAX_DEPTH:
        raise misfit(0, path[:1], f"is nested more than {_native.MAX_DEPTH} deep, or contains itself")
    if isinstance(first, tuple):
        for index, value in enumerate(values):
            if not isinstance(value, tuple) or len(value) != len(first):
                given = f"has {len(value)} items" if isinstance(value, tuple) else f"is a {type_name(value)}"
                raise misfit(index, path, f"{given}, but request 0 has a tuple of {len(first)}")
        items = []
        for at in range(len(first)):  # a comprehension would add a frame to the warning's stack
            items.append(take_apart([each[at] for each in values], (*path, at), columns))
        return getattr(first, "_make", tuple)(items)
    names = first.keys()
    if not names:
        raise misfit(0, path, "has no inputs")
    for index, value in enumerate(values):
        if not isinstance(value, _NAMED):
            raise misfit(index, path, f"is a {type_name(value)}, but request 0 has the inputs {list(names)}")
        if value.keys() != names:
            raise misfit(
                index,
                path,
                f"has the inputs {list(value.keys())}, but request 0 has the inputs {list(names)}",
            )
    form = {}
    for name in names:
        form[name] = take_apart([each[name] for each in values], (*path, name), columns)
    return form


def put_together(form: Any, leaves: Iterator[Any]) -> Any:
    if form is None:
        return next(leaves)
    if isinstance(form, dict):
        return {name: put_together(item, leaves) for name, item in form.items()}
    return getattr(form, "_make", tuple)([put_together(item, leaves) for item in form])


def read(path: Path, values: list[Any]) -> Column:
    """Values that are no plain tensors of one dtype are first made into such, or are refused."""
    if column := _native.read_column(values):
        return column
    arrays, strings = _in_one_dtype(path, values, _read(path, values)), None
    if arrays[0].dtype.hasobject:
        strings = np.concatenate([np.empty(1, object), *(each.ravel() for each in arrays)])
        starts = accumulate((each.size for each in arrays), initial=1)
        arrays = [
            np.arange(start, start + each.size).reshape(each.shape)
            for each, start in zip(arrays, starts, strict=False)
        ]
    column = _native.read_column(arrays)
    assert column is not None
    if strings is not None:
        column.strings = strings
    return column


def _read(path: Path, values: list[Any]) -> list[Array]:
    arrays, layout = [], None
    for index, value in enumerate(values):
        try:
            if metadata := isinstance(value, _native.View) and value._metadata:
                if metadata.format or metadata.quant:
                    raise InputError("it is packed or quantized. Take to_format('ND') or astype first.")
                if layout not in (None, metadata.layout):
                    raise InputError(f"its layout is {metadata.layout}, but another request's is {layout}")
                layout = metadata.layout
            arrays.append(_array(value))
        except TensorwayError as error:
            raise _about(index, located(error, _place(index, path))) from error.__cause__
    return arrays


def _array(value: object) -> Array:
    # Bytes alone are a buffer, and so a tensor of uint8.
    if isinstance(value, (np.ndarray, str, list, tuple)) and _text.is_text(value):
        return _text.strings(value)
    try:
        return _native.hand_off(value, "numpy")  # type: ignore[no-any-return]
    except UnsupportedError:
        _text.refuse_mixed(value)
        raise


def _in_one_dtype(path: Path, values: list[Any], arrays: list[Array]) -> list[Array]:
    # Python numbers have no dtype of their own, so they take that of the tensors beside them.
    untyped = list(map(isinstance, values, repeat(python_values.PYTHON_VALUES)))
    typed = [array for array, is_list in zip(arrays, untyped, strict=True) if not is_list]
    # Among lists alone the widest kind wins. NumPy's promotion would round int64 beside uint64.
    widest = max(arrays, key=lambda array: (array.size > 0, "biufcO".find(array.dtype.kind)))
    dtype = (typed[0] if typed else widest).dtype
    for index, array in enumerate(arrays):
        if array.dtype == dtype:
            continue
        if array.dtype.hasobject or dtype.hasobject:
            if not untyped[index] or array.size:
                kinds = ["strings" if each.hasobject else each for each in (array.dtype, dtype)]
                raise misfit(index, path, "holds {}, but another holds {}".format(*kinds))
            arrays[index] = array.astype(dtype)
        elif untyped[index] and python_values.fits(array, dtypes.dtype(dtype)):
            arrays[index] = _native.hand_off(array, "numpy", dtype=dtypes.dtype(dtype))
        else:
            raise misfit(index, path, f"is {array.dtype}, but another is {dtype}. Cast it first.")
    return arrays
