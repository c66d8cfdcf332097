"""collate: many requests into one padded batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from tensorway.core import _native
from tensorway.core.backends.neutral import TENSORS
from tensorway.core.copy import tracing
from tensorway.core.copy.reasons import called
from tensorway.core.errors import ArgumentError, type_name
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DTypeLike
from tensorway.core.types.shapes import Shape, ShapeLike, integer, integers
from tensorway.serving import _pickling
from tensorway.serving._batching import columns as _columns
from tensorway.serving._batching.columns import Array, Path, misfit
from tensorway.serving._batching.placement import Placement, filler
from tensorway.serving._pool.pool import SharedPool

_SHAPE = attrgetter("shape")
_COPIED = [called("collate")]


@_pickling.record
@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """What `collate` returns, and `split` needs."""

    inputs: Any
    """One tensor, or a dict or tuple of them, as each request was."""
    mask: Any
    """Of shape (rows, *padded lengths): 1 at a request's elements and 0 at padding.

    Where the padded inputs differ in their lengths there is no such tensor, and it is `masks`.
    """
    _placement: Placement
    masks: Any = None
    """In the form of `inputs`: each input's own mask, or None for one that is not padded."""
    _padded: dict[Path, Placement] | None = None
    """Where each padded input lies. Those with the same lengths share a Placement."""

    @property
    def rows(self) -> Shape:
        """The number of rows of each request."""
        return self._placement.rows


def _first_other(found: Sequence[object], expected: Sequence[object]) -> int:
    return next(index for index, each in enumerate(found) if each != expected[index])


def _measure(path: Path, arrays: list[Array], ones: Shape | None, free: Shape) -> list[Shape]:
    """For each axis of the batch, each request's length. `ones` is the axis of rows that stacking adds."""
    try:
        by_axis = list(zip(*map(_SHAPE, arrays), strict=True))
    except ValueError:
        index = _first_other([each.ndim for each in arrays], [arrays[0].ndim] * len(arrays))
        raise misfit(
            index, path, f"has rank {arrays[index].ndim}, but request 0 has {arrays[0].ndim}"
        ) from None
    if ones:
        by_axis.insert(0, ones)
    last = free[-1] if free else 0
    if len(by_axis) <= last:
        raise misfit(0, path, f"has no axis {last}: its shape is {tuple(each[0] for each in by_axis)}")
    if len(by_axis) > len(free) + 1:
        for axis, found in enumerate(by_axis):
            if axis and axis not in free and found.count(found[0]) < len(found):
                index = _first_other(found, found[:1] * len(found))
                raise misfit(
                    index,
                    path,
                    f"has shape {arrays[index].shape} and request 0 has {arrays[0].shape}, but the batch's "
                    f"axis {axis} is not padded. axis= and ragged= say what is; stack=True is for requests "
                    "without an axis of rows.",
                )
    return by_axis


def _axes(axis: ShapeLike) -> Shape:
    if type(axis) is int and 0 < axis < 64:
        return (axis,)
    axes = integers(axis, "list of axes")
    if min(axes, default=1) < 1 or list(axes) != sorted(set(axes)):
        raise ArgumentError(f"axis must be 1 or more, or several such in rising order, not {axis!r}")
    return axes


def collate(
    requests: Iterable[Any],
    *,
    pad_value: float | str | Mapping[Any, float | str] = 0,
    axis: ShapeLike = 1,
    ragged: str | Iterable[Any] | None = None,
    side: Literal["right", "left"] = "right",
    multiple_of: int = 1,
    stack: bool | None = None,
    mask_dtype: DTypeLike = "bool",
    returns: str | None = None,
    pool: SharedPool | None = None,
) -> Batch:
    """Joins requests along axis 0, and pads each input to its longest.

    A request is a tensor, strings, or dicts and tuples of these at any depth. An input's name is its key or
    its position, with dots between levels. An error about one request has its position as `index`.

    pad_value: one number, or a dict of them by input; an input that it leaves out gets 0. Strings get "".
    axis: the axis or axes of the batch on which lengths may differ.
    ragged: the inputs to pad; by default all that have those axes, whatever the axes mean.
    side: where the padding goes.
    multiple_of: rounds the padded lengths up.
    stack: True if each request is one example, with no axis of rows. By default that is so where no
        tensor has rank 2 or more, or one has rank 0.
    returns: the batch's framework; by default that of the first request. Strings stay in NumPy.
    pool: builds the batch in that SharedPool, as Tensors unless `returns` is given.
    """
    if type(requests) is not list:
        if isinstance(requests, Mapping | str) or not isinstance(requests, Iterable):
            raise ArgumentError(
                f"requests must be a list of tensors or of dicts, not a {type_name(requests)}"
            )
        requests = list(requests)
    if not requests:
        raise ArgumentError("there are no requests to collate")
    axes, step = _axes(axis), integer(multiple_of, "multiple_of")
    if step < 1 or side not in ("left", "right"):
        raise ArgumentError(
            f"multiple_of must be 1 or more, and side 'left' or 'right', not {step} and {side!r}"
        )
    if pool is not None and not isinstance(pool, SharedPool):
        raise ArgumentError(f"pool must be a SharedPool, not a {type_name(pool)}")
    mask_kind = (dtypes.SPELLINGS.get(mask_dtype) if type(mask_dtype) is str else None) or dtypes.dtype(
        mask_dtype
    )

    columns: dict[Path, list[Any]] = {}
    form = _columns.take_apart(requests, (), columns)
    frameworks = _columns.frameworks_of(columns)
    ranks = []
    for path, values in columns.items():
        arrays = columns[path] = _columns.arrays_of(path, values)
        ranks.append(arrays[0].ndim)
    highest = max(ranks)
    stack = highest < 2 or 0 in ranks if stack is None else bool(stack)
    ones = (1,) * len(requests) if stack else None
    named = None if ragged is None else _columns.chosen(ragged, columns, "ragged")
    # An axis that was asked for must be there.
    least_rank = 0 if not axes or (axes != (1,) and highest + stack <= axes[-1]) else axes[-1] + 1 - stack
    pads = None
    if type(pad_value) is not int and isinstance(pad_value, Mapping):
        pads = {
            path: pad_value[name] for path, name in _columns.chosen(pad_value, columns, "pad_value").items()
        }
    target = (TENSORS.name if pool else frameworks[0]) if returns is None else returns

    # All is checked before anything is allocated.
    placements: dict[tuple[Shape, ...], Placement] = {}
    plans, rows = [], None
    for path, arrays in columns.items():
        free = axes if (arrays[0].ndim >= least_rank if named is None else path in named) else ()
        by_axis = _measure(path, arrays, ones, free)
        if by_axis[0] != (rows := rows or by_axis[0]):
            index = _first_other(by_axis[0], rows)
            raise misfit(
                index, path, f"has {by_axis[0][index]} rows, but another of its inputs has {rows[index]}"
            )
        lengths = tuple(map(by_axis.__getitem__, free))
        if lengths not in placements:
            padded = tuple(map(max, lengths))
            if step > 1:
                padded = tuple(-(-each // step) * step for each in padded)
            placements[lengths] = Placement(rows, lengths, padded, free, side == "left", stack, frameworks)
        fill = None
        if free:
            is_for_numbers = (
                pads is None and arrays[0].dtype.hasobject and not isinstance(pad_value, str | bytes)
            )
            value = 0 if is_for_numbers else pad_value if pads is None else pads.get(path, 0)
            fill = filler(value, arrays[0].dtype, "pad_value")
        plans.append((path, arrays, placements[lengths], fill))

    inputs, own_masks, padded_inputs = [], [], {}
    masks: dict[Placement, Any] = {}
    for path, arrays, where, fill in plans:
        batch = where.write(arrays, fill, pool)
        if _native.copy_scopes.get():
            tracing.record(_COPIED, batch.nbytes)
        inputs.append(batch if batch.dtype.hasobject else _deliver(batch, target, returns))
        if where.axes:
            padded_inputs[path] = where
            if where not in masks:
                masks[where] = _deliver(where.mask(mask_kind.numpy, pool), target, returns)
        own_masks.append(masks.get(where))
    each_mask = _columns.put_together(form, iter(own_masks))
    if masks:
        where, mask = masks.popitem()
    else:
        mask = _deliver(where.mask(mask_kind.numpy, pool), target, returns)
    return Batch(
        _columns.put_together(form, iter(inputs)),
        each_mask if masks else mask,
        where,
        each_mask,
        padded_inputs,
    )


def _deliver(array: np.ndarray[Any, Any], target: str, returns: str | None) -> Any:
    return array if target == "numpy" else _native.deliver(array, target, returns is None)
