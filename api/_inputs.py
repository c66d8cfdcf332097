"""Matches a call's arguments to a model's inputs, checks them, and readies them for the runner."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorway.core import borrowing
from tensorway.core.errors import InputError, TensorwayError, located
from tensorway.core.outputs import Outputs
from tensorway.core.runtime import Runner, ValueInfo, feed, typed_source
from tensorway.core.shapes import Shape

Symbols = dict[str, tuple[int, str]]
"""Each symbolic dimension's length, and the input that set it."""


class Signature:
    def __init__(self, runner: Runner, cast: bool, check_dims: bool) -> None:
        self._runner = runner
        self._cast = cast
        self._check_dims = check_dims
        self._infos = {each.name: each for each in runner.inputs + runner.keyword_inputs}
        self._required = {each.name for each in runner.inputs if not each.optional}
        exporters = {
            each.name: runner.receiver(each.dtype).exporter for each in self._infos.values() if each.dtype
        }
        # Each accepts its input's dtype alone, so a value that it shares has passed that check.
        self._share = {name: exporter.share_with_shape for name, exporter in exporters.items() if exporter}
        self._passed: dict[str, Shape] | None = None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
        """The arguments by input name."""
        if not args:
            return kwargs
        first, names = args[0], self._runner.positional
        values: dict[Any, Any]
        if len(args) == 1 and hasattr(first, "keys") and self._names_inputs(first):
            values = dict(first.items())
        elif len(args) == 1 and names:
            values = {names[0]: first}
        else:
            values = dict(zip(names, args))  # noqa: B905 - the keyword alone costs a tenth of our budget
            if len(args) > len(names):
                if not self._runner.takes_any_positional:
                    raise InputError(f"got {len(args)} inputs by position, but {self._takes()}")
                values.update(enumerate(args[len(names) :], len(names)))
        for name, value in kwargs.items():
            if name in values:
                raise InputError(f"input {name!r} was given twice")
            values[name] = value
        return values

    def _names_inputs(self, mapping: object) -> bool:
        """Whether a lone argument holds inputs by name, or is itself the first input."""
        if not isinstance(mapping, Mapping | Outputs):
            return False
        first = self._runner.inputs[0] if self._runner.inputs else None
        if first is None or first.shape is not None:
            return True
        return any(name in mapping for name in self._infos)

    def feeds(self, values: dict[Any, Any]) -> tuple[dict[Any, Any], dict[str, Shape]]:
        """The runner's inputs, and the shapes of the declared tensors among them."""
        feeds: dict[Any, Any] = {}
        shapes: dict[str, Shape] = {}
        for name, value in values.items():
            share = self._share.get(name)
            shared = share(value, True) if share else None
            if shared is None:
                return self._feeds_with_care(values)
            feeds[name], shapes[name] = shared
        if shapes != self._passed:  # most calls repeat the names and shapes of the one before
            if not self._required <= values.keys():
                self.check_names(values)
            self.symbols(shapes)
            self._passed = shapes
        return feeds, shapes

    def _feeds_with_care(self, values: dict[Any, Any]) -> tuple[dict[Any, Any], dict[str, Shape]]:
        """Checks every input before it copies any."""
        self.check_names(values)
        feeds: dict[Any, Any] = {}
        shapes: dict[str, Shape] = {}
        typed = {}
        try:
            for name, value in values.items():
                info = self._infos.get(name) or ValueInfo(str(name))
                if value is None and info.type is not None:
                    if not info.optional:
                        raise InputError("it is required, but None was given")
                elif info.dtype is not None:
                    source = typed_source(value, info.dtype, self._cast)
                    typed[name], shapes[name] = (source, info.dtype), source.view.shape
                else:
                    feeds[name] = self._runner.prepare(info, value, self._cast)
                    if info.shape and isinstance(shape := getattr(feeds[name], "shape", None), tuple):
                        shapes[name] = shape
        except TensorwayError as error:
            raise located(error, f"input {name!r}") from error.__cause__
        self.symbols(shapes)
        try:
            for name, (source, dtype) in typed.items():
                feeds[name] = feed(source, dtype, self._runner.receiver(dtype), self._runner)
        except TensorwayError as error:
            raise located(error, f"input {name!r}") from error.__cause__
        return feeds, shapes

    def check_names(self, values: dict[Any, Any]) -> None:
        runner = self._runner
        for name in values:
            open_ended = runner.takes_any_keyword if isinstance(name, str) else runner.takes_any_positional
            if name not in self._infos and not open_ended:
                raise InputError(f"there is no input {name!r}; {self._takes()}")
        if not self._required <= values.keys():
            missing = [repr(name) for name in self._infos if name in self._required and name not in values]
            raise InputError(f"missing input {', '.join(missing)}; {self._takes()}")

    def _takes(self) -> str:
        return f"the model takes ({', '.join(map(str, self._runner.inputs))})"

    def symbols(self, shapes: dict[str, Shape]) -> Symbols:
        """Checks the inputs' shapes against the model and against each other."""
        symbols: Symbols = {}
        for name, shape in shapes.items():
            if problem := self.misfit(self._infos[name], shape, symbols):
                raise InputError(f"input {name!r} {problem}")
        return symbols

    def misfit(self, info: ValueInfo, shape: Shape, symbols: Symbols) -> str | None:
        """What is wrong with this shape, if anything. Symbols seen for the first time are added."""
        declared = info.shape
        if (
            not declared
        ):  # ONNX Runtime reports a scalar and an unknown rank alike, and runs any shape for both
            return None
        if len(shape) != len(declared):
            return f"has rank {len(shape)} (shape {shape}), but the model needs rank {len(declared)}: {info}"
        for axis, wanted in enumerate(declared):
            length = shape[axis]
            if isinstance(wanted, str):
                first, origin = symbols.setdefault(wanted, (length, info.name))
                if length != first and self._check_dims:
                    return (
                        f"has {wanted}={length} on axis {axis}, but {origin!r} has {wanted}={first}. If the "
                        "model uses one name for different lengths, pass check_dims=False to Model."
                    )
            elif length != wanted and wanted is not None:
                return f"has shape {shape}, but axis {axis} must have length {wanted}: {info}"
        return None


def describe(feeds: dict[Any, Any]) -> str:
    """The inputs of a failed run, for its error."""
    parts = []
    for name, value in feeds.items():
        try:
            view = borrowing.describe(value).view
            parts.append(f"{name}: {view.dtype}{list(view.shape)}")
        except TensorwayError:
            parts.append(f"{name}: {type(value).__name__}")
    return ", ".join(parts)
