"""Compares two models layer by layer."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from tensorway._compare import calls, difference
from tensorway._compare.difference import Difference, Layer, Tolerance, as_array
from tensorway._compare.graph import Graph, Node
from tensorway._compare.modules import Matcher, Measure
from tensorway._model import Model
from tensorway.core.errors import UnsupportedError
from tensorway.core.models.runtime import Activation

Found = tuple[list[Layer], dict[str, str]]
"""The layers that were compared, and why the others were not."""

_GROSS = 0.1


@dataclass(slots=True)
class Side:
    model: Model
    inputs: dict[Any, Any]

    def activations(self) -> list[Activation] | None:
        recorded: list[Activation] = []
        runner = self.model._runner.recording(recorded)
        if runner is None:
            return None
        calls.call(self.model._on(runner), self.inputs)
        return [replace(each, value=as_array(each.name, each.value)) for each in recorded]

    def graph(self, modules: Collection[str] = ()) -> Graph:
        source = self.model._runner.onnx_source()
        if source is None:
            raise UnsupportedError(f"the layers of a model on {self.model.runtime} cannot be read")
        return Graph(self.model, source, modules)


def compare_layers(reference: Side, candidate: Side, tolerance: Tolerance) -> Found:
    # To compute in another dtype is no fault, and shows in the values where it is one.
    measure = partial(difference.measure, "", tolerance=replace(tolerance, check_dtype=False))
    ours, theirs = reference.activations(), candidate.activations()
    if ours is not None and theirs is not None:
        return _by_module(ours, theirs, measure)
    if ours is not None:
        return _against_export(ours, candidate, measure)
    if theirs is not None:
        return _against_export(theirs, reference, lambda module, export: measure(export, module))
    return _by_value(reference, candidate, measure)


def _layer(found: Difference, name: str, **more: Any) -> Layer:
    return Layer(**asdict(replace(found, name=name)), **more)


def _one_sided(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    only_ours = {name: "only the reference has it" for name in ours if name not in theirs}
    return only_ours | {name: "only the candidate has it" for name in theirs if name not in ours}


def _by_module(ours: list[Activation], theirs: list[Activation], measure: Measure) -> Found:
    a, b = ({each.name: each.value for each in side} for side in (ours, theirs))
    layers = [_layer(measure(a[name], b[name]), name) for name in a if name in b]
    # Hooks do not see the arithmetic between modules, so each layer is set against the one before.
    return [_grown(layer, layers[max(at - 1, 0) : at]) for at, layer in enumerate(layers)], _one_sided(a, b)


def _against_export(activations: list[Activation], export: Side, measure: Measure) -> Found:
    modules = {scope for each in activations for scope in each.scopes}
    graph = export.graph(modules)
    exits = graph.exits()
    values = graph.compute(
        (name for scope in exits if scope in modules for name in exits[scope]), export.inputs
    )
    matches, unmatched = Matcher(activations, exits, values, measure).match()
    layers = [
        _layer(each.difference, each.name, onnx_name=each.onnx_name, fused=each.fused) for each in matches
    ]
    layers, unmatched = _in_context(layers, graph, unmatched)
    names = [each.name for each in activations]
    for at, layer in enumerate(layers):
        if not layer.ok:
            earlier = reversed(names[: names.index(layer.name)])
            layers[at] = replace(layer, suspects=tuple(name for name in earlier if name in unmatched))
    return layers, unmatched


def _same_value(name: str, a: Node, b: Node) -> bool:
    """Exporters number their values, so in two exports one name can mean different things."""
    if (
        a.scopes
        and b.scopes
        and not (a.scopes[-1].endswith(b.scopes[-1]) or b.scopes[-1].endswith(a.scopes[-1]))
    ):
        return False
    return a.operator == b.operator or not re.fullmatch(r"(val_|onnx::\w+_|input\.)?\d+", name)


def _by_value(reference: Side, candidate: Side, measure: Measure) -> Found:
    ours, theirs = reference.graph(), candidate.graph()
    unmatched = _one_sided(ours.makers, theirs.makers)
    for name, node in ours.makers.items():
        if name not in unmatched and not _same_value(name, node, theirs.makers[name]):
            unmatched[name] = "the name is used for another value in the candidate"
    names = [name for name in ours.makers if name not in unmatched]
    a, b = ours.compute(names, reference.inputs), theirs.compute(names, candidate.inputs)
    unmatched |= {name: "it is not a tensor of numbers" for name in names if name not in a or name not in b}
    layers = [
        _layer(measure(a[name], b[name]), name, onnx_name=name) for name in names if name not in unmatched
    ]
    return _in_context(layers, ours, unmatched)


def _grown(layer: Layer, feeders: list[Layer]) -> Layer:
    return replace(
        layer, growth=(layer.error or 0.0) - max((each.error or 0.0 for each in feeders), default=0.0)
    )


def _feeders(layers: list[Layer], graph: Graph) -> Mapping[str, list[Layer]]:
    by_value = {each.onnx_name: each for each in layers if each.onnx_name}
    nearest = graph.feeders(by_value)
    return {each.name: [by_value[name] for name in nearest[each.onnx_name or ""]] for each in layers}


def _in_context(layers: list[Layer], graph: Graph, unmatched: dict[str, str]) -> Found:
    """Drops the pairs that the layers after them disprove, and works out where the error grows."""
    feeders = _feeders(layers, graph)
    harmless: dict[str, bool] = {}
    for layer in layers:
        for each in feeders[layer.name]:
            harmless[each.name] = harmless.get(each.name, True) and layer.ok
    for layer in layers:
        gross = "shape" in layer.problems or (layer.error or 0) > _GROSS
        if gross and not layer.ok and harmless.get(layer.name) and layer.onnx_name not in graph.outputs:
            unmatched[layer.name] = (
                "the two hold quite different values here, yet every layer that they feed agrees"
            )
    kept = [each for each in layers if each.name not in unmatched]
    # Inside a module the error swings without meaning anything: a square alone doubles it.
    inner = graph.inner_values()
    feeders = _feeders([each for each in kept if each.onnx_name not in inner], graph)
    return [_grown(each, feeders[each.name]) if each.name in feeders else each for each in kept], unmatched
