"""An ONNX model's nodes, the modules that they came from, and the values that they compute."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorway._compare import calls
from tensorway._compare.difference import Array, as_array
from tensorway._files import onnx_files
from tensorway._model import Model

_SCOPES = "pkg.torch.onnx.name_scopes"


@dataclass(frozen=True, slots=True)
class Node:
    operator: str
    inputs: list[str]
    outputs: list[str]
    scopes: list[str] | None
    """The paths of the modules that it lies in, outermost first. None if the exporter did not say."""


def _scopes(node: Any, modules: Collection[str]) -> list[str] | None:
    for entry in node.metadata_props:
        if entry.key == _SCOPES:
            try:
                return [path.partition("@")[0] for path in ast.literal_eval(entry.value)[:-1] if path]
            except (
                ValueError,
                SyntaxError,
                TypeError,
                AttributeError,
                LookupError,
                RecursionError,
                MemoryError,
            ):
                return None
    if not node.name.startswith("/"):
        return None
    # The TorchScript exporter writes "/layer1/layer1.0/relu_1/Relu" for layer1.0.relu's second call.
    paths: list[str] = []
    parent = last = ""
    for part in node.name.split("/")[1:-1]:
        if paths and not (part.startswith(f"{last}.") and part[len(last) + 1 :][:1].isdigit()):
            parent = f"{paths[-1]}."
        last = part if parent + part in modules else re.sub(r"_\d+$", "", part)
        paths.append(parent + last)
    return paths


class Graph:
    def __init__(self, model: Model, source: str | bytes, modules: Collection[str] = ()) -> None:
        self._model = model
        self._proto = onnx_files.read_model(source if isinstance(source, bytes) else Path(source))
        self._folder = (
            None
            if isinstance(source, bytes)
            else onnx_files.anchor_external_data(self._proto.graph, Path(source))
        )
        self.outputs = [each.name for each in self._proto.graph.output]
        self.nodes = []
        for node in self._proto.graph.node:
            inner = [name for g in onnx_files.subgraphs(node) for each in g.node for name in each.input]
            outputs = [name for name in node.output if name]
            self.nodes.append(Node(node.op_type, [*node.input, *inner], outputs, _scopes(node, modules)))
        self.makers = {
            name: node for node in self.nodes if node.operator != "Constant" for name in node.outputs
        }
        """The node that computes each value, in running order."""

    def exits(self) -> dict[str, dict[str, bool]]:
        """For each module, the values that leave it, and whether that is certain."""
        users = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                users[name].append(node.scopes)
        for name in self.outputs:
            users[name].append([])
        exits: dict[str, dict[str, bool]] = {}
        for name, node in self.makers.items():
            for scope in node.scopes or ():
                outside = [each for each in users[name] if each is None or scope not in each]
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
            sources = () if node.operator in ("Shape", "Size") else node.inputs
            found = set().union(*({each} if each in names else nearest.get(each, ()) for each in sources))
            nearest.update(dict.fromkeys(node.outputs, found))
        return {name: nearest[name] for name in names}

    def compute(self, names: Iterable[str], inputs: dict[Any, Any]) -> dict[str, Array]:
        """Runs a copy of the model that has these values as outputs. Only tensors are returned."""
        onnx, graph = onnx_files.library(), self._proto.graph
        present = {each.name for each in graph.output}
        graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in present
        )
        model = self._model._on(self._model._runner.with_graph(self._proto.SerializeToString(), self._folder))
        results = calls.call(model, inputs)
        return {
            each.name: as_array(each.name, results[each.name])
            for each in model.outputs
            if each.dtype and results[each.name] is not None
        }
