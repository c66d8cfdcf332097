"""A model whose names are dotted, as an export's are, takes and returns the nesting that they spell."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from tensorway._model.inputs import Signature
from tensorway._names import flatten
from tensorway.core import _native
from tensorway.core.errors import InputError
from tensorway.core.exchange import nesting
from tensorway.core.models.runtime import Runner
from tensorway.core.types.outputs import Outputs


def is_nested(runner: Runner) -> bool:
    return any("." in each.name for each in (*runner.inputs, *runner.outputs))


class _Unfolded(dict[Any, Any]):
    """The inputs of a call that gave them nested."""


def _unfolded(name: str, value: object) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for label, leaf in flatten({name: value}).items():
        if leaf is not None:
            found |= (not isinstance(leaf, list | tuple) and nesting.tensors({label: leaf})) or {label: leaf}
    return found


class NestedSignature(Signature):
    @cached_property
    def _roots(self) -> list[str]:
        return list(dict.fromkeys(each.name.partition(".")[0] for each in self._runner.inputs))

    @cached_property
    def _prefixes(self) -> set[str]:
        names = [each.name for each in self._runner.inputs]
        return {name[:at] for name in names for at, each in enumerate(name) if each == "."} - set(names)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
        prefixes = self._prefixes
        if len(args) <= len(self._roots) and any(map(self._is_nest, self._roots, args)):
            values = dict(zip(self._roots, args, strict=False))
            given = [*values.items(), *kwargs.items()]
        else:
            values = super().bind(args, kwargs)
            if prefixes.isdisjoint(values):
                return values
            given = list(values.items())
        inputs = _Unfolded()
        for key, value in given:
            for name, leaf in (_unfolded(key, value) if key in prefixes else {key: value}).items():
                if name in inputs:
                    raise InputError(f"input {name!r} was given twice")
                inputs[name] = leaf
        return inputs

    def _is_nest(self, root: str, value: object) -> bool:
        """Older exporters number their names, as in "input.1", and such an input may be given as a list."""
        if root not in self._prefixes or _native.is_tensor(value):
            return False
        names = _unfolded(root, value).keys()
        return bool(names) and names <= self._infos.keys()


def answer(
    inputs: Collection[str], values: object, positions: Mapping[str, int], results: list[Any]
) -> Outputs:
    """Nested for a nested call. A flat call's outputs stay flat, and also answer to their prefixes."""
    outputs = NestedOutputs(positions, results)
    outputs._inputs, outputs._flat = inputs, None
    if type(values) is _Unfolded:
        top = outputs._under("")
        outputs._flat = dict(outputs.items())
        outputs._positions, outputs._values = {name: at for at, name in enumerate(top)}, list(top.values())
    return outputs


class NestedOutputs(Outputs):
    __slots__ = ("_flat", "_inputs")
    _inputs: Collection[str]
    _flat: dict[str, Any] | None

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, str) and key not in self._positions:
            if self._flat and key in self._flat:
                return self._flat[key]
            if children := self._under(f"{key}."):
                return _container(children)
        return super().__getitem__(key)

    def _under(self, prefix: str) -> dict[str, Any]:
        items = {}
        for name, value in self._flat.items() if self._flat else self.items():
            if name.startswith(prefix):
                # An export adds this to a result that has an input's name, as a cache does.
                own = name.removesuffix("_out")
                items[(own if "." in name and own in self._inputs else name)[len(prefix) :]] = value
        return _grouped(items, 0)


def _grouped(items: dict[str, Any], depth: int) -> dict[str, Any]:
    groups: dict[str, Any] = {}
    below: dict[str, dict[str, Any]] = {}
    for name, value in items.items():
        head, dot, rest = name.partition(".")
        if dot and head not in items and depth < _native.MAX_DEPTH:
            groups[head], below.setdefault(head, {})[rest] = None, value
        else:
            groups[name] = value
    return groups | {head: _container(_grouped(each, depth + 1)) for head, each in below.items()}


def _container(children: dict[str, Any]) -> Any:
    return tuple(children.values()) if list(children) == list(map(str, range(len(children)))) else children
