"""Reads a quantized ONNX graph as the float graph that it stands for.

It knows three forms. QDQ wraps float operators in QuantizeLinear and DequantizeLinear, QOperator has
operators on integers, and dynamic quantization scales an integer product back to float.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tensorway._compare.difference import Array
from tensorway._compare.graph import Graph
from tensorway._compare.topology import Node, Topology

ACTIVATIONS = ("Relu", "Clip")
"""A quantizer drops these, as rounding to their range does their work."""

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_CONVERSIONS = (_QUANTIZE, _DEQUANTIZE, "DynamicQuantizeLinear")
_ONE, _TWO = ((0, 1, 2),), ((0, 1, 2), (3, 4, 5))
_Positions = tuple[tuple[int, ...], ...]
# The float operator, and the position of each of its operands, with that of its scale and zero point.
_OPERATORS: dict[str, tuple[str, _Positions]] = {
    "QLinearConv": ("Conv", _TWO),
    "QLinearMatMul": ("MatMul", _TWO),
    "QGemm": ("Gemm", _TWO),
    "QLinearAdd": ("Add", _TWO),
    "QLinearMul": ("Mul", _TWO),
    "QLinearSigmoid": ("Sigmoid", _ONE),
    "QLinearLeakyRelu": ("LeakyRelu", _ONE),
    "QLinearSoftmax": ("Softmax", _ONE),
    "QLinearAveragePool": ("AveragePool", _ONE),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", _ONE),
    "QLinearWhere": ("Where", ((0,), (1, 2, 3), (4, 5, 6))),
    "QLinearConcat": ("Concat", ()),  # any number of them
    "ConvInteger": ("Conv", ((0,), (1,))),  # the scales come after it
    "MatMulInteger": ("MatMul", ((0,), (1,))),
    "DynamicQuantizeMatMul": ("MatMul", ((0,), (1, 2, 3))),
    "MatMulIntegerToFloat": ("MatMul", ((0, 2, 4), (1, 3, 5))),
    "MatMulNBits": ("MatMul", ((0,), (1, 2, 3))),
    "QAttention": ("Attention", ((0, 3, 6), (1, 4, 7))),
    "DynamicQuantizeLSTM": ("LSTM", ((0,), (1, 8, 9), (2, 10, 11))),
}
_RESHAPES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Dropout")
_MOVERS = (*_RESHAPES, "MaxPool", "Slice", "Split", "Gather", "Resize", "Pad")
"""They work on integers as they are, and keep their first input's scale."""


def is_quantized(graph: Graph) -> bool:
    return any(node.operator in _OPERATORS or node.operator in _CONVERSIONS for node in graph.nodes)


@dataclass(frozen=True, slots=True)
class _Scaling:
    scale: str
    zero: str
    """Empty if there is none."""
    axis: int
    node: Node

    def apply(self, stored: Array, scale: Array, zero: Array | None) -> Array:
        settings = self.node.integers
        if self.node.operator == "MatMulNBits":
            return _from_blocks(stored, scale, zero, settings)

        def spread(factor: Array) -> Array:
            factor = factor.astype(np.float32)
            if factor.size == 1:
                return factor.reshape(())
            if block := settings.get("block_size"):
                return factor.take(np.arange(stored.shape[self.axis]) // block, self.axis)
            if factor.ndim > 1:  # one row for each direction of an LSTM
                return factor[:, None]
            return factor.reshape((-1,) + (1,) * (stored.ndim - 1 - self.axis % stored.ndim))

        return np.asarray((stored.astype(np.float32) - (0 if zero is None else spread(zero))) * spread(scale))


def _from_blocks(stored: Array, scale: Array, zero: Array | None, settings: Mapping[str, int]) -> Array:
    """MatMulNBits packs each column of its matrix in blocks, lowest bits first."""
    bits, columns = settings.get("bits", 4), settings["N"]

    def unpacked(packed: Array) -> Array:
        fields = packed.reshape(columns, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return np.asarray((fields & (2**bits - 1)).reshape(columns, -1))

    block = np.arange(settings["K"]) // settings["block_size"]
    middle = (
        2 ** (bits - 1)
        if zero is None
        else (unpacked(zero) if zero.dtype == np.uint8 else zero.reshape(columns, -1))[:, block]
    )
    values = unpacked(stored)[:, : block.size].astype(np.float32) - middle
    return np.asarray(values * scale.reshape(columns, -1)[:, block]).T


@dataclass(slots=True, eq=False)
class Step(Node):
    """A node of the float graph. Its inputs and outputs have the names that they had there."""

    operands: list[str] = field(default_factory=list)
    """The tensors that hold its inputs in the quantized graph."""
    merged: list[str] = field(default_factory=list)
    """The names of the activations that it took in."""


class Quantized(Topology[Step]):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._scalings: dict[str, _Scaling] = {}
        """How each tensor of integers is read."""
        for node in reversed(graph.nodes):
            for name, scaling in self._scalings_at(node):
                self._scalings.setdefault(name, scaling)
        self._is_static = any(
            node.operator == _QUANTIZE and node.inputs[0] in graph.variables for node in graph.nodes
        )
        self._holders: dict[str, str] = {}
        """For each value, the tensor that holds it as the next layers get it."""
        super().__init__(_needed(list(self._steps()), graph.outputs), graph.inputs, graph.outputs)

    def _scalings_at(self, node: Node) -> Iterator[tuple[str, _Scaling]]:
        inputs = [*node.inputs, *[""] * 12]  # optional ones may be left off
        axis = 0 if "Conv" in node.operator or node.integers.get("transB") else -1
        if node.operator == _DEQUANTIZE:
            yield inputs[0], _Scaling(inputs[1], inputs[2], node.integers.get("axis", 1), node)
        elif len(chain := self._rescaling(node)) > 1:
            scales = self.graph.makers.get(chain[2].inputs[1])
            if scales and scales.operator == "Mul":
                yield from (
                    (inputs[at], _Scaling(scales.inputs[at], inputs[at + 2], axis, node)) for at in (0, 1)
                )
        elif node.operator in _OPERATORS:
            for data, scale, zero in (each for each in _positions(node) if len(each) == 3):
                yield inputs[data], _Scaling(inputs[scale], inputs[zero], axis, node)
        elif node.operator in _MOVERS:
            yield from ((inputs[0], self._scalings[name]) for name in node.outputs if name in self._scalings)

    def _rescaling(self, node: Node) -> list[Node]:
        """The node and, after an integer product, those that cast it, scale it and add its bias."""
        chain = [node]
        for operator in ("Cast", "Mul", "Add") if node.operator.endswith("Integer") else ():
            last = chain[-1].outputs[0]
            after = self.graph.only_user(last, operator)
            if after and (operator != "Add" or last.endswith(("quant_scaled_output", "_MatMul"))):
                chain.append(after)
            else:
                break
        return chain if len(chain) > 2 else [node]

    def _holder(self, name: str) -> str:
        """Follows a value through the rounding that all its users see."""
        while name not in self.graph.outputs:
            users = self.graph.users(name)
            if users and all(each.operator == _QUANTIZE for each in users):
                users = self.graph.users(users[0].outputs[0])
            after = next((each for each in users if each.operator == _DEQUANTIZE), None)
            if after is None:
                break
            name = after.outputs[0]
        return name

    def _is_rounded(self, name: str) -> bool:
        return name in self._scalings or self._holder(name) != name

    def _activation_after(self, node: Node) -> Node | None:
        """One that stayed in the graph counts as fused too: the value before it may have its range."""
        if len(node.outputs) != 1:
            return None
        after = self.graph.only_user(self._holder(node.outputs[0]), *ACTIVATIONS)
        is_rounded = after and any(self._is_rounded(each.outputs[0]) for each in (node, after))
        return after if is_rounded and node.operator not in (*ACTIVATIONS, "Constant") else None

    def _steps(self) -> Iterator[Step]:
        origins: dict[str, str] = {}
        done: set[Node] = set()
        for node in self.graph.nodes:
            if node.operator in _CONVERSIONS:
                origins[node.outputs[0]] = origins.get(node.inputs[0], node.inputs[0])
            if node.operator in _CONVERSIONS or node in done:
                continue
            chain = self._rescaling(node)
            activation = self._activation_after(chain[-1])
            chain += [activation] if activation else []
            done.update(chain)
            for name in chain[-1].outputs:
                holder = self._holder(name)
                origins[name] = holder if holder in self.graph.outputs else self._float_name(name)
                self._holders[origins[name]] = holder
            operator, name, operands = node.operator, node.name, node.inputs
            if operator in _OPERATORS:
                operator, name = _OPERATORS[operator][0], re.sub(r"_(quant|Q\d)$", "", name)
                operands = [node.inputs[each[0]] for each in _positions(node)]
            yield Step(
                name,
                operator,
                [origins.get(each, each) for each in operands],
                [origins[each] for each in chain[-1].outputs],
                node.scopes,
                node.module,
                node.integers,
                operands,
                [activation.name] if activation else [],
            )

    def _float_name(self, name: str) -> str:
        return name.removesuffix("_quantized") if self._is_rounded(name) else name

    def weights(self, step: Step) -> dict[int, str]:
        """Its quantized weights by position, but for a bias, which is kept in 32 bits."""
        found = {}
        for at, name in enumerate(step.operands):
            maker = self.graph.makers.get(name)
            stored = maker.inputs[0] if maker and maker.operator == _DEQUANTIZE else name
            is_bias = at == 2 and step.operator in ("Conv", "ConvTranspose", "Gemm")
            is_stored = stored in self.graph.weight_types or stored != name
            if stored in self._scalings and is_stored and stored not in self.graph.variables and not is_bias:
                found[at] = stored
        return found

    def compute(self, inputs: dict[object, object]) -> dict[str, Array]:
        """Runs the model, for `read` and `values`."""
        weights = (name for step in self.nodes for name in self.weights(step).values())
        names = [*(self._holders[name] for name in self.makers), *weights]
        scalings = (self._scalings[name] for name in names if name in self._scalings)
        factors = [name for each in scalings for name in (each.scale, each.zero) if name]
        return self.graph.compute([*names, *factors], inputs, set(filter(self._ends_a_pair, names)))

    def _ends_a_pair(self, name: str) -> bool:
        last = self.graph.makers.get(name)
        if last is None or last.operator != _DEQUANTIZE or name in self.outputs:
            return False
        first = self.graph.makers.get(last.inputs[0])
        # A pair whose two halves disagree would not leave the value as it is.
        return first is not None and first.operator == _QUANTIZE and first.inputs[1:] == last.inputs[1:]

    def read(self, name: str, computed: Mapping[str, Array]) -> Array:
        """What a tensor of the quantized graph stands for."""
        stored, scaling = self.graph.value(name, computed), self._scalings.get(name)
        if scaling is None:
            return stored
        zero = self.graph.value(scaling.zero, computed) if scaling.zero else None
        return scaling.apply(stored, self.graph.value(scaling.scale, computed), zero)

    def values(self, computed: Mapping[str, Array]) -> dict[str, Array]:
        holders = {name: self._holders[name] for name in self.makers}
        return {name: self.read(holder, computed) for name, holder in holders.items() if holder in computed}

    def to_exclude(self, steps: Iterable[Step]) -> tuple[str, ...]:
        """The nodes that the quantizer must leave alone for these to run in float.

        Static quantization rounds a value if any node that touches it is quantized. And ONNX Runtime 1.32
        quantizes, as it loads, a float Conv or Gemm whose input and result are both rounded. It first moves
        the rounding across reshapes, and folds activations and biases into their layers.
        """
        found = dict.fromkeys(steps)
        taken = (name for step in found for name in step.inputs if name in self.inputs)
        values = [*taken, *(name for step in found for name in step.outputs)] if self._is_static else []
        for name in values:
            for user in self.users(name) if self._is_numeric(name) else ():
                if user not in found:
                    found[user] = None
                    values += user.outputs if self._is_folded(user) else ()
        return tuple(name for step in found for name in (step.name, *step.merged) if name)

    def _is_numeric(self, name: str) -> bool:
        """Not indices or a mask that the model is given."""
        return name not in self.inputs or any(each.operator == _QUANTIZE for each in self.graph.users(name))

    def _is_folded(self, step: Step) -> bool:
        if step.operator in ("Add", "Mul"):
            return not self.variables.issuperset(step.inputs)
        return step.operator in _MOVERS or step.operator in (*ACTIVATIONS, "BatchNormalization")

    def with_scopes(self, scopes: Mapping[Step, list[str]]) -> Topology[Step]:
        steps = [replace(each, scopes=scopes.get(each, each.scopes)) for each in self.nodes]
        return Topology(steps, self.inputs, self.outputs)


def _positions(node: Node) -> _Positions:
    return _OPERATORS[node.operator][1] or tuple((at, at + 1, at + 2) for at in range(2, len(node.inputs), 3))


def _needed(steps: list[Step], outputs: Collection[str]) -> list[Step]:
    """Without those that only work out scales."""
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.outputs):
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]
