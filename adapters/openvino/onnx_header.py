"""What an ONNX model declares. OpenVINO 2026.5 drops the names of dimensions, and merges those of values."""

from dataclasses import dataclass
from typing import Any

from tensorway import MissingFrameworkError


@dataclass(frozen=True, slots=True)
class Declared:
    name: str
    element: int
    """ONNX's number for the dtype, or 0."""
    shape: tuple[int | str | None, ...] | None


class Header:
    """Raises ValueError unless the data is a whole ONNX model whose inputs and outputs are tensors."""

    def __init__(self, data: bytes) -> None:
        try:
            import onnx
        except ImportError as error:
            raise MissingFrameworkError(
                f"running ONNX on OpenVINO needs onnx ({error}). Install the extra: tensorway[openvino]."
            ) from error
        try:
            model = onnx.load_model_from_string(data)
        except Exception as error:
            raise ValueError(f"it is truncated or damaged ({error})") from error
        if not model.HasField("graph"):
            raise ValueError("it is truncated or damaged: it has no graph")
        weights = {each.name for each in model.graph.initializer}
        self.inputs = [_declared(each) for each in model.graph.input if each.name not in weights]
        self.outputs = [_declared(each) for each in model.graph.output]


def _declared(value: Any) -> Declared:
    if value.type.WhichOneof("value") not in (None, "tensor_type"):
        raise ValueError(f"{value.name!r} is a sequence, map, optional or sparse tensor. Use runtime='ort'.")
    tensor = value.type.tensor_type
    lengths = (each.dim_value if each.HasField("dim_value") else each.dim_param for each in tensor.shape.dim)
    shape = tuple(lengths) if tensor.HasField("shape") else None
    return Declared(value.name, tensor.elem_type, shape)
