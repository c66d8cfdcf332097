"""An ONNX model's graph, and runs of it that read or replace the values inside."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tensorway._compare import calls, runners
from tensorway._compare.difference import Array, as_array
from tensorway._compare.topology import Node, Topology
from tensorway._files import onnx_files
from tensorway._files.contents import Entry
from tensorway._model import Model
from tensorway.core.types import dtypes

_SCOPES = "pkg.torch.onnx.name_scopes"
_WEIGHT = re.compile(r"(.+)\.(weight|bias)(_Transposed)?(_quantized|_DequantizeLinear_Output|_Q\d)?")

Run = Callable[[Mapping[str, Array], bool], tuple[dict[str, Array], dict[str, Array]]]
"""Runs a model with some values replaced. It gives the outputs and, if asked, what the replaced ones were."""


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


def _module(node: Any, scopes: list[str] | None) -> str | None:
    """A weight's name tells where a quantizer dropped the marks, or a folded batch norm left its own."""
    is_folded = node.op_type in ("Conv", "ConvTranspose", "Gemm") and any(
        each.key == _SCOPES and "batch_norm" in each.value.rpartition(",")[2] for each in node.metadata_props
    )
    if not scopes or is_folded:
        for found in filter(None, map(_WEIGHT.fullmatch, node.input)):
            return found[1]
    return scopes[-1] if scopes else None


def _node(node: Any, modules: Collection[str]) -> Node:
    inner = [name for graph in onnx_files.subgraphs(node) for each in graph.node for name in each.input]
    scopes = _scopes(node, modules)
    return Node(
        node.name,
        node.op_type,
        [*node.input, *inner],
        [name for name in node.output if name],
        scopes,
        _module(node, scopes),
        {each.name: each.i for each in node.attribute if each.type == each.INT},
    )


class Graph(Topology[Node]):
    def __init__(self, model: Model, source: str | bytes, modules: Collection[str] = ()) -> None:
        self._model = model
        self._proto = onnx_files.read_model(source if isinstance(source, bytes) else Path(source))
        graph = self._proto.graph
        self._folder = (
            None if isinstance(source, bytes) else onnx_files.anchor_external_data(graph, Path(source))
        )
        self.weight_types = {each.name: each.data_type for each in graph.initializer}
        """The ONNX element type of each initializer."""
        super().__init__(
            [_node(each, modules) for each in graph.node],
            [each.name for each in graph.input if each.name not in self.weight_types],
            [each.name for each in graph.output],
        )

    @cached_property
    def _stored(self) -> Mapping[str, Entry]:
        return onnx_files.initializers(self._proto, Path(self._folder or "", "model")).entries

    def value(self, name: str, computed: Mapping[str, Array]) -> Array:
        """An initializer, or a value that `compute` gave."""
        return computed[name] if name in computed else as_array(name, self._stored[name].read())

    def load(self, names: Iterable[str] = (), proto: Any = None) -> Model:
        """A copy of the model that also has these values as outputs."""
        proto = self._proto if proto is None else proto
        outputs, count = proto.graph.output, len(self.outputs)
        wanted = (name for name in dict.fromkeys(names) if name not in self.outputs)
        outputs.extend(onnx_files.library().ValueInfoProto(name=name) for name in wanted)
        serialized = proto.SerializeToString()
        del outputs[count:]
        return runners.with_graph(self._model, serialized, self._folder)

    def compute(
        self, names: Iterable[str], inputs: dict[Any, Any], rounded: Collection[str] = ()
    ) -> dict[str, Array]:
        """The outputs, and those of these values that are tensors and not initializers.

        `rounded` are those that come from a QuantizeLinear and DequantizeLinear pair.
        """
        read = {f"{name} (read)" if name in rounded else name: name for name in names}
        proto = self._rounding_twice(rounded) if rounded else None
        model = self.load((name for name in read if name not in self.weight_types), proto)
        found = _tensors(model, calls.call(model, inputs))
        return {read.get(name, name): value for name, value in found.items()}

    def _rounding_twice(self, names: Collection[str]) -> Any:
        """A copy in which each value is read between its own pair and a second one, which changes nothing.

        ONNX Runtime 1.32 uses no integer kernel beside an int8 pair that has one more reader, and the fault
        may be that kernel's: it saturates on CPUs without VNNI. Max keeps the two pairs from being merged.
        """
        helper, proto = onnx_files.library().helper, copy.deepcopy(self._proto)
        makers = {name: node for node in proto.graph.node for name in node.output}
        nodes = []
        for node in proto.graph.node:
            nodes.append(node)
            if node.output and (name := node.output[0]) in names:
                pair = [copy.deepcopy(makers[node.input[0]]), copy.deepcopy(node)]
                node.output[0], pair[0].input[0] = f"{name} (own)", f"{name} (read)"
                pair[0].output[0] = pair[1].input[0] = f"{name} (again)"
                pair[0].name = pair[1].name = ""
                nodes += [helper.make_node("Max", node.output, pair[0].input[:1]), *pair]
        del proto.graph.node[:]
        proto.graph.node.extend(nodes)
        return proto

    def replacing(self, examples: Mapping[str, Array], inputs: dict[Any, Any]) -> Run:
        """One copy of the model serves every run: a switch after each value lets an input take its place."""
        helper, proto = onnx_files.library().helper, copy.deepcopy(self._proto)
        nodes, idle = [], calls.fresh(inputs, self._model.device)
        for node in proto.graph.node:
            nodes.append(node)
            for at, name in enumerate(node.output):
                if name in examples:
                    example, (own, switch, given) = examples[name], _switch_names(name)
                    node.output[at] = own
                    nodes.append(helper.make_node("Where", [switch, given, own], [name]))
                    for label, value in (
                        (switch, np.array(False)),
                        (given, np.zeros((1,) * example.ndim, example.dtype)),
                    ):
                        element = dtypes.dtype(value.dtype).onnx
                        proto.graph.input.append(
                            helper.make_tensor_value_info(label, element, [None] * value.ndim)
                        )
                        idle[label] = value
        del proto.graph.node[:]
        proto.graph.node.extend(nodes)
        model = self.load((_switch_names(name)[0] for name in examples), proto)

        def run(replacements: Mapping[str, Array], reads: bool) -> tuple[dict[str, Array], dict[str, Array]]:
            feeds, owns = dict(idle), {}
            for name, value in replacements.items():
                owns[name], switch, given = _switch_names(name)
                feeds |= {switch: np.array(True), given: value}
            wanted = [*self.outputs, *(owns.values() if reads else ())]
            found = _tensors(model, dict(model.run(feeds, wanted, returns="tensorway").items()))
            return found, {name: found.pop(own) for name, own in owns.items() if reads}

        return run


def _switch_names(name: str) -> tuple[str, str, str]:
    return f"{name} (own)", f"{name} (switch)", f"{name} (given)"


def _tensors(model: Model, results: Mapping[str, Any]) -> dict[str, Array]:
    return {
        each.name: as_array(each.name, results[each.name])
        for each in model.outputs
        if each.dtype and results.get(each.name) is not None
    }
