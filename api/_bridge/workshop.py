"""Turns a module's graphs into Parts, by exporting them or by loading what was saved."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tensorway._bridge import positions, saved
from tensorway._bridge.part import Binder, Part
from tensorway._compare import calls
from tensorway._compare.calls import named
from tensorway._compare.difference import Tolerance
from tensorway._export.axes import Dimensions
from tensorway._export.check import Check
from tensorway._export.example import Example
from tensorway._export.files import kept_if_rejected, write
from tensorway._model import Model
from tensorway._names import some
from tensorway.core import frameworks
from tensorway.core.errors import ExportError, gist
from tensorway.core.exchange import nesting
from tensorway.core.models.bridging import Arguments, Forward
from tensorway.core.types.device import Device


class Workshop:
    """Loads the graphs that `records` describes from beside `file`."""

    def __init__(
        self, file: Path, device: Device, load: Callable[[Path], Model], records: dict[str, Any]
    ) -> None:
        self.records = records
        self.models: dict[str, Model] = {}
        self._file, self._device, self._load = file, device, load

    def run(self, module: Any, function: Callable[[Any], Any]) -> Any:
        results = []  # Model would turn the result into its own Outputs
        caller = frameworks.bridge("torch").Caller(module, lambda it: results.append(function(it)))
        calls.call(Model(caller, device=self._device), {})
        return results[0]

    def export(
        self,
        name: str,
        module: Any,
        arguments: Arguments,
        axes: object,
        function: Callable[..., Any] | None = None,
        lengths: Sequence[Mapping[str, int]] = (),
    ) -> Forward:
        if function is not None:
            module = frameworks.bridge("torch").with_forward(
                module, _by_name(function, list(arguments)), arguments
            )
        example = Example(Model(module, device=self._device), arguments)
        given = calls.fresh(arguments)
        with frameworks.bridge("torch").Lookups(nesting.tensors(named(given))) as lookups:
            result = self.run(module, lambda it: Binder(module.forward).call(it, given))
        _require_unchanged(named(arguments), named(given), result)
        file = saved.graph_file(self._file, name)
        self.models[name] = model = self._provide(name, file, example, _spelled(arguments), axes, lengths)
        return Part(model, arguments, result, self.records[name]["limits"], lookups.rows)

    def _provide(
        self,
        name: str,
        file: Path,
        example: Example,
        spelled: dict[str, str],
        axes: object,
        lengths: Sequence[Mapping[str, int]],
    ) -> Model:
        if name not in self.records or not file.is_file():
            raise saved.stale(self._file, f"{file.name} is missing")
        if odd := sorted({key for key, _ in self.records[name]["arguments"].items() ^ spelled.items()}):
            raise saved.stale(self._file, f"it was exported from an example that differs in {some(odd)}")
        model = self._load(file)
        shapes = {each.name: each.shape or () for each in model.inputs}
        if shapes.keys() != example.shapes.keys() or len(model.outputs) != len(example.outputs):
            raise saved.stale(self._file, f"{file.name} has other inputs or outputs than the module")
        for holder, axis in Dimensions(example, axes).labels:
            if any(isinstance(length, int) for length in shapes[holder][axis : axis + 1]):
                raise saved.stale(self._file, f"it was exported with axis {axis} of {holder!r} fixed")
        return model


class ExportingWorkshop(Workshop):
    """Writes each graph beside `file` first. One that fails its check is kept beside `meant`."""

    def __init__(
        self,
        file: Path,
        device: Device,
        load: Callable[[Path], Model],
        tolerance: Tolerance,
        meant: Path | None,
    ) -> None:
        super().__init__(file, device, load, {})
        self._tolerance, self._meant = tolerance, meant

    def _provide(
        self,
        name: str,
        file: Path,
        example: Example,
        spelled: dict[str, str],
        axes: object,
        lengths: Sequence[Mapping[str, int]],
    ) -> Model:
        choices = _guesses(example) if axes is None else [Dimensions(example, axes)]
        notes = []
        for dimensions in choices:
            is_last = dimensions is choices[-1]
            try:
                limits, found = self._write(name, file, example, dimensions, lengths, is_last)
                break
            except ExportError as error:
                if is_last:
                    raise
                notes.append(f"With {some(dimensions.free)} dynamic, {gist(error)} Fewer axes were tried.")
        self.records[name] = {"arguments": spelled, "limits": limits, "notes": [*notes, *found]}
        return self._load(file)

    def _write(
        self,
        name: str,
        file: Path,
        example: Example,
        dimensions: Dimensions,
        lengths: Sequence[Mapping[str, int]],
        is_last: bool,
    ) -> tuple[dict[str, int], list[str]]:
        # From the start, as a second attempt at each of T5's graphs takes minutes.
        with frameworks.bridge("torch").math_attention():
            trace = write(example, dimensions, None, file)
        meant = self._meant if is_last else None
        with kept_if_rejected(file, saved.graph_file(meant, name)) if meant else nullcontext():
            check = Check(example, dimensions, str(file), self._tolerance)
            notes = [*trace.notes, *check.run(trace, {}).notes]
            for each in lengths:
                check.at(each, must_run=True)
            for symbol in () if lengths else dimensions.free:  # modules often treat a length of 1 apart
                check.at({symbol: 1})
            if check.varying:
                raise ExportError(
                    f"the result's {some(sorted(check.varying))} depends on the inputs, and is not a tensor."
                )
        limits = check.limits(trace)
        for symbol, limit in positions.limits(example, dimensions).items():
            limits[symbol] = min(limit, limits.get(symbol, limit))
        return limits, notes


def _guesses(example: Example) -> list[Dimensions]:
    """The first two axes, the first alone, and none."""
    choices: list[Dimensions] = []
    for axes in ((0, 1), (0,), ()):
        dimensions = Dimensions(example)
        dimensions.guess(axes)
        if not choices or dimensions.labels != choices[-1].labels:
            choices.append(dimensions)
    return choices


def _by_name(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    return lambda module, *args, **kwargs: function(module, **dict(zip(names, args, strict=False)), **kwargs)


def _spelled(arguments: Arguments) -> dict[str, str]:
    """The example's values as a manifest holds them. Most reprs hold an address, which no later run has."""
    return {
        name: "tensor"
        if nesting.is_tensor(leaf)
        else repr(leaf)
        if isinstance(leaf, int | float | str | None)
        else type(leaf).__name__
        for name, leaf in nesting.leaves(named(arguments)).items()
    }


def _require_unchanged(before: Arguments, after: Arguments, result: object) -> None:
    """A caller that relies on a state's changing in place would get wrong values from the second call on."""
    returned = nesting.tensors([result])
    for name, value in after.items():
        old, new = nesting.leaves(before[name]), nesting.leaves(value)
        if old.keys() == new.keys() and all(_is_same(old[key], new[key]) for key in old):
            continue
        held = nesting.tensors(value)
        if not held or not all(
            any(each is tensor and place.endswith(key) for place, each in returned.items())
            for key, tensor in held.items()
        ):
            raise ExportError(
                f"the module changes its argument {name!r}, which an export cannot do. "
                "Return the argument too, or change a copy of it."
            )


def _is_same(old: Any, new: Any) -> bool:
    if nesting.is_tensor(old) and nesting.is_tensor(new):
        return bool(frameworks.bridge("torch").same_values(old, new))
    # Other leaves may be equal only to themselves, and `new` is a copy.
    return nesting.same_constant(old, new) if type(old) in nesting.PLAIN else type(old) is type(new)
