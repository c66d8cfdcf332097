"""Refuses the integers that OpenVINO 2026.5 would spoil on the CPU, where no property changes that.

It holds every wide integer as int32, and takes integers through float32 in most operations.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import openvino as ov

import tensorway as tw
from tensorway import DType, InputError, ModelError

_WIDE = {tw.int32, tw.int64, tw.uint32, tw.uint64}
_OPEN_END = 2**63 - 2  # how exporters write "to the end", which survives as int32's limit
_SLICES = ("Slice", "StridedSlice")
# Those that move integers, or were seen to compute on them exactly.
_EXACT = {
    *("Result", "Convert", "ConvertLike", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose"),
    *("Concat", "Split", "VariadicSplit", *_SLICES, "Gather", "GatherND", "GatherElements", "Broadcast"),
    *("Tile", "Pad", "Select", "Add", "Subtract", "Multiply", "Negative", "BitwiseAnd"),
    *("Equal", "NotEqual", "Less", "Greater"),
}


class Limit(NamedTuple):
    low: int
    high: int
    cause: str

    def passed_by(self, values: np.ndarray[Any, Any]) -> int | None:
        low, high = (int(values.min()), int(values.max())) if values.size else (0, 0)
        return high if high > self.high else low if low < self.low else None


_INT32 = Limit(-(2**31), 2**31 - 1, "OpenVINO computes integers as int32, which cannot")


def _limit(node: Any) -> Limit:
    """For the values of a parameter or a constant, by the operations that they reach as integers."""
    pending, seen = [node], set()
    while pending:
        ports = [each for each in pending.pop().outputs() if each.get_element_type().is_integral_number()]
        for user in (user for port in ports for user in port.get_target_inputs()):
            reached = user.get_node()
            kind = reached.get_type_name()
            if kind == "ShapeOf" or (kind in (*_SLICES, "Gather") and user.get_index()):
                continue  # the values go no further
            if kind not in _EXACT:
                return Limit(-(2**24), 2**24, f"OpenVINO may take it through float32 in {kind}, which cannot")
            if reached.get_instance_id() not in seen:
                seen.add(reached.get_instance_id())
                pending.append(reached)
    return _INT32


def input_limits(inputs: Iterable[tuple[str, int, DType]], model: Any = None) -> dict[str, Limit]:
    """By name, from each input's name, index and dtype. A compiled model has no graph to show."""
    limits = {
        name: (_INT32 if model is None else _limit(model.get_parameters()[slot]), dtype)
        for name, slot, dtype in inputs
        if dtype in _WIDE
    }
    return {name: limit for name, (limit, dtype) in limits.items() if (limit, dtype) != (_INT32, tw.int32)}


def check_input(name: str, array: np.ndarray[Any, Any], limit: Limit) -> None:
    if (value := limit.passed_by(array)) is not None:
        raise InputError(f"input {name!r} holds {value}, but {limit.cause}. Use runtime='ort'.")


def check_constant(node: Any) -> None:
    wide = (ov.Type.i32, ov.Type.i64, ov.Type.u32, ov.Type.u64)
    if node.get_element_type() not in wide or not node.get_byte_size():
        return
    values = node.data.reshape(-1)
    if values.min() >= -(2**24) and values.max() <= 2**24:
        return
    if values.dtype.kind == "i":  # a type's own limits stand for "none"
        end = min(_OPEN_END, np.iinfo(values.dtype).max)
        values = values[(values > -end) & (values < end)]
    users = node.output(0).get_target_inputs()
    if all(user.get_index() and user.get_node().get_type_name() in _SLICES for user in users):
        return
    limit = _limit(node)
    if (value := limit.passed_by(values)) is not None:
        raise ModelError(
            f"the constant {node.friendly_name!r} holds {value}, but {limit.cause}. Use runtime='ort'."
        )
