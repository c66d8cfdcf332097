"""One model call for several requests."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from itertools import repeat
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorway.core import _native
from tensorway.core._native import Placement
from tensorway.core.backends.neutral import TENSORS
from tensorway.core.errors import TensorwayError, located
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types.outputs import Outputs
from tensorway.core.types.shapes import Shape
from tensorway.serving import _text
from tensorway.serving._batching import columns, splitting
from tensorway.serving._batching.columns import Path
from tensorway.serving._batching.padding import Padding
from tensorway.serving._batching.placement import filler, write
from tensorway.serving._text import Array

if TYPE_CHECKING:
    from tensorway._model import Model

_SETTINGS = (bool, int, float, str, type(None))


class RowsError(Exception):
    """A batch's outputs cannot be divided among its requests."""


class Call:
    """A request's inputs, checked as the model checks them, and ready to be joined with others."""

    __slots__ = ("arrays", "framework", "inputs", "key", "lengths", "outputs", "rows", "settings", "size")

    def __init__(self, model: Model, padding: Padding, inputs: Any, outputs: Any) -> None:
        # The caller may fill the same dict again for its next request.
        self.inputs = dict(inputs) if type(inputs) is dict or isinstance(inputs, Mapping) else inputs
        self.outputs = None if outputs is None else model._wanted(outputs, {})
        values = model._signature.bind((self.inputs,), {})
        self.framework: str = (model._returns or model._framework_of(values)).name
        # For a model on a device, this would move each request there. The run checks those.
        feeds = model._signature.feeds(values, {}) if model.device.on_host else values
        self.arrays: dict[Any, Array] = {}
        self.settings: dict[Any, Any] = {}
        """A module's arguments that are no tensors. They must be the same for a whole batch."""
        self.rows, self.size = 1, 1
        self.lengths: tuple[Shape, ...] = ()
        """Of each padded input, on its padded axes. `size` is the positions that they span in a row."""
        self.key = self._read(feeds, padding)
        """Requests with the same key may share a batch. One with None runs alone."""

    def _read(self, feeds: dict[Any, Any], padding: Padding) -> Hashable:
        parts: list[Hashable] = []
        rows, lengths = 0, {}
        for name, value in feeds.items():
            if type(value) is np.ndarray:
                if value.dtype.kind in "OSUT":
                    value = _strings(name, value)
            elif type(value) in _SETTINGS:
                self.settings[name] = value
                parts.append((name, repr(value)))  # 1, 1.0 and True are equal
                continue
            elif (value := _on_host(value)) is None:
                return None
            shape = value.shape
            if not shape or 0 in shape or shape[0] != (rows := rows or shape[0]):
                return None
            self.arrays[name] = value
            if (axes := padding.axes.get(name)) and axes[-1] < len(shape):
                lengths[name] = [shape[axis] for axis in axes]
                shape = tuple([-1 if axis in axes else length for axis, length in enumerate(shape)])
            parts.append((name, value.dtype, shape[1:]))
        if not rows:
            return None
        self.rows = rows
        if lengths:
            self.lengths = tuple([tuple(lengths[name]) for name in padding.axes if name in lengths])
            self.size = sum(map(prod, self.lengths))
        return frozenset(parts), tuple(self.outputs or ())


def _strings(name: object, value: Array) -> Array:
    try:
        return _text.strings(value)
    except TensorwayError as error:
        raise located(error, f"input {name!r}") from None


def _on_host(value: object) -> Array | None:
    try:
        if _native.is_tensor(value) and _native.is_on_host(_native.describe(value)[0]):
            return _native.hand_off(value, "numpy")  # type: ignore[no-any-return]
    except TensorwayError:  # such as a sparse tensor, which a module may still take
        pass
    return None


def run_alone(model: Model, call: Call) -> Outputs:
    return model.run((call.inputs,), call.outputs)


def run_on_copies(model: Model, call: Call) -> Outputs:
    """A run for a check. A module may write to its inputs, and the request's own must stay as they came."""
    inputs = call.settings | {name: array.copy() for name, array in call.arrays.items()}
    return model.run((inputs,), call.outputs, returns=TENSORS.name)


def run_together(model: Model, padding: Padding, calls: list[Call]) -> list[Outputs]:
    """The calls have one key. Raises what the model raises, or RowsError."""
    first, rows = calls[0], [call.rows for call in calls]
    frameworks, is_implied = [call.framework for call in calls], model._returns is None

    def placement(sources: dict[int, tuple[Any, int]]) -> Placement:
        """Of an output, whose axes have the lengths of those inputs' axes."""
        lengths = {
            axis: [call.arrays[name].shape[at] for call in calls]
            for axis, (name, at) in sorted(sources.items())
            if name in first.arrays and at < first.arrays[name].ndim
        }
        lengths = {axis: each for axis, each in lengths.items() if each.count(each[0]) < len(each)}
        by_request, padded = zip(*lengths.values(), strict=True), list(map(max, lengths.values()))
        return Placement(rows, by_request, padded, list(lengths), False, False, frameworks)

    inputs = dict(first.settings)
    for name, array in first.arrays.items():
        column = columns.read((name,), [call.arrays[name] for call in calls])
        axes, fill = padding.axes.get(name, ()), None
        if axes and axes[-1] < array.ndim:
            fill = filler(
                padding.values[name], None if array.dtype.hasobject else column.dtype, f"pad[{name!r}]"
            )
        else:
            axes = ()
        inputs[name] = write(column, column.place(axes, False, False, 1, frameworks, []), fill, None)
    outputs = model.run((inputs,), first.outputs, returns=TENSORS.name)

    def cut(path: Path, value: Any) -> list[Any]:
        if value is None:
            return [None] * len(calls)
        where = placement(padding.trims.get(path[0], {}))
        if not isinstance(value, Tensor) or not (where.axes or value._metadata):
            return splitting.cut(value, where, True, frameworks, is_implied)
        # A run of its own would have given a request dense memory.
        if value._metadata or not _native.is_on_host(value):
            parts = splitting.cut(value, where, True, [TENSORS.name] * len(calls), False)
            parts = [
                part if part.info.is_contiguous else part.astype(part.dtype, quant=part.info.quant)
                for part in parts
            ]
        else:
            parts = list(
                map(np.ascontiguousarray, splitting.cut(value, where, True, ["numpy"] * len(calls), False))
            )
        return list(map(_native.deliver, parts, frameworks, repeat(is_implied)))

    try:
        return splitting.by_request(outputs, len(calls), cut)
    except TensorwayError as error:
        raise RowsError(str(error)) from error
