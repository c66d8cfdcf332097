"""Matches a call's arguments to a model's inputs, checks them, and readies them for the runner."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorway._model import collections, columns
from tensorway.core import _native
from tensorway.core._native import Feeder, is_tabular
from tensorway.core.backends import registry
from tensorway.core.errors import InputError, TensorwayError, located
from tensorway.core.exchange import python_values, tables
from tensorway.core.models import text
from tensorway.core.models.runtime import Runner, ValueInfo
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types.dtypes import INTEGERS
from tensorway.core.types.natives import Nulls
from tensorway.core.types.outputs import Outputs
from tensorway.core.types.shapes import Shape

Symbols = dict[str, tuple[int, str]]
"""Each symbolic dimension's length, and the input that set it."""


class Signature:
    def __init__(
        self, runner: Runner, cast: bool, check_dims: bool, ignore_extra: bool, nulls: Nulls
    ) -> None:
        self._runner = runner
        self._cast = cast
        self._check_dims = check_dims
        self._nulls = nulls
        self._ignores_extra = ignore_extra and not runner.takes_any_keyword
        self._infos = {each.name: each for each in (*runner.inputs, *runner.keyword_inputs)}
        self._required = {each.name for each in runner.inputs if not each.optional}
        self._quantized = [each for each in self._infos.values() if each.quant]
        # NumPy has two names for int64 (int32 on Windows), and LiteRT and OpenVINO know only the usual one.
        self._twice_named = [
            (each.name, each.dtype.numpy)
            for each in self._infos.values()
            if each.dtype and each.dtype in INTEGERS and each.dtype.bits >= 32
        ]
        names = runner.positional
        self._positional = tuple((each.name for each in runner.inputs) if names is None else names)
        backend: Any = runner.backend
        self.backend = registry.backend(backend) if isinstance(backend, str) else backend
        self._feeder = Feeder(
            self.backend,
            runner.takes_as_arrays,
            cast,
            runner.writes_inputs,
            runner.takes_host_inputs,
            runner.device,
        )
        self._host_feeder = Feeder(self.backend, runner.takes_as_arrays, cast, runner.writes_inputs)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
        """The arguments by input name."""
        if not args:
            return kwargs
        first, names = args[0], self._positional
        values: dict[Any, Any]
        if len(args) == 1 and hasattr(first, "keys") and self._names_inputs(first):
            values = dict(first.items())
        elif len(args) == 1 and names:
            values = self._from_table(first, kwargs) if is_tabular(first) else {names[0]: first}
        else:
            values = dict(zip(names, args))  # noqa: B905 - the keyword alone costs a tenth of our budget
            if len(args) > len(names):
                if not self._runner.takes_any_positional:
                    raise InputError(f"got {len(args)} inputs by position, but {self._takes()}")
                values.update(enumerate(args[len(names) :], len(names)))
        if kwargs:
            if twice := [name for name in kwargs if name in values]:
                raise InputError(f"input {twice[0]!r} was given twice")
            values.update(kwargs)
        return values

    def _from_table(self, value: object, given: Mapping[str, object]) -> dict[Any, Any]:
        """A module or a function declares no types, and gets a table as it is."""
        wanted = [each for each in self._runner.inputs if each.name not in given]
        if tables.is_table(value) and all(each.shape is not None for each in wanted):
            return columns.inputs_from(value, wanted, self._cast, self._nulls)
        return {self._positional[0]: value}

    def _names_inputs(self, mapping: object) -> bool:
        """Whether a lone argument holds inputs by name, or is itself the first input."""
        if not isinstance(mapping, Mapping | Outputs):
            return False
        first = self._runner.inputs[0] if self._runner.inputs else None
        if first is None or first.shape is not None:
            return True
        return any(name in mapping for name in self._infos)

    def feeds(self, values: dict[Any, Any], symbols: Symbols) -> dict[Any, Any]:
        """The runner's inputs. `symbols` gains the lengths of the model's symbolic dimensions."""
        if values.keys() != self._required:
            self.check_names(values)
            if self._ignores_extra:
                values = {name: value for name, value in values.items() if not self._is_extra(name)}
        if self._quantized:
            values = self._stored(values)
        feeds = self._feeder.feed_all(values, self._infos, symbols, self._check_dims, self)
        for name, usual in self._twice_named:
            array = feeds.get(name)
            if type(array) is np.ndarray and array.dtype is not usual and array.dtype == usual:
                feeds[name] = array.view(usual)
        return feeds

    def _is_extra(self, name: object) -> bool:
        return self._ignores_extra and isinstance(name, str) and name not in self._infos

    def _stored(self, values: dict[Any, Any]) -> dict[Any, Any]:
        """The values, with stored integers for each quantized input."""
        values = dict(values)
        for info in self._quantized:
            if values.get(info.name) is not None:
                try:
                    values[info.name] = _quantized(info, values[info.name], self._cast)
                except TensorwayError as error:
                    raise located(error, f"input {info.name!r}") from error.__cause__
        return values

    def prepare(self, name: Any, value: object, feeds: dict[Any, Any], symbols: Symbols) -> None:
        """Adds an input that declares no dtype to the feeds, unless it is an optional one given as None."""
        info = self._infos.get(name) or ValueInfo(str(name))
        if value is None and info.type is not None:
            if not info.optional:
                raise InputError(f"input {name!r}: it is required, but None was given")
            return
        try:
            if info.type in text.TYPES and not self._is_own(value):
                feeds[name] = value = text.strings(value)
            elif info.type and collections.is_collection(info.type) and not self._is_own(value):
                feeds[name] = value = collections.checked(info.type, value, self._host_feeder)
            else:
                feeds[name] = value = self._runner.prepare(info, value, self._cast)
        except TensorwayError as error:
            raise located(error, f"input {name!r}") from error.__cause__
        shape = getattr(value, "shape", None) if info.shape else None
        if isinstance(shape, tuple) and (problem := _native.misfit(info, shape, symbols, self._check_dims)):
            raise InputError(f"input {name!r} {problem}")

    def _is_own(self, value: object) -> bool:
        """Whether it is a value of the runtime's own, which may hold strings in its own way."""
        return not isinstance(value, np.ndarray | np.generic) and self.backend.owns(value)

    def check_names(self, values: dict[Any, Any]) -> None:
        runner = self._runner
        for name in values:
            open_ended = runner.takes_any_keyword if isinstance(name, str) else runner.takes_any_positional
            if name not in self._infos and not open_ended and not self._is_extra(name):
                advice = ". Model(ignore_extra=True) drops such inputs." * (self._required <= values.keys())
                raise InputError(f"there is no input {name!r}; {self._takes()}{advice}")
        if not self._required <= values.keys():
            missing = [repr(name) for name in self._infos if name in self._required and name not in values]
            raise InputError(f"missing input {', '.join(missing)}; {self._takes()}")

    def _takes(self) -> str:
        return f"the model takes ({', '.join(map(str, self._runner.inputs))})"

    def misfit(self, info: ValueInfo, shape: Shape, symbols: Symbols) -> str | None:
        """What is wrong with this shape for an output, given the inputs' symbols."""
        return _native.misfit(info, shape, dict(symbols), self._check_dims)


def _quantized(info: ValueInfo, value: object, cast: bool) -> object:
    """A tensor of the input's dtype holds stored integers, unless it has a Quant. Others hold real values."""
    own = value.info.quant if isinstance(value, Tensor) else None
    if not cast:
        if own not in (None, info.quant):
            raise InputError(f"it has {own}, but the model takes {info}. Pass cast_inputs=True to Model.")
        if isinstance(value, python_values.PYTHON_VALUES):
            array = python_values.to_array(value)
            if array.size and array.dtype.kind == "f":
                return array  # which is refused, where whole floats in a list would pass for stored integers
        return value
    tensor = value if isinstance(value, Tensor) else _native.as_tensor(value)
    if tensor.dtype is info.dtype and own in (None, info.quant):
        return tensor
    return tensor.astype(info.dtype, quant=info.quant)


def describe(feeds: dict[Any, Any]) -> str:
    """The inputs of a failed run, for its error."""
    parts = []
    for name, value in feeds.items():
        try:
            view, _ = _native.describe(value)
            parts.append(f"{name}: {view.dtype}{list(view.shape)}")
        except TensorwayError:
            parts.append(f"{name}: {type(value).__name__}")
    return ", ".join(parts)
