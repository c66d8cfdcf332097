"""bridge: a PyTorch module that stands where the original stood, and runs in another runtime."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from tensorway._bridge import saved
from tensorway._bridge.part import Binder, BridgedForward
from tensorway._bridge.workshop import ExportingWorkshop, Workshop
from tensorway._compare import calls, compare
from tensorway._compare.difference import Tolerance
from tensorway._convert import convert
from tensorway._export.axes import DynamicAxes
from tensorway._export.example import model_of
from tensorway._files.atomic import staged
from tensorway._files.contents import PathLike
from tensorway._model import Model
from tensorway.core import frameworks
from tensorway.core.errors import ArgumentError, ExportError, ModelError, gist, type_name
from tensorway.core.exchange import nesting
from tensorway.core.models import runtimes
from tensorway.core.models.bridging import Arguments, Plan

Module = TypeVar("Module")


@dataclass(frozen=True)
class Bridged:
    """What a stand-in runs."""

    model: Model
    parts: Mapping[str, Model]
    """Its other graphs, such as an encoder's."""
    notes: tuple[str, ...]
    """The lengths that were checked, and what was done to get the export through."""


def bridge(
    module: Module,
    example_inputs: object,
    runtime: str = "ort",
    path: PathLike | None = None,
    dynamic_axes: DynamicAxes | None = None,
    *,
    options: object = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Module:
    """Exports, checks and loads a torch.nn.Module, and returns one of its class that runs the export.

    The result has the module's arguments, result types, attributes and methods, but none of its weights.
    A transformers model that can generate gets its KV cache handled, so `generate` and `pipeline` work.

    example_inputs: a mapping by name, a list or tuple by position, or the only input.
    runtime, options: as in Model.
    path: an .onnx file or a folder. The export is saved there, and a later call loads it.
    dynamic_axes: as in `export_onnx`. By default the first two axes, where the module accepts other lengths.
    rtol, atol: as in `compare`.
    """
    tolerance = Tolerance(rtol, atol)
    if "torch" not in frameworks.packages_of(module) or not hasattr(module, "named_modules"):
        raise ArgumentError(f"bridge takes a torch.nn.Module, not a {type_name(module)}")
    if runtime == "torch":
        raise ArgumentError("the runtime must be one that runs ONNX, such as 'ort' or 'openvino'")
    runtimes.runtime(runtime)  # if it is missing, say so before the export takes its time
    torch = frameworks.bridge("torch")
    torch.refuse_scripts(module)
    original: Any = module
    model = model_of(module, example_inputs)
    arguments = nesting.rebuilt(
        Binder(original.forward).bind((), calls.bind(model, example_inputs)),
        lambda _, leaf: (
            convert(leaf, "torch", copy=True, device=model.device) if nesting.is_tensor(leaf) else leaf
        ),
    )
    load = partial(Model, runtime=runtime, device=model.device, returns="torch", options=options)
    build = partial(_build, original, arguments, dynamic_axes, tolerance)

    if path is None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return cast(
                Module,
                build(ExportingWorkshop(Path(folder, "model.onnx"), model.device, load, tolerance, None)),
            )
    file = saved.main_file(path)
    weights, settings = saved.fingerprint(original.state_dict()), torch.settings(original)
    if file.is_file() and file.stat().st_size:
        try:
            records = saved.read_manifest(file, weights, settings)
            return cast(Module, build(Workshop(file, model.device, load, records)))
        except ExportError as error:
            raise saved.stale(file, gist(error).rstrip(".")) from error
    with staged(file, alone=False) as temporary:
        workshop = ExportingWorkshop(temporary, model.device, load, tolerance, file)
        stand_in = build(workshop)
        saved.write_manifest(temporary, weights, settings, workshop.records)
    return cast(Module, stand_in)


def _build(module: Any, arguments: Arguments, axes: object, tolerance: Tolerance, workshop: Workshop) -> Any:
    torch = frameworks.bridge("torch")
    with torch.restored(module):
        plan = _plan(module, arguments, axes, workshop)
        expected = workshop.run(module, lambda it: plan.trial(it, calls.fresh(plan.arguments)))
        expected = calls.fresh(nesting.tensors([expected]))  # a result may be a buffer that is restored
    stand_in = torch.without_weights(module)
    for path, forward in plan.forwards.items():
        vars(stand_in.get_submodule(path))["forward"] = BridgedForward(
            module.get_submodule(path).forward, forward
        )
    parts = dict(workshop.models)
    notes = (
        f"{name}: {note}" if name else note
        for name, record in workshop.records.items()
        for note in record["notes"]
    )
    vars(stand_in)["bridged"] = Bridged(parts.pop(""), parts, tuple(notes))

    try:
        found = nesting.tensors([workshop.run(stand_in, lambda it: plan.trial(it, plan.arguments))])
    except ModelError as error:
        raise ExportError(f"the export fails where the module does not: {gist(error)}") from error
    if not (report := compare(expected, found, None, tolerance.rtol, tolerance.atol)):
        failure = ExportError(f"the export gives other results than the module.\n{report}")
        failure.report = report
        raise failure
    return stand_in


def _plan(module: Any, arguments: Arguments, axes: object, workshop: Workshop) -> Plan:
    for library in (frameworks.BRIDGES.keys() - {"torch"}) & frameworks.packages_of(module):
        if plan := frameworks.bridge(library).plan(module, arguments, axes, workshop):
            return cast(Plan, plan)
    return Plan({"": workshop.export("", module, arguments, axes)}, Binder(module.forward).call, arguments)
