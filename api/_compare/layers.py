"""Compares two models layer by layer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from tensorway._compare import difference, quantized_pairs
from tensorway._compare.difference import Array, Difference, Layer, Tolerance, is_float
from tensorway._compare.effects import effects
from tensorway._compare.graph import Graph, Run
from tensorway._compare.modules import Matcher, Measure
from tensorway._compare.quantized import Quantized, is_quantized
from tensorway._compare.sides import Side as Side
from tensorway._compare.topology import Topology, same_value
from tensorway.core.errors import ModelError, gist
from tensorway.core.models.recording import Recording

Found = tuple[list[Layer], dict[str, str]]
"""The layers that were compared, and why the others were not."""

_GROSS = 0.1


@dataclass(slots=True)
class _Job:
    measure: Measure
    outputs: Collection[str] | None
    notes: list[str]


def compare_layers(
    reference: Side,
    candidate: Side,
    tolerance: Tolerance,
    outputs: Mapping[str, str] | None = None,
    notes: list[str] | None = None,
) -> Found:
    """`outputs` pairs the names of those at which a quantized layer's effect counts."""
    # To compute in another dtype is no fault, and shows in the values where it is one.
    measure = partial(difference.measure, "", tolerance=replace(tolerance, check_dtype=False))
    notes = [] if notes is None else notes
    forward = _Job(measure, outputs, notes)
    backward = _Job(lambda theirs, ours: measure(ours, theirs), outputs and outputs.values(), notes)
    ours, theirs = reference.activations(), candidate.activations()
    if ours is not None and theirs is not None:
        return _by_module(ours, theirs, measure)
    if ours is not None:
        return _against_export(reference, ours, candidate, forward)
    if theirs is not None:
        return _against_export(candidate, theirs, reference, backward)
    first, second = (reference.graph(), reference.inputs), (candidate.graph(), candidate.inputs)
    if is_quantized(first[0]) == is_quantized(second[0]):
        return _by_value(*first, *second, measure)
    if is_quantized(second[0]):
        return _against_float(*first, *second, forward)
    return _against_float(*second, *first, backward)


def _layer(found: Difference, name: str, **more: Any) -> Layer:
    return Layer(**asdict(replace(found, name=name)), **more)


def _one_sided(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    only_ours = {name: "only the reference has it" for name in ours if name not in theirs}
    return only_ours | {name: "only the candidate has it" for name in theirs if name not in ours}


def _by_module(ours: Recording, theirs: Recording, measure: Measure) -> Found:
    a, b = ({each.name: each for each in side} for side in (ours, theirs))
    layers = [
        _layer(measure(a[name].value, b[name].value), name, module=a[name].scopes[0])
        for name in a
        if name in b
    ]
    # Hooks do not see the arithmetic between modules, so each layer is set against the one before.
    return [_grown(layer, layers[max(at - 1, 0) : at]) for at, layer in enumerate(layers)], _one_sided(a, b)


def _against_export(module: Side, recorded: Recording, export: Side, job: _Job) -> Found:
    graph = export.graph({scope for each in recorded for scope in each.scopes})
    if is_quantized(graph):
        quantized = Quantized(graph)
        pairing = quantized_pairs.ModulePairing(
            recorded, quantized, quantized.compute(export.inputs)
        ).pairing()
        layers = _quantized_layers(pairing, quantized, lambda _: module.run_replacing, job)
        layers, unmatched = _in_context(layers, quantized, pairing.unmatched)
    else:
        layers, unmatched = _exported_layers(recorded, graph, export.inputs, job.measure)
    names = [each.name for each in recorded]
    for at, layer in enumerate(layers):
        if not layer.ok:
            earlier = reversed(names[: names.index(layer.name)])
            layers[at] = replace(layer, suspects=tuple(name for name in earlier if name in unmatched))
    return layers, unmatched


def _exported_layers(recorded: Recording, graph: Graph, inputs: dict[Any, Any], measure: Measure) -> Found:
    modules, exits = {scope for each in recorded for scope in each.scopes}, graph.exits()
    values = graph.compute((name for scope in exits if scope in modules for name in exits[scope]), inputs)
    matches, unmatched = Matcher(recorded, exits, values, measure).match()
    paths = {each.name: each.scopes[0] for each in recorded}
    regions = graph.regions({each.onnx_name for each in matches})
    layers = [
        _layer(
            each.difference,
            each.name,
            onnx_name=each.onnx_name,
            fused=each.fused,
            module=paths[each.name],
            nodes=tuple(node.name for node in regions[each.onnx_name] if node.name),
        )
        for each in matches
    ]
    return _in_context(layers, graph, unmatched)


def _against_float(
    graph: Graph, inputs: dict[Any, Any], other: Graph, other_inputs: dict[Any, Any], job: _Job
) -> Found:
    quantized = Quantized(other)
    pairing = quantized_pairs.with_graph(graph, inputs, quantized, quantized.compute(other_inputs))
    layers = _quantized_layers(pairing, quantized, partial(graph.replacing, inputs=inputs), job)
    layers = [
        replace(each, onnx_name=pair.compared) for each, pair in zip(layers, pairing.pairs, strict=True)
    ]
    return _in_context(layers, graph, pairing.unmatched)


def _quantized_layers(
    pairing: quantized_pairs.Pairing,
    quantized: Quantized,
    replacing: Callable[[dict[str, Array]], Run],
    job: _Job,
) -> list[Layer]:
    values = {
        pair.compared: (pairing.exact[pair.compared], pairing.rounded[pair.value]) for pair in pairing.pairs
    }
    floats = [name for name, (a, b) in values.items() if a.shape == b.shape and is_float(a) and is_float(b)]
    exact, rounded = ({name: values[name][side] for name in floats} for side in (0, 1))
    try:
        caused = effects(replacing(exact), exact, rounded, job.outputs)
    except ModelError as error:
        caused = {}
        job.notes.append(
            f"The ranking is by where the error grows, as no layer's effect could be measured: {gist(error)}"
        )
    regions = quantized.regions({pair.value for pair in pairing.pairs})
    return [
        _layer(
            job.measure(*values[pair.compared]),
            pair.names[0],
            onnx_name=pair.value,
            fused=tuple(pair.names[1:]),
            module=pair.module,
            nodes=quantized.to_exclude(regions[pair.value]),
            effect=caused.get(pair.compared),
            weights=pair.weights,
        )
        for pair in pairing.pairs
    ]


def _by_value(
    ours: Graph, our_inputs: dict[Any, Any], theirs: Graph, their_inputs: dict[Any, Any], measure: Measure
) -> Found:
    unmatched = _one_sided(ours.makers, theirs.makers)
    for name, node in ours.makers.items():
        if name not in unmatched and not same_value(name, node, theirs.makers[name]):
            unmatched[name] = "the name is used for another value in the candidate"
    names = [name for name in ours.makers if name not in unmatched]
    a, b = ours.compute(names, our_inputs), theirs.compute(names, their_inputs)
    unmatched |= {name: "it is not a tensor of numbers" for name in names if name not in a or name not in b}
    layers = [
        _layer(
            measure(a[name], b[name]),
            name,
            onnx_name=name,
            module=node.module or theirs.makers[name].module,
            nodes=(node.name,) if node.name else (),
        )
        for name, node in ours.makers.items()
        if name not in unmatched
    ]
    return _in_context(layers, ours, unmatched)


def _grown(layer: Layer, feeders: list[Layer]) -> Layer:
    return replace(
        layer, growth=(layer.error or 0.0) - max((each.error or 0.0 for each in feeders), default=0.0)
    )


def _feeders(layers: list[Layer], graph: Topology[Any]) -> Mapping[str, list[Layer]]:
    by_value = {each.onnx_name: each for each in layers if each.onnx_name}
    nearest = graph.feeders(by_value)
    return {each.name: [by_value[name] for name in nearest[each.onnx_name or ""]] for each in layers}


def _in_context(layers: list[Layer], graph: Topology[Any], unmatched: dict[str, str]) -> Found:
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
