"""Keeps OpenVINO from computing in fewer bits than the model asks for, or refuses what it would spoil."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import openvino as ov

from tensorway.core import dtypes
from tensorway.core.errors import ArgumentError, InputError, ModelError

_MODE, _PRECISION = "EXECUTION_MODE_HINT", "INFERENCE_PRECISION_HINT"
# OpenVINO 2026.5 defaults to bfloat16 where the CPU has it, to 8-bit activations beside compressed weights,
# and to an 8-bit attention cache. The mode ends all three, but an IR file can bring back the last two.
_EXACT = {_MODE: "ACCURACY", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "KV_CACHE_PRECISION": "f32"}

NARROWED = frozenset({dtypes.int64, dtypes.uint64, dtypes.uint32})
"""OpenVINO 2026.5 computes these as int32 on the CPU, and no property changes that."""
_LOWEST, _HIGHEST = -(2**31), 2**31 - 1
_OPEN_END = 2**63 - 2  # how exporters write "to the end", which survives as int32's limit
_SLICES = ("Slice", "StridedSlice")
_CASTS = ("Convert", "ConvertLike")


def settings(options: Mapping[str, Any]) -> dict[str, Any]:
    mode = str(options.get(_MODE, "ACCURACY"))
    return _EXACT | dict(options) if mode.endswith("ACCURACY") else dict(options)


def check_graph(model: Any, options: Mapping[str, Any]) -> None:
    for node in _nodes(model):
        kind = node.get_type_name()
        if kind == "Constant":
            _check_constant(node)
        elif kind != "Parameter" and _PRECISION not in options:
            ports = node.outputs() if kind in _CASTS else [*node.inputs(), *node.outputs()]
            if any(port.get_element_type() == ov.Type.f64 for port in ports):
                raise _float64_error(f"{kind} {node.friendly_name!r}")


def check_compiled(compiled: Any, options: Mapping[str, Any]) -> None:
    """Its settings are fixed, so the one option that it takes confirms the precision."""
    if others := sorted(options.keys() - {_PRECISION}):
        raise ArgumentError(f"{', '.join(others)} cannot be applied to a model that is already compiled")
    used = _compiled_precision(compiled)
    if _PRECISION in options:
        asked = options[_PRECISION]
        if (asked.get_type_name() if isinstance(asked, ov.Type) else asked) != used:
            raise ArgumentError(f"the model is already compiled for {used}, not {asked}")
    elif used != "f32":
        raise ModelError(
            f"the model was compiled to compute in {used}, which OpenVINO picks unasked on some CPUs. Pass "
            f"the ov.Model, or compile it with {{{_MODE!r}: 'ACCURACY'}}, or accept {used} with "
            f"options={{{_PRECISION!r}: {used!r}}}."
        )
    elif any(port.element_type == ov.Type.f64 for port in [*compiled.inputs, *compiled.outputs]):
        raise _float64_error("an input or output")


def check_integers(name: str, array: np.ndarray[Any, Any]) -> None:
    if array.size and (value := _beyond_int32(array)) is not None:
        raise InputError(
            f"input {name!r} holds {value}, but OpenVINO computes {array.dtype} as int32, which cannot. "
            "Use runtime='ort'."
        )


def _beyond_int32(array: np.ndarray[Any, Any]) -> int | None:
    low, high = int(array.min()), int(array.max())
    return high if high > _HIGHEST else low if low < _LOWEST else None


def _check_constant(node: Any) -> None:
    if node.get_element_type() not in (ov.Type.i64, ov.Type.u64, ov.Type.u32) or not node.get_byte_size():
        return
    values = node.data.reshape(-1)
    if _beyond_int32(values) is None:
        return
    if values.dtype == np.int64:
        values = values[(values > -_OPEN_END) & (values < _OPEN_END)]
    bounds = all(
        user.get_index() and user.get_node().get_type_name() in _SLICES
        for user in node.output(0).get_target_inputs()
    )
    if not bounds and values.size and (value := _beyond_int32(values)) is not None:
        raise ModelError(
            f"the constant {node.friendly_name!r} holds {value}, but OpenVINO computes {values.dtype} as "
            "int32, which cannot. Use runtime='ort'."
        )


def _float64_error(place: str) -> ModelError:
    return ModelError(
        f"the model uses float64 in {place}, which OpenVINO computes as float32. Use runtime='ort', or "
        f"accept that with options={{{_PRECISION!r}: 'f32'}}."
    )


def _compiled_precision(compiled: Any) -> str:
    if _PRECISION in compiled.get_property("SUPPORTED_PROPERTIES"):
        element = compiled.get_property(_PRECISION)
    else:  # AUTO and HETERO keep those of the device that they chose
        element = compiled.get_property("DEVICE_PROPERTIES")["CPU"][_PRECISION]
    return "f32" if element.is_dynamic() else str(element.get_type_name())


def _nodes(model: Any) -> Iterator[Any]:
    for node in model.get_ops():
        yield node
        if isinstance(node, ov.op.if_op):
            yield from _nodes(node.get_then_body())
            yield from _nodes(node.get_else_body())
        elif isinstance(node, ov.op.loop | ov.op.tensor_iterator):
            yield from _nodes(node.get_function())
