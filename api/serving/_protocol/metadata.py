"""A model's inputs and outputs, in the protocol's words."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorway._files import onnx_files
from tensorway.core.errors import TensorwayError, UnsupportedError, located
from tensorway.core.models.runtime import ValueInfo
from tensorway.serving._protocol import elements as _elements
from tensorway.serving._protocol.encoding import text

if TYPE_CHECKING:
    from tensorway._model import Model

_PLATFORMS = {"ort": "onnx_onnxv1"}
_CLASS_SCORES = ("seq(map(int64,tensor(float)))", "seq(map(string,tensor(float)))")


def _scalars(model: Model) -> set[str]:
    """The values of rank 0. ONNX Runtime 1.32 reports an unknown rank as 0 too, so the file must tell."""
    names = {each.name for each in (*model.inputs, *model.outputs) if each.shape == ()}
    if not names or model.runtime != "ort":
        return names
    source = model._runner.onnx_source()
    with suppress(Exception):  # no onnx package, or an .ort file: the runtime takes any rank for these
        graph = onnx_files.read_model(source if isinstance(source, bytes) else Path(source or "")).graph
        return {
            each.name for each in map(onnx_files.describe, (*graph.input, *graph.output)) if each.shape == ()
        }
    return set()


def _described(value: ValueInfo, is_scalar: bool, is_output: bool) -> dict[str, Any]:
    if is_output and value.type in _CLASS_SCORES:
        return {"name": value.name, "datatype": "FP32", "shape": [-1, -1]}
    try:
        if value.dtype is None and not _elements.is_string(value):
            raise UnsupportedError("the protocol carries only tensors of a declared dtype")
        datatype = _elements.datatype(value.dtype)
    except TensorwayError as error:
        raise located(error, f"cannot describe {value}") from None
    # The protocol has no word for an unknown rank, and one free axis is the nearest.
    lengths = () if is_scalar else value.shape or (None,)
    shape = [length if isinstance(length, int) else -1 for length in lengths]
    return {"name": value.name, "datatype": datatype, "shape": shape}


def model_metadata(model: Model, name: str) -> dict[str, Any]:
    """The JSON object for a model's metadata route. Raises if the protocol cannot carry its values."""
    scalars = _scalars(model)
    return {
        "name": text(name, "name"),
        "platform": _PLATFORMS.get(model.runtime, model.runtime),
        "inputs": [_described(each, each.name in scalars, False) for each in model.inputs],
        "outputs": [_described(each, each.name in scalars, True) for each in model.outputs],
    }
