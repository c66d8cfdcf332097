"""collate: many requests into one padded batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tensorway.core import _native
from tensorway.core._native import Placement
from tensorway.core.backends.neutral import TENSORS
from tensorway.core.copy import tracing
from tensorway.core.copy.reasons import called
from tensorway.core.errors import ArgumentError, InputError, type_name
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DTypeLike
from tensorway.core.types.shapes import Shape, ShapeLike, integer, integers
from tensorway.serving import _pickling
from tensorway.serving._batching import columns as _columns
from tensorway.serving._batching.columns import Path, misfit
from tensorway.serving._batching.placement import filler, write
from tensorway.serving._pool.pool import SharedPool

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


def _axes(axis: ShapeLike) -> Shape:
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
    A tuple of tensors of one shape is stacked into one tensor, with a warning: a dict keeps them apart.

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
    axes = (axis,) if type(axis) is int and 0 < axis < 64 else _axes(axis)
    step = 1 if type(multiple_of) is int and multiple_of == 1 else integer(multiple_of, "multiple_of")
    if step < 1 or side not in ("left", "right"):
        raise ArgumentError(
            f"multiple_of must be 1 or more, and side 'left' or 'right', not {step} and {side!r}"
        )
    if pool is not None and not isinstance(pool, SharedPool):
        raise ArgumentError(f"pool must be a SharedPool, not a {type_name(pool)}")
    if type(mask_dtype) is not str or mask_dtype not in dtypes.SPELLINGS:
        mask_dtype = dtypes.dtype(mask_dtype)

    columns: dict[Path, Any] = {}
    form = _columns.take_apart(requests, (), columns)
    frameworks = _native.frameworks_of(columns, len(requests))
    highest, has_scalar = 0, False
    for path, values in columns.items():
        column = columns[path] = _columns.read(path, values)
        if (rank := column.rank) > highest:
            highest = rank
        has_scalar |= not rank
    stack = highest < 2 or has_scalar if stack is None else bool(stack)
    named = None if ragged is None or not axes else _columns.chosen(ragged, columns, "ragged")
    # An axis that was asked for must be there.
    least_rank = 0 if not axes or (axes != (1,) and highest + stack <= axes[-1]) else axes[-1] + 1 - stack
    pads = None
    if type(pad_value) is not int and isinstance(pad_value, Mapping):
        pads = {
            path: pad_value[name] for path, name in _columns.chosen(pad_value, columns, "pad_value").items()
        }
    target = (TENSORS.name if pool else frameworks[0]) if returns is None else returns

    # All is checked before anything is allocated.
    placements: list[Placement] = []
    plans, padded = [], {}
    for path, column in columns.items():
        free = axes if (column.rank >= least_rank if named is None else path in named) else ()
        try:
            where = column.place(free, stack, side == "left", step, frameworks, placements)
        except InputError as error:
            raise misfit(vars(error)["index"], path, str(error)) from None
        fill = None
        if free:
            padded[path] = where
            value = pad_value if pads is None else pads.get(path, 0)
            if column.strings is None:
                fill = filler(value, column.dtype, "pad_value")
            elif pads is not None or isinstance(value, str | bytes):  # one number is for the other inputs
                fill = filler(value, None, "pad_value")
        plans.append((column, where, fill, free))

    inputs, own_masks, masks = [], [], {}
    for column, where, fill, free in plans:
        batch = write(column, where, fill, pool)
        if _native.copy_scopes.get():
            tracing.record(_COPIED, batch.nbytes)
        if target != "numpy" and column.strings is None:
            batch = _native.deliver(batch, target, returns is None)
        inputs.append(batch)
        if where not in masks and (free or not padded):
            mask = where.mask(mask_dtype, pool.empty if pool else None)
            masks[where] = mask if target == "numpy" else _native.deliver(mask, target, returns is None)
        own_masks.append(masks[where] if free else None)
    joined: Any = inputs[0]
    each_mask = own_masks[0]
    if form is not None:
        joined, each_mask = (_columns.put_together(form, iter(each)) for each in (inputs, own_masks))
    where, mask = masks.popitem()
    return Batch(joined, each_mask if masks else mask, where, each_mask, padded)
