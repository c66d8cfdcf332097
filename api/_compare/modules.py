"""Finds, for what each module returned, the value that stands for it in the module's export."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tensorway._compare.difference import Array, Difference, distance, is_float
from tensorway.core.models.runtime import Activation

Measure = Callable[[Array, Array], Difference]


@dataclass(slots=True)
class Match:
    name: str
    onnx_name: str
    fused: tuple[str, ...]
    difference: Difference


def _kind(array: Array) -> object:
    return array.shape, is_float(array)


class Matcher:
    """The graph says which values leave a module. Where that leaves a choice, the numbers must decide it."""

    def __init__(
        self,
        activations: Sequence[Activation],
        exits: Mapping[str, Mapping[str, bool]],
        values: Mapping[str, Array],
        measure: Measure,
    ) -> None:
        self._activations, self._exits, self._values, self._measure = activations, exits, values, measure
        self._peers: dict[tuple[str, object], list[int]] = defaultdict(list)
        self._absorbed: dict[int, list[int]] = defaultdict(list)
        """For an activation, the modules that took it and left no node of their own."""
        for at, each in enumerate(activations):
            for scope in dict.fromkeys(each.scopes):
                self._peers[scope, _kind(each.value)].append(at)
            if each.source is not None and self._vanished(at):
                self._absorbed[each.source].append(at)

    def _vanished(self, at: int) -> bool:
        return self._activations[at].scopes[0] not in self._exits

    def match(self) -> tuple[list[Match], dict[str, str]]:
        matches: list[Match] = []
        unmatched: dict[int, str] = {}
        done: set[int] = set()
        for at in range(len(self._activations)):
            if at in done:
                continue
            found = self._find(at)
            if isinstance(found, str):
                unmatched[at] = found
                continue
            onnx_name, last, difference = found
            group = sorted({at, last})
            while (before := self._activations[group[0]].source) in unmatched and self._vanished(before):
                del unmatched[before]
                group.insert(0, before)
            done.update(group)
            # A fused node is named for the module whose weights the others were folded into.
            members = [self._activations[each] for each in group]
            lead = next((each for each in members if each.has_weights), self._activations[at])
            fused = tuple(each.name for each in members if each is not lead)
            matches.append(Match(lead.name, onnx_name, fused, difference))
        return matches, {self._activations[at].name: why for at, why in unmatched.items()}

    def _find(self, at: int) -> tuple[str, int, Difference] | str:
        activation = self._activations[at]
        scope = next((each for each in activation.scopes if each in self._exits), None)
        if scope is None:
            return "no node of the ONNX graph is marked as this module's"
        kind, exits = _kind(activation.value), self._exits[scope]
        names = [name for name in exits if name in self._values and _kind(self._values[name]) == kind]
        if not names:
            return "no value of its shape leaves its nodes"
        peers = self._peers[scope, kind]
        # Calls come in the graph's order, but the results of one call need not.
        in_order = len(peers) == 1 or not any(self._activations[each].name.endswith("]") for each in peers)
        if len(names) == len(peers) and in_order and exits[name := names[peers.index(at)]]:
            return self._try(at, name)
        trials = []
        for name in names:
            trials.append(self._try(at, name))
            if trials[-1][2].ok:
                return trials[-1]
        if len(names) == len(peers):  # if each other result has found its value, the last one is ours
            siblings = [each for each in peers if each != at]
            left = [
                trial for trial in trials if not any(self._try(each, trial[0])[2].ok for each in siblings)
            ]
            if len(left) == 1 and exits[left[0][0]]:
                return left[0]
        best, *others = sorted(trials, key=lambda trial: distance(trial[2]))
        least = distance(best[2])
        if exits[best[0]] and least < 0.25 and all(distance(each[2]) > 4 * least for each in others):
            return best
        return f"the graph does not say which of its values is the result, and none of {len(names)} agrees"

    def _try(self, at: int, name: str) -> tuple[str, int, Difference]:
        """Some exporters mark a fused node as its first module's, though it gives the last one's result."""
        value = self._values[name]
        last, found = at, self._measure(self._activations[at].value, value)
        for after in () if found.ok else self._absorbed.get(at, ()):
            other = self._measure(self._activations[after].value, value)
            if distance(other) < distance(found) / 2:
                last, found = after, other
        return name, last, found
