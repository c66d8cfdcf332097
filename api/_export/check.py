"""Compares an export with its module: on the examples, and at other lengths."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tensorway._compare import Report, all_nan, compare
from tensorway._compare.difference import Tolerance
from tensorway._convert import convert
from tensorway._export.axes import Dimensions
from tensorway._export.example import Example, Tensors
from tensorway._model import Model
from tensorway._names import counted, some
from tensorway.core import _native
from tensorway.core.errors import ArgumentError, ExportError, InputError, ModelError, TensorwayError, gist
from tensorway.core.exchange import nesting
from tensorway.core.models.trace import Trace

_LONGEST = 8192
"""A longer bound is only reported: to run the model there could take any time and memory."""


class Check:
    def __init__(self, example: Example, dimensions: Dimensions, path: str, tolerance: Tolerance) -> None:
        self._example, self._dimensions, self._tolerance = example, dimensions, tolerance
        self._longest: dict[str, int] = {}
        self.varying: set[str] = set()
        """The values in returned objects that are not tensors, yet depend on the inputs."""
        try:
            self._export = Model(path, returns="tensorway")
        except ModelError as error:
            raise ExportError(
                f"ONNX Runtime cannot load the export: {gist(error.__cause__ or error)}"
            ) from error
        declared = [each.name for each in self._export.inputs], [each.name for each in self._export.outputs]
        if declared != (wanted := (list(example.tensors), example.outputs)):
            raise ExportError(f"the export has the inputs and outputs {declared}, not {wanted}")
        if not dimensions.labels:  # a program brings its own
            for info in self._export.inputs:
                for axis, length in enumerate(info.shape or ()):
                    if isinstance(length, str):
                        dimensions.mark([(info.name, axis)], length)

    def run(self, trace: Trace, lengths: Mapping[str, list[int]], others: Sequence[Tensors] = ()) -> Report:
        example, free = self._example, self._dimensions.free
        if unknown := lengths.keys() - free.keys():
            raise ArgumentError(
                f"check_lengths has {some(unknown)}, which is no dynamic dimension of its own"
            )
        report = self._compare("on the example", example.tensors, example.results)
        if blank := all_nan(report):
            raise ExportError(
                f"cannot check the export: {some(blank)} is all NaN on the example, in the module too"
            )
        notes = [f"Also checked on {counted(len(others), 'other example')}."] if others else []
        for number, tensors in enumerate(others):
            self._compare(f"on other_examples[{number}]", tensors, self._expected(tensors))
        for symbol, length in free.items():
            low, high = self._dimensions.bounds(symbol, trace)
            # The module takes another branch outside the range that PyTorch found, or may.
            outside = [low - 1] * (low > 2) + ([high + 1] if high is not None and high < _LONGEST else [])
            above = [2 * length, length + 1] if length > 1 else [3, 2]
            choices = [above, [length - 1, length // 2], *([each] for each in outside)]
            checked = list(self._trials(symbol, lengths.get(symbol), choices))
            longest = max([length, *checked])
            if high is not None and (symbol in lengths or high >= _LONGEST) and longest <= high:
                notes.append(
                    f"The export holds only up to {symbol}={high}."
                    if longest == high
                    else f"The module may branch above {symbol}={high}, and was tried only up to {longest}."
                )
            if checked:
                notes.append(f"Also checked at {symbol}={' and '.join(map(str, checked))}.")
            elif symbol in lengths:
                notes.append(f"No other length of {symbol!r} was asked for, so none was tried.")
            elif not self._varies(symbol, others):
                raise ExportError(
                    f"cannot check {symbol!r}: the module fails at each length tried but {length}. Give one "
                    "name to axes that must match, relate them as in 'past+seq', or pass check_lengths."
                )
        return replace(report, notes=tuple(notes))

    def limits(self, trace: Trace) -> dict[str, int]:
        """The length of each label above which the module may branch or fail, and no check passed."""
        return {
            label: high
            for label, (_, high) in trace.bounds.items()
            if high is not None and self._longest.get(label, 0) <= high
        }

    def at(self, lengths: Mapping[str, int], must_run: bool = False) -> bool:
        """Compares at these lengths. False if the module itself refuses them."""
        places = self._dimensions.at(lengths)
        where = "at " + ", ".join(f"{symbol}={length}" for symbol, length in lengths.items())
        try:
            if min(places.values(), default=0) < 0:
                raise InputError(f"an axis would have a negative length {where}")
            tensors = self._example.resized(places)
            expected = self._expected(tensors)
        except (ModelError, InputError):
            if must_run:
                raise
            return False
        self._compare(where, tensors, expected)
        return True

    def _trials(self, symbol: str, given: list[int] | None, usual: list[list[int]]) -> Iterator[int]:
        """Of each list of choices, the first length that the module itself accepts."""
        done = {0, self._dimensions.free[symbol]}
        for choices in usual if given is None else [[each] for each in given]:
            for length in choices:
                if length not in done and self.at({symbol: length}, given is not None):
                    done.add(length)
                    yield length
                    break

    def _varies(self, symbol: str, others: Sequence[Tensors]) -> bool:
        name, axis = next(place for place, label in self._dimensions.labels.items() if label == symbol)
        return any(other[name].shape[axis] != self._example.shapes[name][axis] for other in others)

    def _expected(self, tensors: Tensors) -> Tensors:
        results, constants = self._example.run(tensors)
        usual = self._example.constants
        self.varying |= {
            name for name in usual if not nesting.same_constant(usual[name], constants.get(name))
        }
        return results

    def _compare(self, where: str, tensors: Tensors, expected: Tensors) -> Report:
        outputs, tolerance = self._example.outputs, self._tolerance
        if len(expected) != len(outputs):
            raise ExportError(
                f"the module returns {len(expected)} tensors {where}, and the export {len(outputs)}"
            )
        inputs = {
            name: convert(each, "tensorway", device=self._export.device) for name, each in tensors.items()
        }
        try:
            found = dict(self._export.run(inputs))
        except (ModelError, InputError) as error:
            raise ExportError(f"the export fails {where}, and the module does not: {gist(error)}") from error
        reference = dict(zip(outputs, expected.values(), strict=True))
        report = compare(reference, found, None, tolerance.rtol, tolerance.atol)
        if not report.ok:
            report = self._with_layers(report, tensors)
            failure = ExportError(
                f"the export differs from the module {where}, so it was not saved.\n{report}"
            )
            failure.report = report
            raise failure
        self._check_declared(where, tensors, found)
        for (name, axis), label in self._dimensions.labels.items():
            self._longest[label] = max(self._longest.get(label, 0), tensors[name].shape[axis])
        return report

    def _check_declared(self, where: str, tensors: Tensors, found: Tensors) -> None:
        """Callers allocate by what a model declares, as `into=` does."""
        symbols = {
            label: (tensors[name].shape[axis], name)
            for (name, axis), label in self._dimensions.labels.items()
        }
        for info in self._export.outputs:
            shape = tuple(found[info.name].shape)
            if info.shape and _native.misfit(info, shape, dict(symbols), True):
                raise ExportError(f"the export declares {info}, but gives the shape {list(shape)} {where}")

    def _with_layers(self, report: Report, tensors: Tensors) -> Report:
        example, tolerance = self._example, self._tolerance
        try:
            layered = compare(
                example.model, self._export, example.placed(tensors), tolerance.rtol, tolerance.atol, True
            )
        except TensorwayError:
            return report
        return replace(report, layers=layered.layers, unmatched=layered.unmatched)
