"""A module's example call: its tensors under their ONNX names, the same at other lengths, and its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorway._compare import calls
from tensorway._compare.calls import named
from tensorway._compare.difference import as_array
from tensorway._convert import convert
from tensorway._model import Model
from tensorway._names import flatten, some
from tensorway.core import _native
from tensorway.core.errors import ArgumentError, ExportError, InputError, ModelError
from tensorway.core.exchange import nesting

Tensors = dict[str, Any]
Place = tuple[str, int]
"""An input's name, and one of its axes."""


def model_of(module: object, inputs: object) -> Model:
    """A module runs on the device of its inputs, if any are not on the host."""
    if isinstance(module, Model):
        return module
    devices = (
        _native.describe(each)[0].device
        for each in nesting.tensors(inputs).values()
        if _native.backend_of(each)
    )
    return Model(module, device=next((each for each in devices if not each.on_host), "cpu"))


class Example:
    def __init__(
        self,
        model: Model,
        arguments: dict[Any, Any],
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
    ) -> None:
        self.model, self._arguments = model, arguments
        own = nesting.tensors(named(arguments))
        self._names = dict(zip(own, _names("input", input_names, list(own)), strict=True))
        self.tensors = self._on_device(own)
        self.shapes: dict[str, tuple[int, ...]] = {
            name: tuple(each.shape) for name, each in self.tensors.items()
        }
        self.results, self.constants = self.run(self.tensors)
        defaults = [f"{name}_out" if name in self.tensors else name for name in self.results]
        self.outputs = _names("output", output_names, defaults)
        if clash := [name for name in self.outputs if name in self.tensors]:
            raise ArgumentError(f"{some(clash)} cannot name both an input and an output")

    def _on_device(self, own: Tensors) -> Tensors:
        """Each place gets a tensor of its own, or the exporter would read one input in place of two."""
        return {
            self._names[name]: convert(each, "torch", copy=True, device=self.model.device)
            for name, each in own.items()
        }

    def placed(self, tensors: Tensors) -> dict[Any, Any]:
        """The call with these tensors in the example's places."""
        call = nesting.rebuilt(
            named(self._arguments),
            lambda name, leaf: tensors[self._names[name]] if name in self._names else leaf,
        )
        return dict(zip(self._arguments, call.values(), strict=True))

    def run(self, tensors: Tensors) -> tuple[Tensors, dict[str, Any]]:
        """The tensors that the module returns, and the other values inside the objects that it returns."""
        results = calls.call(self.model, self.placed(tensors))
        leaves = nesting.leaves(results)
        found = {name: each for name, each in leaves.items() if nesting.is_tensor(each)}
        outer = {name: each for name, each in flatten(results).items() if not _is_nothing(each)}
        if others := [name for name, each in outer.items() if not nesting.tensors(each)]:
            raise ExportError(
                f"ONNX outputs are tensors, and the model's {some(others)} is not. Return tensors only."
            )
        if not found:
            raise ExportError("the model returns no tensor")
        return found, {name: each for name, each in leaves.items() if name not in found}

    def resized(self, lengths: Mapping[Place, int]) -> Tensors:
        """Repeats or cuts the example, so that indices and masks stay valid."""
        tensors = dict(self.tensors)
        for (name, axis), length in lengths.items():
            if length != self.shapes[name][axis]:
                array = as_array(name, tensors[name]).take(np.arange(length), axis, mode="wrap")
                tensors[name] = convert(array, "torch", device=self.model.device)
        return tensors

    def accepts(self, lengths: Mapping[Place, int]) -> bool:
        try:
            self.run(self.resized(lengths))
        except (ModelError, InputError):
            return False
        return True

    def like(self, arguments: dict[Any, Any]) -> Tensors:
        """The tensors of another example, which may differ from this one in lengths and values alone."""
        ours, theirs = nesting.leaves(named(self._arguments)), nesting.leaves(named(arguments))
        if odd := sorted(ours.keys() ^ theirs.keys()):
            raise ArgumentError(f"each example needs the same inputs, and only one of two has {some(odd)}")
        given = self._on_device(
            {name: theirs[name] for name in self._names if nesting.is_tensor(theirs[name])}
        )
        for name, leaf in theirs.items():
            if name in self._names and nesting.is_tensor(leaf):
                first, other = self.tensors[self._names[name]], given[self._names[name]]
                same = (first.dtype, len(first.shape)) == (other.dtype, len(other.shape))
            else:
                same = name not in self._names and nesting.same_constant(ours[name], leaf)
            if not same:
                raise ArgumentError(f"{name!r} has another dtype, rank or constant value in another example")
        return given


def _is_nothing(result: object) -> bool:
    """GPT-2's cross-attentions are an empty tuple."""
    return result is None or (isinstance(result, list | tuple) and not result)


def _names(kind: str, given: Sequence[str] | None, defaults: list[str]) -> list[str]:
    if given is None:
        return defaults
    names = [given] if isinstance(given, str) else list(given)
    are_words = all(isinstance(name, str) and name for name in names)
    if not are_words or not len(names) == len(set(names)) == len(defaults):
        raise ArgumentError(
            f"{kind}_names needs one distinct name for each of {some(defaults, 20)}, not {given!r}"
        )
    return names
