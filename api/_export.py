"""export_onnx: an export that is kept only if it gives the module's results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorway._compare import Report, all_nan, calls, compare, describe
from tensorway._compare.difference import Tolerance, as_array
from tensorway._compare.layers import Side, compare_layers
from tensorway._files.atomic import staged
from tensorway._files.contents import PathLike, as_path
from tensorway._model import Model
from tensorway._names import flatten, some
from tensorway.core import _native
from tensorway.core.backends.neutral import TENSORS
from tensorway.core.errors import ArgumentError, ExportError, InputError, ModelError, gist
from tensorway.core.models import runtimes
from tensorway.core.models.runtime import Axes, Bounds

_LONGEST = 8192
"""A longer bound is only reported: to run the model there could take any time and memory."""


def export_onnx(
    module: object,
    example_inputs: object,
    path: PathLike,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Axes] | Axes | None = None,
    check_lengths: Mapping[str, Iterable[int]] | None = None,
    opset: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Exports a PyTorch module or program, and writes the file only if ONNX Runtime gives the same results.

    example_inputs: a mapping by name, a list or tuple by position, or the only input.
    input_names, output_names: one for each tensor. By default they are the names that Model uses.
    dynamic_axes: {"ids": {0: "batch", 1: "tokens"}}, or {0: "batch"} for every input that has the axis.
    check_lengths: the lengths at which to check a dynamic dimension; by default one above and one below.
    rtol, atol: as in `compare`.

    It returns the comparison on the example. A failed check raises a ModelError that has it as `.report`.
    """
    file, tolerance = as_path(path), Tolerance(rtol, atol)
    if file.suffix.lower() != ".onnx":
        raise ArgumentError(f"an ONNX model's path ends in .onnx, and {str(file)!r} does not")
    model = module if isinstance(module, Model) else Model(module)
    example = _Example(model, example_inputs, input_names, dynamic_axes)
    lengths = {
        symbol: list(each) if isinstance(each, Iterable) else [each]
        for symbol, each in (check_lengths or {}).items()
    }
    if not all(type(length) is int and length > 0 for each in lengths.values() for length in each):
        raise ArgumentError(f"check_lengths holds positive integers, not {check_lengths!r}")
    runtimes.runtime("ort")  # if it is missing, say so before the export takes its time

    results = _tensor_results(model, example.values)
    defaults = [f"{name}_out" if name in example.tensors else name for name in results]
    outputs = _names("output", output_names, defaults)
    if clash := [name for name in outputs if name in example.tensors]:
        raise ArgumentError(f"{some(clash)} cannot name both an input and an output")

    # PyTorch 2.13 takes a length of 1 for a constant.
    traced = example.resized({symbol: 2 for symbol, length in example.lengths.items() if length == 1})
    feeds = model._signature.feeds(calls.fresh(traced), {})
    named = zip(example.tensors, calls.tensors_of(feeds).values(), strict=True)
    inputs = {name: (tensor, example.axes[name]) for name, tensor in named}
    with staged(file, alone=False) as temporary:
        bounds = model._runner.export_onnx(feeds, inputs, outputs, opset, str(temporary))
        report = _Check(model, example, str(temporary), outputs, tolerance).run(results, lengths, bounds)
    return replace(report, reference=describe(module), candidate=str(file))


def _names(kind: str, given: Sequence[str] | None, defaults: list[str]) -> list[str]:
    if given is None:
        return defaults
    names = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(name, str) and name for name in names) or not len(names) == len(set(names)) == len(
        defaults
    ):
        raise ArgumentError(
            f"{kind}_names needs one distinct name for each of {some(defaults, 20)}, not {given!r}"
        )
    return names


def _tensor_results(model: Model, values: dict[Any, Any]) -> dict[str, Any]:
    results = {name: each for name, each in flatten(calls.call(model, values)).items() if each is not None}
    if others := [name for name, each in results.items() if not _native.is_tensor(each)]:
        raise ExportError(
            f"ONNX outputs are tensors, and the model's {some(others)} is not. Return tensors only."
        )
    if not results:
        raise ExportError("the model returns no tensor")
    return results


class _Example:
    """The example's tensors under their ONNX names, and the same values at other lengths."""

    def __init__(self, model: Model, inputs: object, names: Sequence[str] | None, dynamic: Any) -> None:
        values = calls.bind(model, inputs)
        model._signature.check_names(values)
        # Each a tensor of its own, or the exporter would read one input in place of two.
        self.values = calls.fresh(values)
        own = calls.tensors_of(self.values)
        self.names = _names("input", names, list(own))
        self.tensors = dict(zip(self.names, own.values(), strict=True))
        self._shapes = {name: _native.describe(each)[0].shape for name, each in self.tensors.items()}
        self.axes: dict[str, dict[int, str]] = {name: {} for name in self.names}
        self.lengths: dict[str, int] = {}
        if dynamic is not None and not isinstance(dynamic, Mapping):
            raise ArgumentError(f"dynamic_axes must be a dict such as {{0: 'batch'}}, not {dynamic!r}")
        for key, value in (dynamic or {}).items():
            if isinstance(key, int):
                holders = [name for name, shape in self._shapes.items() if -len(shape) <= key < len(shape)]
                for name in holders or self.names:
                    self.mark(name, key, value)
            elif key not in self.tensors or not isinstance(value, Mapping):
                raise ArgumentError(
                    f"dynamic_axes maps inputs, of {some(self.names, 20)}, to dicts such as {{0: 'batch'}}, "
                    f"but has {key!r}: {value!r}"
                )
            else:
                for axis, symbol in value.items():
                    self.mark(key, axis, symbol)

    def mark(self, name: str, axis: int, symbol: str) -> None:
        shape = self._shapes[name]
        if not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
            raise ArgumentError(f"the input {name!r} has shape {shape}, and so no axis {axis!r}")
        if not isinstance(symbol, str) or not symbol:
            raise ArgumentError(f"a dynamic axis is named by a string, not by {symbol!r}")
        if not shape[axis] or self.lengths.setdefault(symbol, shape[axis]) != shape[axis]:
            raise ArgumentError(
                f"{symbol!r} needs one length above 0 in the example, but is {shape[axis]} in {name!r}"
            )
        self.axes[name][axis % len(shape)] = symbol

    def resized(self, lengths: Mapping[str, int]) -> dict[Any, Any]:
        """Repeats or cuts the example, so that indices and masks stay valid."""
        changed = {}
        for name, tensor in self.tensors.items():
            if axes := {
                axis: lengths[symbol] for axis, symbol in self.axes[name].items() if symbol in lengths
            }:
                array = as_array(name, tensor)
                for axis, length in axes.items():
                    array = array.take(np.arange(length), axis, mode="wrap")
                changed[id(tensor)] = _native.hand_off(array, TENSORS)
        resized: dict[Any, Any] = _native.map_tensors(lambda leaf: changed.get(id(leaf), leaf), self.values)
        return resized


class _Check:
    def __init__(
        self, model: Model, example: _Example, path: str, outputs: list[str], tolerance: Tolerance
    ) -> None:
        self._model, self._example, self._outputs, self._tolerance = model, example, outputs, tolerance
        try:
            self._export = Model(path)
        except ModelError as error:
            raise ExportError(
                f"ONNX Runtime cannot load the export: {gist(error.__cause__ or error)}"
            ) from error
        declared = [each.name for each in self._export.inputs], [each.name for each in self._export.outputs]
        if declared != (example.names, outputs):
            raise ExportError(
                f"the export has the inputs and outputs {declared}, not {(example.names, outputs)}"
            )

    def run(self, results: dict[str, Any], lengths: Mapping[str, list[int]], bounds: Bounds) -> Report:
        example = self._example
        if not example.lengths:  # a program brings its own
            for info in self._export.inputs:
                for axis, length in enumerate(info.shape or ()):
                    if isinstance(length, str):
                        example.mark(info.name, axis, length)
        if unknown := lengths.keys() - example.lengths.keys():
            raise ArgumentError(f"check_lengths has {some(unknown)}, which is no dynamic dimension")
        report = self._compare("on the example", example.values, results)
        if blank := all_nan(report):
            raise ExportError(
                f"cannot check the export: {some(blank)} is all NaN on the example, in the module too"
            )
        notes = []
        for symbol, length in example.lengths.items():
            checked = []
            low, high = bounds.get(symbol, (0, None))
            # The module takes another branch outside the range that PyTorch found, or may.
            outside = [low - 1] * (low > 2) + ([high + 1] if high is not None and high < _LONGEST else [])
            if high is not None and (symbol in lengths or high >= _LONGEST):
                notes.append(f"The export holds only up to {symbol}={high}.")
            for other, values, expected in self._trials(symbol, length, lengths.get(symbol), outside):
                self._compare(f"at {symbol}={other}", values, expected)
                checked.append(other)
            if not checked:
                raise ExportError(
                    f"cannot check {symbol!r}: the module fails at each length tried but {length}. "
                    "Give one name to axes that must match, or pass check_lengths."
                )
            notes.append(f"Also checked at {symbol}={' and '.join(map(str, checked))}.")
        return replace(report, notes=tuple(notes))

    def _trials(
        self, symbol: str, length: int, given: list[int] | None, outside: list[int]
    ) -> Iterator[tuple[int, Any, Any]]:
        """Of each list of choices, the first length that the module itself accepts."""
        above = [2 * length, length + 1] if length > 1 else [3, 2]
        usual = [above, [length - 1, length // 2]] if given is None else []
        for choices in [*usual, *([each] for each in (outside if given is None else given))]:
            for other in filter(None, choices):
                values = self._example.resized({symbol: other})
                try:
                    expected = _tensor_results(self._model, values)
                except (ModelError, InputError):
                    if given is None:
                        continue
                    raise
                yield other, values, expected
                break

    def _compare(self, where: str, values: dict[Any, Any], expected: dict[str, Any]) -> Report:
        inputs = dict(zip(self._example.names, calls.tensors_of(values).values(), strict=True))
        if len(expected) != len(self._outputs):
            raise ExportError(
                f"the module returns {len(expected)} tensors {where}, and the export {len(self._outputs)}"
            )
        try:
            found = calls.call(self._export, inputs)
        except (ModelError, InputError) as error:
            raise ExportError(f"the export fails {where}, and the module does not: {gist(error)}") from error
        report = compare(
            dict(zip(self._outputs, expected.values(), strict=True)),
            found,
            None,
            self._tolerance.rtol,
            self._tolerance.atol,
        )
        if report.ok:
            return report
        report = self._with_layers(report, values, inputs)
        failure = ExportError(f"the export differs from the module {where}, so it was not saved.\n{report}")
        failure.report = report
        raise failure

    def _with_layers(self, report: Report, values: dict[Any, Any], inputs: dict[str, Any]) -> Report:
        """The export is about to be deleted, so this is the one chance to say where it parts."""
        try:
            layers, unmatched = compare_layers(
                Side(self._model, values), Side(self._export, inputs), self._tolerance
            )
        except ModelError:
            return report
        return replace(report, layers=tuple(layers), unmatched=unmatched)
