"""Image normalization: cast, scale, shift and reorder in one pass."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tensorway.core import (
    _native,
    borrowing,
    copies,
    drivers,
    dtypes,
    handoff,
    placement,
    programs,
    registry,
    shapes,
    transfers,
    writes,
)
from tensorway.core import meaning as meanings
from tensorway.core._native import Operation, Trait, View
from tensorway.core.dtypes import DType, DTypeLike
from tensorway.core.errors import ArgumentError, TensorwayError, UnsupportedError, located
from tensorway.core.info import info_of
from tensorway.core.meaning import PLAIN
from tensorway.core.programs import Math
from tensorway.core.shapes import Shape, numbers
from tensorway.core.tensor import TENSORS


@dataclass(frozen=True, eq=False)
class _Recipe:
    """The checked arguments that do not depend on the image."""

    mean: np.ndarray[Any, Any]
    std: np.ndarray[Any, Any]
    scale: float
    layout: str
    dtype: DType
    reverse: bool


def _recipe(
    mean: object, std: object, scale: object, layout: object, dtype: DTypeLike, reverse: object
) -> _Recipe:
    kind = dtypes.dtype(dtype)
    if not isinstance(layout, str):
        raise ArgumentError(f"layout is a string such as 'HWC->CHW', not {layout!r}")
    factor = numbers(scale, "scale")
    if factor.size != 1:
        raise ArgumentError("scale is one number. Fold a scale for each channel into mean and std.")
    layout = layout.replace(" ", "").upper()
    means, stds = numbers(mean, "mean"), numbers(std, "std")
    return _Recipe(
        means,
        stds,
        factor.item(),
        layout if "->" in layout else f"{layout}->{layout}",
        kind,
        handoff.flag(reverse, "reverse_channels"),
    )


_RECIPES: dict[tuple[object, ...], _Recipe] = {}
"""Replays go by a recipe's identity, so equal arguments must find the same one."""


def _find_recipe(
    mean: object, std: object, scale: object, layout: str, dtype: DTypeLike, reverse: bool
) -> _Recipe:
    given = _recipe(mean, std, scale, layout, dtype, reverse)
    values = _native.numbers_key(given.mean.tolist(), given.std.tolist(), given.scale)
    if len(_RECIPES) >= 64:
        _RECIPES.clear()
    return given if values is None else _RECIPES.setdefault((values, layout, dtype, given.reverse), given)


def normalize(
    x: object,
    mean: object,
    std: object,
    *,
    scale: float = 1.0,
    layout: str = "HWC->CHW",
    dtype: DTypeLike = "float32",
    reverse_channels: bool = False,
    out: object = None,
) -> Any:
    """(x * scale - mean) / std in one pass, as x's own kind of tensor, or written into `out`.

    mean, std: one number, or one for each channel, in the order of the result's channels.
    layout: the last axes of x and of the result; C is the channel. Axes in front are a batch.
    reverse_channels: as from BGR to RGB.
    out: any framework's tensor of the result's shape and of `dtype`, or a quantized Tensor.
    """
    try:
        recipe = _RECIPES[_native.numbers_key(mean, std, scale), layout, dtype, reverse_channels]
    except (KeyError, TypeError):
        recipe = _find_recipe(mean, std, scale, layout, dtype, reverse_channels)
    result = _native.replay(x, out, recipe, None, None, None)
    return _normalize(x, recipe, out) if result is None else result


def _normalize(x: object, recipe: _Recipe, out: object) -> Any:
    source = borrowing.borrow(x).view
    meaning = source._meaning or PLAIN
    meanings.require_strided(meaning, "normalize")
    if source.dtype in dtypes.COMPLEX or _native.traits(source) & Trait.PAIRED:
        raise UnsupportedError(f"cannot normalize this {source.dtype} tensor. Cast it to a real dtype first.")
    if not source.device.on_host:
        drivers.require(source.device, f"normalize a tensor on {source.device}")
    order, channel = _axes(recipe, source)
    shape = tuple(source.shape[axis] for axis in order)
    math = _math(recipe, source.dtype, channel, 1 if channel is None else shape[channel])
    planner = partial(programs.for_values, order=order, math=math, flip=channel if recipe.reverse else None)
    labels = meaning.layout and "".join(meaning.layout[axis] for axis in order)

    target = registry.backend_of(x) or TENSORS
    if out is None:
        _require_float(recipe.dtype)
        target.require(recipe.dtype, shape)
        encoding = handoff.encoding_for(recipe.dtype, target)
        result, destination = transfers.fresh(
            shape, recipe.dtype, encoding, placement.home(source), source, target
        )
        _native.describe(destination, meanings.with_layout(None, labels))
    else:
        result, destination = out, _checked_out(out, recipe, shape)
    program = writes.write(source, destination, planner, writes.called("normalize"))
    if program and (out is not None or (target.exporter and result is None)):
        exporter = target.exporter if out is None else None
        _native.remember(
            (recipe, None, None, None), x, out, program, source, destination, exporter, copies.TRACES
        )
    return target.receive(destination) if result is None else result


def _require_float(dtype: DType) -> None:
    if dtype not in dtypes.FLOATS:
        raise ArgumentError(
            f"normalize gives floats, not {dtype}. To quantize, pass a quantized Tensor as out."
        )


def _axes(recipe: _Recipe, source: View) -> tuple[Shape, int | None]:
    """The source axis of each result axis, and the result's channel axis."""
    before, _, after = recipe.layout.partition("->")
    batch = max(source.rank - len(before), 0)
    labels = (source._meaning or PLAIN).layout
    last = shapes.axis_order(recipe.layout, source.rank - batch)
    if shapes.labels_conflict(labels, "." * batch + before):
        raise ArgumentError(f"the layout {recipe.layout!r} does not fit the tensor, whose axes are {labels}")
    if recipe.reverse and "C" not in after:
        raise ArgumentError(f"reverse_channels needs an axis C, and the layout is {recipe.layout!r}")
    return (*range(batch), *(batch + axis for axis in last)), batch + after.index(
        "C"
    ) if "C" in after else None


def _math(recipe: _Recipe, given: DType, channel: int | None, channels: int) -> Math:
    # In float32, unless that would lose digits which the caller has or asks for.
    wide = recipe.dtype is dtypes.float64 or (given.bits >= 32 and given is not dtypes.float32)
    with np.errstate(over="ignore"):
        terms = {
            name: np.asarray(values, np.float64 if wide else np.float32)
            for name, values in (("mean", recipe.mean), ("std", recipe.std), ("scale", recipe.scale))
        }
    for name, values in terms.items():
        if values.size not in (1, channels):
            raise ArgumentError(
                f"{name} has {values.size} values, but the layout {recipe.layout!r} finds {channels} channels"
            )
        if not np.isfinite(values).all():
            raise ArgumentError(f"{name} must be finite, not {values.tolist()}")
    if not terms["std"].all():
        raise ArgumentError(f"std must not be 0, but it is {terms['std'].tolist()}")
    mean, std = np.broadcast_arrays(terms["mean"], terms["std"])
    operation = Operation.NORMALIZE_DOUBLE if wide else Operation.NORMALIZE
    return Math(operation, recipe.scale, mean.tobytes(), std.tobytes(), channel if mean.size > 1 else None)


def _checked_out(out: object, recipe: _Recipe, shape: Shape) -> View:
    try:
        view = writes.writable(out)
    except TensorwayError as error:
        raise located(error, "out") from error.__cause__
    info, after = info_of(view), recipe.layout.partition("->")[2]
    if info.shape != shape or shapes.labels_conflict(info.layout, after.rjust(len(shape), ".")):
        raise ArgumentError(
            f"out is {info}, but the result has the shape {shape}, and ends in the axes {after}"
        )
    if not info.quant:
        if info.dtype is not recipe.dtype:
            raise ArgumentError(f"out is {info.dtype}, but dtype is {recipe.dtype}. They must agree.")
        _require_float(info.dtype)
    return view
