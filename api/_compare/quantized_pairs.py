"""Pairs a quantized model's values with those of the float graph or the modules that it was made from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensorway._compare.difference import Array, as_array, is_float
from tensorway._compare.effects import error
from tensorway._compare.graph import Graph
from tensorway._compare.quantized import ACTIVATIONS, Quantized, Step
from tensorway._compare.topology import Node, same_value
from tensorway.core.models.recording import Recording

_SAMPLES = 4096
_NEAR = 0.5
"""How far apart a pair may be that nothing but its numbers supports."""


@dataclass(slots=True)
class Pair:
    names: list[str]
    """The float model's values that the quantized layer covers, its own name first."""
    compared: str
    """The last of them to be computed."""
    value: str
    """Its name in the quantized model."""
    module: str | None
    weights: dict[str, float] = field(default_factory=dict)


@dataclass(slots=True)
class Pairing:
    pairs: list[Pair]
    exact: dict[str, Array]
    rounded: dict[str, Array]
    unmatched: dict[str, str]


def _is_alike(node: Node, step: Step) -> bool:
    """Dynamic quantization turns a Gemm into a MatMul."""
    return node.operator == step.operator or (node.operator, step.operator) == ("Gemm", "MatMul")


def with_graph(
    graph: Graph, inputs: dict[Any, Any], quantized: Quantized, computed: Mapping[str, Array]
) -> Pairing:
    """A quantizer keeps the values' names, or derives its own from them."""
    rounded, pairs = quantized.values(computed), []
    for value in (name for name in rounded if name in graph.makers):
        names = [value]
        while (after := graph.only_user(names[-1], *ACTIVATIONS)) and after.outputs[
            0
        ] not in quantized.makers:
            names.append(after.outputs[0])
        while (first := graph.makers[names[0]]).operator in ACTIVATIONS:
            if first.inputs[0] in quantized.makers or first.inputs[0] not in graph.makers:
                break
            names.insert(0, first.inputs[0])
        node, step = graph.makers[names[0]], quantized.makers[value]
        if same_value(value, node, replace(step, operator=node.operator) if _is_alike(node, step) else step):
            pairs.append(Pair(names, names[-1], value, node.module))
    order = {name: at for at, name in enumerate(graph.makers)}
    pairs.sort(key=lambda pair: order[pair.compared])

    weights = []
    for pair in pairs:
        node, step = graph.makers[pair.names[0]], quantized.makers[pair.value]
        if _is_alike(node, step):
            is_turned = step.operator == "LSTM" or node.integers.get("transB", 0) != step.integers.get(
                "transB", 0
            )
            weights += [
                (pair, node.inputs[at], name, is_turned) for at, name in quantized.weights(step).items()
            ]
    exact = graph.compute([*(pair.compared for pair in pairs), *(each[1] for each in weights)], inputs)
    for pair, ours, theirs, is_turned in weights:
        weight, other = graph.value(ours, exact), quantized.read(theirs, computed)
        if weight.shape == (other := other.swapaxes(-1, -2) if is_turned else other).shape:
            pair.weights[ours] = error(weight, other)

    pairs = [pair for pair in pairs if pair.compared in exact]
    covered = {name for pair in pairs for name in pair.names}
    unmatched = {
        name: "the quantized model has no such tensor" for name in graph.makers if name not in covered
    }
    unmatched |= {
        name: "only the quantized model has it" for name in quantized.makers if name not in graph.makers
    }
    return Pairing(pairs, exact, rounded, unmatched)


def _sample(array: Array) -> Array:
    """The same elements of every array of one shape."""
    at = np.random.default_rng(0).integers(0, array.size, _SAMPLES) if array.size > _SAMPLES else slice(None)
    with np.errstate(all="ignore"):
        return np.nan_to_num(array.flat[at].astype(np.float64), posinf=0, neginf=0)


def _gap(ours: Array, theirs: Array) -> float:
    """Over the size of the quantized one, so that all its candidates are on one scale."""
    return float(np.sqrt(np.square(ours - theirs).sum() / (np.square(theirs).sum() or 1.0)))


class ModulePairing:
    """The graph's marks and weights say which modules a value may come from, and the numbers choose."""

    def __init__(self, recorded: Recording, quantized: Quantized, computed: Mapping[str, Array]) -> None:
        self._recorded, self._quantized, self._computed = recorded, quantized, computed
        self._weights = {
            at: as_array(each.name, recorded.weights[each.name])
            for at, each in enumerate(recorded)
            if each.name in recorded.weights
        }
        self._matrices = {at: weight for at, weight in self._weights.items() if weight.ndim > 1}
        self._rounded = quantized.values(computed)

    def _fused_with(self, at: int) -> int | None:
        """The activation that this one may have been folded into."""
        source = self._recorded[at].source
        if source is None or at in self._matrices:
            return None
        return source if self._recorded[source].value.shape == self._recorded[at].value.shape else None

    def _scopes(self) -> Iterator[tuple[Step, list[str]]]:
        """ONNX Runtime 1.32 drops the marks of a node that it replaces, and a MatMul's weight has no path."""
        samples = defaultdict(list)
        for at, weight in self._matrices.items():
            for form in (weight, weight.T) if weight.ndim == 2 else ():
                samples[form.shape].append((_sample(form), self._recorded[at].scopes[0]))
        for step in (each for each in self._quantized.nodes if not each.scopes):
            path = step.module
            for name in () if path else self._quantized.weights(step).values():
                weight = self._quantized.read(name, self._computed)
                theirs = _sample(weight)
                # By direction alone, as a wrong scale is one of the faults to find.
                cosines = (
                    (
                        float((ours * theirs).sum() / (np.sqrt((ours**2).sum() * (theirs**2).sum()) or 1)),
                        owner,
                    )
                    for ours, owner in samples[weight.shape]
                )
                cosine, owner = max(cosines, default=(0.0, ""))
                path = owner if cosine > 0.8 else path
            if path:
                parts = path.split(".")
                yield step, [".".join(parts[: count + 1]) for count in range(len(parts))]

    def _candidates(self) -> Iterator[tuple[float, int, str]]:
        exits = self._quantized.with_scopes(dict(self._scopes())).exits()
        marked: list[set[str]] = []
        folded = set()  # convolutions whose batch norm left no node, so that their own result is nowhere
        for at, each in enumerate(self._recorded):
            before = self._fused_with(at)
            is_convolution = before in self._matrices and self._matrices[before].ndim > 2
            if is_convolution and at in self._weights and each.scopes[0] not in exits:
                folded.add(before)
            inherited = set() if before is None else marked[before]
            marked.append(inherited.union(*(exits.get(scope, ()) for scope in each.scopes)))
        groups: dict[object, tuple[list[int], list[str]]] = defaultdict(lambda: ([], []))
        for at, each in enumerate(self._recorded):
            if at not in folded:
                groups[each.value.shape, is_float(each.value)][0].append(at)
        for name, value in self._rounded.items():
            groups[value.shape, is_float(value)][1].append(name)
        for positions, names in filter(all, groups.values()):
            theirs = [_sample(self._rounded[name]) for name in names]
            ours = (_sample(self._recorded[at].value) for at in positions)
            gaps = np.array([[_gap(each, other) for other in theirs] for each in ours])
            is_mutual = (gaps == gaps.min(0)) & (gaps == gaps.min(1, keepdims=True)) & (gaps < _NEAR)
            for row, at in enumerate(positions):
                for column, name in enumerate(names):
                    if name in marked[at] or is_mutual[row, column]:
                        yield float(gaps[row, column]), at, name

    def pairing(self) -> Pairing:
        chosen: dict[int, str] = {}
        taken = set()
        for _, at, name in sorted(self._candidates(), key=lambda each: each[0]):
            if at not in chosen and name not in taken:
                chosen[at] = name
                taken.add(name)
        regions = self._quantized.regions(taken)
        pairs, covered = [], set(chosen)
        for at in sorted(chosen):
            group = [at]
            while (before := self._fused_with(group[0])) is not None and before not in covered:
                group.insert(0, before)
                covered.add(before)
            lead = self._recorded[
                next((each for each in group if self._recorded[each].has_weights), group[0])
            ]
            names = dict.fromkeys([lead.name, *(self._recorded[each].name for each in group)])
            weights = self._weight_errors(group, regions[chosen[at]])
            pairs.append(Pair(list(names), self._recorded[at].name, chosen[at], lead.scopes[0], weights))
        why = "no value of the quantized model is marked as this module's, or is near its result"
        unmatched = {each.name: why for at, each in enumerate(self._recorded) if at not in covered}
        return Pairing(pairs, {each.name: each.value for each in self._recorded}, self._rounded, unmatched)

    def _weight_errors(self, group: list[int], steps: list[Step]) -> dict[str, float]:
        if group[0] not in self._weights:
            return {}
        own = self._weights[group[0]].astype(np.float32)
        is_folded = all(step.operator != "BatchNormalization" for step in steps)
        gains = [self._weights[at] for at in group[1:] if is_folded and at in self._weights]
        errors = []
        for step in steps:
            weight, axis = own, int(step.operator == "ConvTranspose")
            for gain in (each for each in gains if each.shape == own.shape[axis : axis + 1]):
                weight = weight * gain.astype(np.float32).reshape(-1, *[1] * (own.ndim - 1 - axis))
            for name in self._quantized.weights(step).values():
                theirs = self._quantized.read(name, self._computed)
                forms = (weight, weight.T) if weight.ndim == 2 else (weight,)
                errors += [error(each, theirs) for each in forms if each.shape == theirs.shape]
        # The nearest is the module's weight, where the layer has a bias too or a square matrix.
        return {f"{self._recorded[group[0]].scopes[0]}.weight": min(errors)} if errors else {}
