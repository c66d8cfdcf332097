"""Keeps OpenVINO from computing in fewer bits than the model asks for, or refuses what it would spoil."""

from collections.abc import Iterator, Mapping
from typing import Any

import openvino as ov

from tensorway import ArgumentError, ModelError
from tensorway.adapters.openvino import integers

_MODE, _PRECISION = "EXECUTION_MODE_HINT", "INFERENCE_PRECISION_HINT"
# OpenVINO 2026.5 defaults to bfloat16 where the CPU has it, to 8-bit activations beside compressed weights,
# and to an 8-bit attention cache. The mode ends all three, but an IR file can bring back the last two.
_EXACT = {_MODE: "ACCURACY", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "KV_CACHE_PRECISION": "f32"}

_CASTS = ("Convert", "ConvertLike")


def settings(options: Mapping[str, Any]) -> dict[str, Any]:
    mode = str(options.get(_MODE, "ACCURACY"))
    return _EXACT | dict(options) if mode.endswith("ACCURACY") else dict(options)


def check_graph(model: Any, options: Mapping[str, Any]) -> None:
    for node in _nodes(model):
        kind = node.get_type_name()
        if kind == "Constant":
            integers.check_constant(node)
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
