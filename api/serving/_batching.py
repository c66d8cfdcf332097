"""collate and split: many requests into one padded batch, and each caller's rows back."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Number
from typing import Any, Literal

import numpy as np

from tensorway.core import _native
from tensorway.core._native import StridedShape
from tensorway.core.backends import registry
from tensorway.core.backends.base import BaseBackend
from tensorway.core.backends.neutral import TENSORS
from tensorway.core.copy import tracing
from tensorway.core.copy.reasons import called
from tensorway.core.errors import ArgumentError, InputError, TensorwayError, located, type_name
from tensorway.core.exchange import python_values
from tensorway.core.tensors import writes
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType, DTypeLike
from tensorway.core.types.info import create
from tensorway.core.types.outputs import Outputs
from tensorway.core.types.shapes import Shape, ShapeLike, integer, integers
from tensorway.serving import _pickling
from tensorway.serving._pool.pool import SharedPool

_Array = np.ndarray[Any, Any]
_ALL = slice(None)


@_pickling.record
@dataclass(frozen=True, slots=True)
class Placement:
    """Where each request lies in a batch. It holds no tensor."""

    rows: Shape
    lengths: tuple[Shape, ...]
    """Each request's, on each of `axes`."""
    padded: Shape
    axes: Shape
    left: bool
    stacked: bool
    frameworks: tuple[str, ...]

    def spans(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(accumulate(self.rows, initial=0))]

    def windows(self) -> list[list[slice]]:
        """The index of each request's elements."""
        windows = [[rows, *[_ALL] * max(self.axes, default=0)] for rows in self.spans()]
        for at, (axis, full) in enumerate(zip(self.axes, self.padded, strict=True)):
            for window, lengths in zip(windows, self.lengths, strict=True):
                window[axis] = slice(full - lengths[at], full) if self.left else slice(lengths[at])
        return windows

    def mask(self) -> _Array:
        mask = np.ones(sum(self.rows), bool)
        for lengths, full in zip(zip(*self.lengths, strict=True), self.padded, strict=True):
            inside = np.arange(full)[:: -1 if self.left else 1] < np.repeat(lengths, self.rows)[:, None]
            mask = mask[..., None] & inside.reshape(len(mask), *[1] * (mask.ndim - 1), full)
        return mask


@_pickling.record
@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """What `collate` returns, and `split` needs."""

    inputs: Any
    """One tensor, or a dict of them, as each request was."""
    mask: Any
    """Of shape (rows, *padded lengths): 1 at a request's elements and 0 at padding."""
    _placement: Placement

    @property
    def rows(self) -> Shape:
        """The number of rows of each request."""
        return self._placement.rows


def _place(name: object, index: int) -> str:
    return f"request {index}" if name is None else f"request {index}, input {name!r}"


def _columns(requests: list[Any]) -> dict[Any, list[Any]]:
    """Each input's value in each request. A lone tensor's name is None."""
    if not isinstance(requests[0], Mapping | Outputs):
        return {None: requests}
    names = requests[0].keys()
    if not names:
        raise InputError("request 0 has no inputs")
    for index, request in enumerate(requests):
        named = isinstance(request, Mapping | Outputs)
        if not named or request.keys() != names:
            given = f"has the inputs {list(request.keys())}" if named else f"is a {type_name(request)}"
            raise InputError(f"request {index} {given}, but request 0 has the inputs {list(names)}")
    return {name: [request[name] for request in requests] for name in names}


def _arrays(name: object, values: list[Any]) -> list[_Array]:
    """NumPy's views of the values, which have one dtype and rank."""
    numpy, arrays, labels = registry.backend("numpy"), [], set()
    for index, value in enumerate(values):
        try:
            if metadata := isinstance(value, _native.View) and value._metadata:
                if metadata.format or metadata.quant:
                    raise InputError("it is packed or quantized. Take to_format('ND') or astype first.")
                labels.add(metadata.layout)
            arrays.append(_native.hand_off(value, numpy))
        except TensorwayError as error:
            raise located(error, _place(name, index)) from error.__cause__
    if len(labels) > 1:
        raise InputError(f"the requests differ in layout: {sorted(map(str, labels))}")
    # Python numbers have no dtype of their own, so they take that of the tensors beside them.
    untyped = [isinstance(value, python_values.PYTHON_VALUES) for value in values]
    typed = [array for array, is_list in zip(arrays, untyped, strict=True) if not is_list]
    # Among lists alone the widest kind wins. NumPy's promotion would round int64 beside uint64.
    widest = max(arrays, key=lambda array: (array.size > 0, "biufc".find(array.dtype.kind)))
    dtype = (typed[0] if typed else widest).dtype
    for index, array in enumerate(arrays):
        if array.dtype != dtype and untyped[index] and python_values.fits(array, dtypes.dtype(dtype)):
            arrays[index] = array = _native.hand_off(array, numpy, dtype=dtypes.dtype(dtype))
        if array.dtype != dtype:
            raise InputError(
                f"{_place(name, index)} is {array.dtype}, but another is {dtype}. Cast it first."
            )
        if array.ndim != arrays[0].ndim:
            raise InputError(
                f"{_place(name, index)} has rank {array.ndim}, but request 0 has {arrays[0].ndim}"
            )
    return arrays


def _chosen(names: str | Iterable[Any], known: Collection[Any], what: str) -> list[Any]:
    if not isinstance(names, Iterable):
        raise ArgumentError(f"{what} must be a list of names, not {names!r}")
    chosen = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in chosen if name not in list(known)]:
        there = f"The names are: {list(known)}" if None not in known else "A lone tensor has no name"
        raise ArgumentError(f"{what} names {unknown[0]!r}, which is not there. {there}.")
    return chosen


def _measure(columns: dict[Any, list[_Array]], ragged: list[Any], axes: Shape) -> tuple[Shape, list[Shape]]:
    """Each request's rows and lengths, once all that is not padded is seen to agree."""
    rows: Shape | None = None
    lengths: list[Shape] | None = None
    for name, arrays in columns.items():
        free, model = (axes if name in ragged else ()), arrays[0].shape
        if len(model) <= max(free, default=0):
            raise InputError(f"{_place(name, 0)} has no axis {max(free, default=0)}: its shape is {model}")
        by_axis = list(zip(*(array.shape for array in arrays), strict=True))
        for axis, found in enumerate(by_axis):
            if axis and axis not in free and len(set(found)) > 1:
                index = next(at for at, length in enumerate(found) if length != found[0])
                raise InputError(
                    f"{_place(name, index)} has shape {arrays[index].shape} and request 0 has {model}, but "
                    f"axis {axis} is not padded. axis= and ragged= say what is; stack=True is for requests "
                    "without an axis of rows."
                )
        rows = rows or by_axis[0]
        if rows != by_axis[0]:
            index = next(at for at, count in enumerate(rows) if count != by_axis[0][at])
            raise InputError(
                f"{_place(name, index)} has {by_axis[0][index]} rows, but another of its inputs has "
                f"{rows[index]}"
            )
        if free:
            own = list(zip(*(by_axis[axis] for axis in free), strict=True))
            lengths = lengths or own
            if lengths != own:
                index = next(at for at, each in enumerate(own) if each != lengths[at])
                raise InputError(
                    f"{_place(name, index)} has the lengths {own[index]} where another of its inputs has "
                    f"{lengths[index]}, and a batch has one mask. Name the inputs to pad with ragged=."
                )
    assert rows is not None
    return rows, lengths or [()] * len(rows)


def _filler(value: object, dtype: DType) -> _Array:
    if type(value) is int and value == 0:
        return np.zeros((), dtype.numpy)
    number = writes.as_numbers(_native.read(value)) if isinstance(value, Number | np.bool) else None
    if number is None or number.ndim or not python_values.fits(number, dtype):
        raise ArgumentError(f"pad_value must be a number that fits {dtype}, not {value!r}")
    return number.astype(dtype.numpy)


def _pad(batch: _Array, parts: list[_Array], where: Placement, filler: _Array) -> None:
    """Writes each element of the batch once."""
    for part, window, lengths in zip(parts, where.windows(), where.lengths, strict=True):
        batch[tuple(window)] = part
        if lengths != where.padded:
            border = window.copy()
            for axis, length, full in zip(where.axes, lengths, where.padded, strict=True):
                border[axis] = slice(full - length) if where.left else slice(length, full)
                batch[tuple(border)] = filler
                border[axis] = _ALL


def _new(shape: Shape, dtype: DType, pool: SharedPool | None) -> _Array:
    if dtype.bits < 8:  # NumPy holds these one in each byte
        return np.empty(shape, dtype.numpy)
    if pool is not None:
        return pool.empty(create(shape, dtype)).numpy()
    return _native.to_ndarray(_native.allocate(StridedShape(shape, dtype)))


def _framework(values: Iterable[object]) -> str:
    for value in values:
        if backend := _native.backend_of(value):
            return backend.name
    return "numpy"


def collate(
    requests: Iterable[Any],
    *,
    pad_value: float | Mapping[str, float] = 0,
    axis: ShapeLike = 1,
    ragged: str | Iterable[str] | None = None,
    side: Literal["right", "left"] = "right",
    multiple_of: int = 1,
    stack: bool | None = None,
    mask_dtype: DTypeLike = "bool",
    returns: str | None = None,
    pool: SharedPool | None = None,
) -> Batch:
    """Joins requests along axis 0, and pads them to the longest. Each is a tensor or a dict of them.

    pad_value: one number, or a dict of them by input; an input that it leaves out gets 0.
    axis: the axis or axes of the batch on which lengths may differ.
    ragged: the inputs to pad; by default all that have those axes. They share one mask.
    side: where the padding goes.
    multiple_of: rounds the padded lengths up.
    stack: True if each request is one example, with no axis of rows. By default that is so where no
        tensor has rank 2 or more.
    returns: the batch's framework; by default that of the first request.
    pool: builds the batch in that SharedPool, as Tensors unless `returns` is given.
    """
    if isinstance(requests, Mapping) or not isinstance(requests, Iterable):
        raise ArgumentError(f"requests must be a list of tensors or of dicts, not a {type_name(requests)}")
    if not (requests := list(requests)):
        raise ArgumentError("there are no requests to collate")
    axes, step = integers(axis, "list of axes"), integer(multiple_of, "multiple_of")
    if min(axes, default=1) < 1 or list(axes) != sorted(set(axes)):
        raise ArgumentError(f"axis must be 1 or more, or several such in rising order, not {axis!r}")
    if step < 1 or side not in ("left", "right"):
        raise ArgumentError(
            f"multiple_of must be 1 or more, and side 'left' or 'right', not {step} and {side!r}"
        )
    if pool is not None and not isinstance(pool, SharedPool):
        raise ArgumentError(f"pool must be a SharedPool, not a {type_name(pool)}")

    given = _columns(requests)
    columns = {name: _arrays(name, values) for name, values in given.items()}
    if stack is None:
        stack = all(arrays[0].ndim < 2 for arrays in columns.values())
    if stack:
        columns = {name: [array[None] for array in arrays] for name, arrays in columns.items()}
    if ragged is None:
        ragged = [name for name, arrays in columns.items() if arrays[0].ndim > max(axes, default=0)]
        if not ragged and axes != (1,):  # an axis that was asked for must be there
            ragged = list(columns)
    ragged = _chosen(ragged, columns, "ragged") if axes else []
    rows, lengths = _measure(columns, ragged, axes := axes if ragged else ())
    padded = tuple(-(-max(each) // step) * step for each in zip(*lengths, strict=True))
    frameworks = tuple(map(_framework, zip(*given.values(), strict=True)))
    where = Placement(rows, tuple(lengths), padded, axes, side == "left", bool(stack), frameworks)

    pads = pad_value if isinstance(pad_value, Mapping) else dict.fromkeys(ragged, pad_value)
    _chosen(pads, columns, "pad_value")
    kinds = {name: dtypes.dtype(arrays[0].dtype) for name, arrays in columns.items()}
    fillers = {name: _filler(pads.get(name, 0), kinds[name]) for name in ragged}
    mask_kind = dtypes.dtype(mask_dtype)
    if pool is not None and min(each.bits for each in (mask_kind, *kinds.values())) < 8:
        raise ArgumentError("a batch of sub-byte elements cannot be built in a pool. Call pool.put on it.")
    target = registry.backend((TENSORS.name if pool else frameworks[0]) if returns is None else returns)

    inputs = {}
    for name, arrays in columns.items():
        shape = [sum(rows), *arrays[0].shape[1:]]
        for at, full in zip(axes, padded, strict=True) if name in ragged else ():
            shape[at] = full
        batch = _new(tuple(shape), kinds[name], pool)
        if name in ragged:
            _pad(batch, arrays, where, fillers[name])
        else:
            np.concatenate(arrays, out=batch)
        tracing.record([called("collate")], batch.nbytes)
        inputs[name] = _native.deliver(batch, target, returns is None)

    mask = _new((sum(rows), *padded), mask_kind, pool)
    mask[...] = where.mask()
    return Batch(inputs.get(None, inputs), _native.deliver(mask, target, returns is None), where)


def _split_one(
    value: Any, where: Placement, trim: bool, targets: list[BaseBackend[Any]], is_implied: bool
) -> list[Any]:
    is_tensor = _native.is_tensor(value) and getattr(getattr(value, "dtype", None), "kind", "f") not in "OSUT"
    if not is_tensor and not isinstance(value, list | np.ndarray):
        raise InputError(f"a {type_name(value)} has no rows")
    if isinstance(value, list) and any(map(_native.is_tensor, value)):
        # Taken for rows, the list that session.run gives would show each caller the others' data.
        raise InputError("a list of tensors may be rows or outputs. Pass outputs as a tuple, and stack rows.")
    if is_tensor:
        value = _native.hand_off(value, TENSORS)
        if value.info.quant and any(target is not TENSORS for target in targets):
            raise InputError("it is quantized, and its scale would be lost. Call astype('float32') first.")
        if value.dtype.bits < 8 and value.info.format == "ND" and not value.info.quant:
            value = value.numpy()  # packed rows may start inside a byte
    shape = (len(value),) if isinstance(value, list) else value.shape
    if shape[:1] != (sum(where.rows),):
        raise InputError(f"it has shape {shape}, but the batch has {sum(where.rows)} rows")
    if trim and tuple(shape[axis] for axis in where.axes if axis < len(shape)) != where.padded:
        raise InputError(
            f"cannot trim the shape {shape}: the batch has the lengths {where.padded} on the axes "
            f"{where.axes}. Pass trim= the names of the outputs that do."
        )
    keys: list[list[Any]] = where.windows() if trim else [[rows] for rows in where.spans()]
    if where.stacked:
        keys = [[index, *key[1:]] for index, key in enumerate(keys)]
    if not is_tensor:
        return [value[key[0] if len(key) == 1 else tuple(key)] for key in keys]
    return [
        _native.deliver(value[*key, ...], target, is_implied)
        for key, target in zip(keys, targets, strict=True)
    ]


def split(
    outputs: Any, batch: Batch, *, trim: bool | str | Iterable[str] = False, returns: str | None = None
) -> list[Any]:
    """Each request's own rows of the outputs, as views in that request's framework.

    outputs: a tensor, or a dict, tuple or Outputs of them. Each result has the same form.
    trim: the outputs that are padded as the inputs were, to be cut to each request's length; or True for all.
    returns: one framework for every result.
    """
    if not isinstance(batch, Batch):
        raise ArgumentError(f"split takes the outputs and then collate's Batch, not a {type_name(batch)}")
    where = batch._placement
    targets = [registry.backend(name if returns is None else returns) for name in where.frameworks]
    values: dict[Any, Any] = {None: outputs}
    if isinstance(outputs, Mapping | Outputs | tuple):
        values = dict(enumerate(outputs) if isinstance(outputs, tuple) else outputs.items())
    trimmed = list(values) * trim if isinstance(trim, bool) else _chosen(trim, values, "trim")
    results: list[dict[Any, Any]] = [{} for _ in targets]
    for name, value in values.items():
        try:
            parts = _split_one(value, where, name in trimmed, targets, returns is None)
        except TensorwayError as error:
            raise located(error, "the output" if name is None else f"output {name!r}") from error.__cause__
        for result, part in zip(results, parts, strict=True):
            result[name] = part
    if isinstance(outputs, Outputs):
        return list(map(Outputs.from_items, results))
    if isinstance(outputs, tuple):
        return [getattr(outputs, "_make", tuple)(result.values()) for result in results]
    return [result.get(None, result) for result in results]
