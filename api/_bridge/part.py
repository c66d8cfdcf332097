"""One exported graph, called with a module's arguments and answering in the module's types."""

from __future__ import annotations

import copy
import inspect
import reprlib
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from tensorway._compare.calls import named
from tensorway._model import Model
from tensorway._names import some
from tensorway.core.errors import InputError
from tensorway.core.exchange import nesting
from tensorway.core.models.bridging import Arguments, Forward

_FEW = 64
_AGAIN = "Bridge the module with an example that"


class Part:
    def __init__(
        self,
        model: Model,
        arguments: Arguments,
        result: object,
        limits: Mapping[str, int],
        rows: Mapping[str, int],
    ) -> None:
        """arguments, result: the example's.

        limits: the longest that each symbol may be.
        rows: for each input that holds indices, the size of their table.
        """
        self._model, self._rows = model, rows
        self._inputs = {each.name for each in model.inputs}
        leaves = nesting.leaves(named(arguments)) if arguments else {}
        self._fixed = {
            name: copy.copy(leaf) if isinstance(leaf, set | bytearray | np.ndarray) else leaf
            for name, leaf in leaves.items()
            if name not in self._inputs
        }
        self._positions = {name: position for position, name in enumerate(nesting.tensors(result))}
        self._result = nesting.rebuilt(result, lambda name, leaf: 0 if name in self._positions else leaf)
        self._is_flat = type(result) is dict and list(result) == list(self._positions)
        self._limits = [
            (info.name, axis, limits[symbol])
            for info in model.inputs
            for axis, symbol in enumerate(info.shape or ())
            if isinstance(symbol, str) and symbol in limits
        ]

    def __call__(self, arguments: Arguments) -> Any:
        feeds = arguments
        if self._fixed or feeds.keys() != self._inputs:
            feeds = self._tensors(nesting.leaves(named(feeds)) if feeds else {})
        for name, axis, limit in self._limits:
            if len(shape := getattr(feeds[name], "shape", ())) > axis and shape[axis] > limit:
                raise InputError(
                    f"input {name!r} has length {shape[axis]} on axis {axis}, "
                    f"and the export holds up to {limit}"
                )
        for name, rows in self._rows.items():
            _require_rows(name, feeds[name], rows)
        outputs, positions = self._model(**feeds).values(), self._positions
        if self._is_flat:
            return dict(zip(positions, outputs, strict=True))
        return nesting.rebuilt(
            self._result, lambda name, leaf: outputs[positions[name]] if name in positions else leaf
        )

    def _tensors(self, leaves: dict[str, Any]) -> dict[str, Any]:
        for name, leaf in leaves.items():
            if name in self._fixed:
                if not nesting.same_constant(self._fixed[name], leaf):
                    raise InputError(
                        f"the export fixed {name}={reprlib.repr(self._fixed[name])}, but the call has "
                        f"{_brief(leaf)}. {_AGAIN} has that value."
                    )
            elif name not in self._inputs:
                raise InputError(
                    f"the export lacks the argument {name!r}, which the call gives as {_brief(leaf)}. "
                    f"{_AGAIN} has it."
                )
        if len(leaves) < len(self._fixed) + len(self._inputs):
            missing = sorted((self._fixed.keys() | self._inputs) - leaves.keys())
            raise InputError(
                f"the export was made with {some(missing)}, which the call leaves out or at its default. "
                f"{_AGAIN} does too."
            )
        return {name: leaves[name] for name in self._inputs}

    def __deepcopy__(self, memo: object) -> Part:
        return self


def _require_rows(name: str, indices: Any, rows: int) -> None:
    """PyTorch raises beyond a table. OpenVINO 2026.5 reads zeros there, and ONNX counts -1 from the end."""
    values = indices if hasattr(indices, "min") else np.asarray(indices)
    if not nesting.is_tensor(values):  # which Model refuses
        return
    # A step's few tokens are read faster than PyTorch reduces them.
    is_short = prod(values.shape) <= _FEW
    for index in values.reshape(-1).tolist() if is_short else (values.min().item(), values.max().item()):
        if isinstance(index, int) and not 0 <= index < rows:
            raise InputError(
                f"input {name!r} holds the index {index}, and its embedding has rows 0 to {rows - 1}"
            )


def _brief(value: object) -> str:
    return "a tensor" if nesting.is_tensor(value) else reprlib.repr(value)


class Binder:
    """Gives one spelling to the calls of a `forward` that mean the same."""

    def __init__(self, forward: Any) -> None:
        self.signature = inspect.signature(forward)
        parameters = self.signature.parameters.values()
        self._positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._takes_more = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        self._defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[Any, Any]) -> Arguments:
        count = len(self._positional)
        if len(args) > count and not self._takes_more:
            raise InputError(f"got {len(args)} arguments by position, but forward takes {count}")
        arguments: Arguments = dict(zip([*self._positional, *range(count, len(args))], args, strict=False))
        for name, value in kwargs.items():
            if name in arguments:
                raise InputError(f"argument {name!r} was given twice")
            arguments[name] = value
        if count in arguments:  # a gap before *args could not be passed
            return arguments
        defaults = self._defaults
        return {
            name: value
            for name, value in arguments.items()
            if name not in defaults
            or type(value) is not type(defaults[name])
            or not _equal(value, defaults[name])
        }

    def call(self, module: Any, arguments: Arguments) -> Any:
        keywords, args = dict(arguments), []
        for key in [*self._positional, *range(len(self._positional), len(arguments))]:
            if key not in keywords:
                break
            args.append(keywords.pop(key))
        return module(*args, **keywords)


def _equal(value: object, default: object) -> bool:
    if isinstance(value, int | float | str | None):
        return value == default
    ours, theirs = nesting.leaves(value), nesting.leaves(default)
    return ours.keys() == theirs.keys() and all(
        not nesting.is_tensor(leaf) and nesting.same_constant(leaf, theirs[name])
        for name, leaf in ours.items()
    )


class BridgedForward:
    """A stand-in's `forward`. transformers reads its signature to learn what to pass."""

    def __init__(self, original: Any, forward: Forward) -> None:
        self._binder, self._forward = Binder(original), forward
        self.__signature__ = self._binder.signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward(self._binder.bind(args, kwargs))

    def __deepcopy__(self, memo: object) -> BridgedForward:
        return self
