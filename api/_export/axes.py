"""Which axes are dynamic, what each is called, and how their lengths depend on each other."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, count
from typing import Any

from tensorway._export.example import Example, Place, Tensors
from tensorway._names import some
from tensorway.core.errors import ArgumentError
from tensorway.core.models.trace import Trace

AxesOfOne = Mapping[int, str] | Sequence[int]
DynamicAxes = Mapping[str, AxesOfOne] | Mapping[Any, Any] | AxesOfOne

_TERM = r"(?:(\d+)\*)?([^\W\d]\w*)|(\d+)"


def _terms(label: str) -> list[tuple[int, str | None]] | None:
    """ "2*n-1" as [(2, "n"), (-1, None)]. None for a label that is no such sum."""
    text = label.replace(" ", "")
    if label.isidentifier() or not re.fullmatch(rf"(?:{_TERM})(?:[+-](?:{_TERM}))*", text):
        return None
    found = re.findall(rf"([+-]?)(?:{_TERM})", text)
    terms = [(int(sign + (times or number or "1")), name or None) for sign, times, name, number in found]
    return terms if len(terms) > 1 or "*" in text else None


class Dimensions:
    """The example's dynamic axes. Each has a label: a free symbol, or a sum of those such as "past+seq"."""

    def __init__(self, example: Example, given: object = None, others: Sequence[Tensors] = ()) -> None:
        self._example = example
        self.labels: dict[Place, str] = {}
        self.outputs: dict[str, dict[int, str]] = {name: {} for name in example.outputs}
        self._lengths: dict[str, int] = {}
        unnamed = []
        for place, label in self._entries(given):
            if label is None:
                unnamed.append(place)
            else:
                self.mark([place], label)
        self._infer(others)
        self._name(unnamed)

    @property
    def free(self) -> dict[str, int]:
        """Each symbol that is no sum of others, and its length in the example."""
        free = {label: length for label, length in self._lengths.items() if self._sum(label) is None}
        for label, length in self._lengths.items():
            if (value := self._length(label, free)) != length:
                raise ArgumentError(
                    f"{label!r} comes to {value} in the example, but its axis has length {length}"
                )
        return free

    def _sum(self, label: str) -> list[tuple[int, str | None]] | None:
        """A label such as "batch-size", whose words name no axis, is a symbol like any other."""
        terms = _terms(label)
        return terms if terms and all(name is None or name in self._lengths for _, name in terms) else None

    def _length(self, label: str, free: Mapping[str, int]) -> int:
        terms = self._sum(label) or [(1, label)]
        return sum(times * (1 if name is None else free[name]) for times, name in terms)

    def at(self, lengths: Mapping[str, int]) -> dict[Place, int]:
        """Each dynamic axis's length, where these symbols differ from the example."""
        free = self.free | dict(lengths)
        return {place: self._length(label, free) for place, label in self.labels.items()}

    def bounds(self, symbol: str, trace: Trace) -> tuple[int, int | None]:
        """Its traced range, narrowed by that of each sum that it is part of."""
        low, high = trace.bounds.get(symbol, (0, None))
        for label, (_, top) in trace.bounds.items():
            step = sum(times for times, name in self._sum(label) or () if name == symbol)
            if top is not None and step > 0:
                reach = self._lengths[symbol] + (top - self._lengths[label]) // step
                high = reach if high is None else min(high, reach)
        return low, high

    def of(self, name: str) -> dict[int, str]:
        return {axis: label for (holder, axis), label in self.labels.items() if holder == name}

    def mark(self, places: Iterable[Place], label: str) -> None:
        for name, axis in places:
            length = self._example.shapes[name][axis]
            if not length or self._lengths.setdefault(label, length) != length:
                raise ArgumentError(
                    f"{label!r} needs one length above 0 in the example, but is {length} in {name!r}"
                )
            self.labels[name, axis] = label

    def _entries(self, given: object) -> Iterator[tuple[Place, str | None]]:
        """The inputs' axes. What is said of one input overrides what is said of its prefix, or of all."""
        example = self._example
        if given is not None and not isinstance(given, Mapping | list | tuple):
            raise ArgumentError(f"dynamic_axes must be a dict such as {{0: 'batch'}}, not {given!r}")
        by_key = given if isinstance(given, Mapping) else dict.fromkeys(_axes("every input", given or ()))
        results = dict(zip(example.outputs, example.results.values(), strict=True))
        found: dict[Place, str | None] = {}
        for key in sorted(by_key, key=lambda key: len(key) if isinstance(key, str) else -1):
            axes = _axes(key, {key: by_key[key]} if isinstance(key, int) else by_key[key])
            if inputs := _under(key, example.shapes):
                found |= _places(inputs, axes, "input")
            elif outputs := _under(key, {name: tuple(each.shape) for name, each in results.items()}):
                for (name, axis), label in _places(outputs, axes, "output").items():
                    if label is not None:  # otherwise the exporter's own name for it is the best
                        self.outputs[name][axis] = label
            else:
                raise ArgumentError(
                    f"dynamic_axes has {key!r}, which is not one of {some(example.shapes, 20)}, "
                    f"nor of the outputs {some(example.outputs, 20)}"
                )
        return iter(found.items())

    def _infer(self, others: Sequence[Tensors]) -> None:
        """An axis is dynamic if the examples differ in it, and axes that always agree share a label."""
        groups: dict[tuple[int, ...], list[Place]] = {}
        for name, shape in self._example.shapes.items():
            for axis, length in enumerate(shape):
                lengths = (length, *(other[name].shape[axis] for other in others))
                if len(set(lengths)) > 1:
                    groups.setdefault(lengths, []).append((name, axis))
        free: dict[tuple[int, ...], str] = {}
        for lengths, places in sorted(groups.items(), key=lambda group: sum(group[0])):
            label = next((self.labels[place] for place in places if place in self.labels), None)
            sums = [
                f"{free[a]}+{free[b]}"
                for a, b in combinations(free, 2)
                if tuple(map(sum, zip(a, b, strict=True))) == lengths
            ]
            # Lengths may add up by chance, so the module has the last word.
            if label is None and sums and lengths[0] and not self._can_shrink(places):
                label = sums[0]
            label = label or self._new_label(places[0])
            self.mark([place for place in places if place not in self.labels], label)
            if self._sum(label) is None:
                free[lengths] = label

    def _name(self, places: list[Place]) -> None:
        """Axes that were only listed share a label where the module needs them equal."""
        for place in places:
            if place in self.labels:
                continue
            among = [*places, *self.labels]
            alike, equal = self._alike(place, among), self._equal(place, among)
            if len(equal) == 1 or all(self._can_grow([each]) and self._can_shrink([each]) for each in alike):
                group = [place]
            else:
                group = alike if alike == equal or self._can_grow(alike) else equal
            label = next((self.labels[each] for each in group if each in self.labels), None)
            self.mark([each for each in group if each not in self.labels], label or self._new_label(place))

    def guess(self, axes: Iterable[int]) -> None:
        """Marks these axes of each input, where the module accepts another length."""
        every = [(name, axis) for name, shape in self._example.shapes.items() for axis in range(len(shape))]
        tried: list[list[Place]] = []
        for place in (each for axis in axes for each in every if each[1] == axis):
            unmarked = [each for each in every if each not in self.labels]
            for group in (self._alike(place, unmarked), self._equal(place, unmarked)):
                if place not in self.labels and self._size(place) and group not in tried:
                    tried.append(group)
                    if self._can_grow(group):
                        self.mark(group, self._new_label(place))

    def _size(self, place: Place) -> int:
        return self._example.shapes[place[0]][place[1]]

    def _equal(self, place: Place, among: Iterable[Place]) -> list[Place]:
        return [each for each in dict.fromkeys(among) if self._size(each) == self._size(place)]

    def _alike(self, place: Place, among: Iterable[Place]) -> list[Place]:
        return [each for each in self._equal(place, among) if each[1] == place[1]]

    def _can_grow(self, places: list[Place]) -> bool:
        return self._example.accepts({place: self._size(place) + 1 for place in places})

    def _can_shrink(self, places: list[Place]) -> bool:
        return all(self._size(each) > 1 for each in places) and self._example.accepts(
            {place: self._size(place) - 1 for place in places}
        )

    def _new_label(self, place: Place) -> str:
        stem = re.sub(r"\W", "_", f"{place[0].partition('.')[0]}_{place[1]}")
        choices = (*["batch"] * (place[1] == 0), stem)
        unused = (each for each in choices if each not in self._lengths)
        return next(unused, None) or next(
            f"{stem}_{n}" for n in count(2) if f"{stem}_{n}" not in self._lengths
        )


def _axes(key: object, value: object) -> dict[int, str | None]:
    if not isinstance(value, Mapping | list | tuple) or not all(isinstance(axis, int) for axis in value):
        raise ArgumentError(
            f"dynamic_axes gives {key!r} a dict such as {{0: 'batch'}} or a list such as [0], not {value!r}"
        )
    axes: dict[int, Any] = dict(value) if isinstance(value, Mapping) else dict.fromkeys(value)
    for label in axes.values():
        if label is not None and not (isinstance(label, str) and label):
            raise ArgumentError(f"a dynamic axis is named by a string, not by {label!r}")
    return axes


def _under(key: object, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The tensors that a key means: all for an axis's number, else those of that name or prefix."""
    return {
        name: shape
        for name, shape in shapes.items()
        if isinstance(key, int) or name == key or name.startswith(f"{key}.")
    }


def _places(
    shapes: Mapping[str, tuple[int, ...]], axes: Mapping[int, str | None], kind: str
) -> dict[Place, str | None]:
    found: dict[Place, str | None] = {}
    for axis, label in axes.items():
        holders = {name: len(shape) for name, shape in shapes.items() if -len(shape) <= axis < len(shape)}
        if not holders:
            name, shape = next(iter(shapes.items()))
            raise ArgumentError(f"the {kind} {name!r} has shape {shape}, and so no axis {axis!r}")
        found |= {(name, axis % rank): label for name, rank in holders.items()}
    return found
