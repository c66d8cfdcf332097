"""How a graph's nodes are connected, and the modules that they came from."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

SHAPE_READERS = ("Shape", "Size")


@dataclass(slots=True, eq=False)
class Node:
    name: str
    operator: str
    inputs: list[str]
    outputs: list[str]
    scopes: list[str] | None
    """The paths of the modules that it lies in, outermost first. None if the exporter did not say."""
    module: str | None
    integers: Mapping[str, int] = field(default_factory=dict)
    """Its integer attributes."""


def same_value(name: str, a: Node, b: Node) -> bool:
    """Exporters number their values, so in two exports one name can mean different things."""
    if (
        a.scopes
        and b.scopes
        and not (a.scopes[-1].endswith(b.scopes[-1]) or b.scopes[-1].endswith(a.scopes[-1]))
    ):
        return False
    return a.operator == b.operator or not re.fullmatch(r"(val_|onnx::\w+_|input\.)?\d+", name)


AnyNode = TypeVar("AnyNode", bound=Node)


class Topology(Generic[AnyNode]):
    def __init__(self, nodes: Sequence[AnyNode], inputs: Collection[str], outputs: Collection[str]) -> None:
        self.nodes, self.inputs, self.outputs = nodes, inputs, outputs
        self.makers = {name: node for node in nodes if node.operator != "Constant" for name in node.outputs}
        """The node that computes each value, in running order."""
        self._users: dict[str, list[AnyNode]] = defaultdict(list)
        self.variables = set(inputs)
        """The values that depend on the inputs' elements."""
        for node in nodes:
            for name in dict.fromkeys(node.inputs):
                self._users[name].append(node)
            if node.operator not in SHAPE_READERS and not self.variables.isdisjoint(node.inputs):
                self.variables.update(node.outputs)

    def users(self, name: str) -> list[AnyNode]:
        """The nodes that read the value's elements."""
        return [each for each in self._users[name] if each.operator not in SHAPE_READERS]

    def only_user(self, name: str, *operators: str) -> AnyNode | None:
        users = self.users(name)
        is_alone = len(users) == 1 and name not in self.outputs
        return users[0] if is_alone and users[0].operator in operators else None

    def exits(self) -> dict[str, dict[str, bool]]:
        """For each module, the values that leave it, and whether that is certain."""
        exits: dict[str, dict[str, bool]] = {}
        for name, node in self.makers.items():
            users = [each.scopes for each in self._users[name]] + [[]] * (name in self.outputs)
            for scope in node.scopes or ():
                outside = [each for each in users if each is None or scope not in each]
                values = exits.setdefault(scope, {})
                if outside:
                    values[name] = any(each is not None for each in outside)
        return exits

    def inner_values(self) -> set[str]:
        """The values that never leave the module that computes them."""
        exits = self.exits()
        return {
            name for name, node in self.makers.items() if node.scopes and name not in exits[node.scopes[-1]]
        }

    def feeders(self, names: Collection[str]) -> Mapping[str, set[str]]:
        """For each of these values, the nearest others of them that it is computed from."""
        nearest: dict[str, set[str]] = {}
        for node in self.nodes:
            sources = () if node.operator in SHAPE_READERS else node.inputs
            found = set().union(*({each} if each in names else nearest.get(each, ()) for each in sources))
            nearest.update(dict.fromkeys(node.outputs, found))
        return {name: nearest[name] for name in names}

    def regions(self, names: Collection[str]) -> dict[str, list[AnyNode]]:
        """For each of these values, its node and those that lead to it from the others, in running order.

        A node that leads to several belongs to the first.
        """
        order = {node: at for at, node in enumerate(self.nodes)}
        regions, taken = {}, set()
        for name in (each for each in self.makers if each in names):
            region = [self.makers[name]]
            for node in region:
                for source in node.inputs:
                    maker = self.makers.get(source)
                    if maker is None or maker in taken or source in names:
                        continue
                    if source in self.variables or maker.operator == "Transpose":  # as of a weight
                        taken.add(maker)
                        region.append(maker)
            regions[name] = sorted(region, key=order.__getitem__)
        return regions
