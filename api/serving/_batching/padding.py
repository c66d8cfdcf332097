"""What a model declares about its batch axis, and about the lengths that a Batcher pads and trims."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tensorway.core.errors import ArgumentError, ModelError, type_name
from tensorway.core.models import text
from tensorway.core.models.runtime import ValueInfo
from tensorway.core.types.shapes import Shape
from tensorway.serving._batching.placement import filler

if TYPE_CHECKING:
    from tensorway._model import Model

Source = tuple[Any, int]
"""An input's name, and one of its padded axes."""


def unbatchable(cause: str) -> ModelError:
    return ModelError(f"the model cannot be batched: {cause}. With max_batch=1, each request runs alone.")


def require_batch_axis(model: Model) -> None:
    """ONNX Runtime reports a scalar and an unknown rank alike, so neither is refused here."""
    inputs = [each for each in model.inputs if each.shape and not each.optional]
    rows = {each.shape[0] for each in inputs if each.shape} - {None}
    for role, values in (("input", inputs), ("output", model.outputs)):
        for value in values:
            if value.shape and isinstance(value.shape[0], int):
                raise unbatchable(f"axis 0 of its {role} {value} has a fixed length")
    for role, values in (("input", inputs), ("output", model.outputs)):
        for value in values:
            if value.shape and not rows.isdisjoint(value.shape[1:]):
                raise unbatchable(f"its {role} {value} has the number of rows on another axis than 0")


def _lengths(value: ValueInfo) -> Iterable[tuple[int, object]]:
    """Each axis after the rows, with what the model declares for it."""
    return enumerate((value.shape or ())[1:], 1)


class Padding:
    """Which axes of which inputs are padded, and which axes of which outputs are then trimmed."""

    def __init__(self, model: Model, pad: Mapping[str, Any] | None, trim: object) -> None:
        if not isinstance(pad, Mapping | None):
            raise ArgumentError(f"pad must be a dict from inputs to their padding, not a {type_name(pad)}")
        self.values = dict(pad or {})
        inputs = {each.name: each for each in model.inputs}
        self.axes = {name: _dynamic_axes(name, inputs, self.values[name]) for name in self.values}
        symbols: dict[object, Source] = {
            symbol: (name, axis)
            for name in reversed(self.axes)
            if name in inputs
            for axis, symbol in _lengths(inputs[name])
            if isinstance(symbol, str)
        }
        for value in model.inputs:
            shared = [each for each in value.shape or () if each in symbols]
            if shared and value.name not in self.axes and not value.optional:
                warnings.warn(
                    f"the input {value} shares {shared[0]} with a padded input but is not in pad, so only "
                    f"requests that agree on {shared[0]} are batched together",
                    stacklevel=3,
                )
        self.trims: dict[str, dict[int, Source]] = {
            value.name: found
            for value in model.outputs
            if (found := {at: symbols[each] for at, each in _lengths(value) if each in symbols})
        }
        for output, name in self._named(model, trim).items():
            self.trims[output] = {axis: (name, axis) for axis in self.axes[name]}

    def _named(self, model: Model, trim: Any) -> dict[str, str]:
        if not isinstance(trim, Iterable | None):
            raise ArgumentError(
                f"trim must be a list of outputs, or a dict from them to inputs, not {trim!r}"
            )
        first = next(iter(self.axes), None)
        names = [trim] if isinstance(trim, str) else trim or ()
        followed: dict[str, Any] = dict(trim) if isinstance(trim, Mapping) else dict.fromkeys(names, first)
        declared = [each.name for each in model.outputs]
        for output, name in followed.items():
            if declared and output not in declared:
                raise ArgumentError(f"trim names {output!r}, which is not there. The outputs are: {declared}")
            if name not in self.axes:
                raise ArgumentError(
                    f"trim needs an input of pad for {output!r}, and pad has {list(self.axes)}"
                )
        return followed


def _dynamic_axes(name: str, inputs: Mapping[str, ValueInfo], value: object) -> Shape:
    info = inputs.get(name)
    if info is None:
        # A module that declares no dtypes may take any keyword.
        if any(each.dtype or each.type for each in inputs.values()):
            raise ArgumentError(f"pad names {name!r}, which is not there. The inputs are: {list(inputs)}")
        return (1,)
    if info.dtype or info.type in text.TYPES:
        filler(value, info.dtype, f"pad[{name!r}]")
    if not info.shape:
        return (1,)
    axes = tuple(axis for axis, length in _lengths(info) if not isinstance(length, int))
    if not axes:
        raise ArgumentError(f"pad names {info}, which has no dynamic axis after its rows")
    return axes
