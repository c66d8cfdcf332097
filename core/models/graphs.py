"""Two optional parts of a Runner: showing its layers to `compare`, and exporting itself."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tensorway.core.errors import UnsupportedError
from tensorway.core.models.trace import Trace

Other = TypeVar("Other")


@dataclass(slots=True)
class Activation:
    """A tensor that a model's modules returned, as it was at that moment."""

    name: str
    """The innermost module's path, with "#2" for its second call and "[1]" for its second result."""
    scopes: list[str]
    """The path of each module that returned it, innermost first."""
    value: Any
    source: int | None
    """The position of the activation that the module took, if it took just one tensor and has no parts."""
    has_weights: bool


Axes = Mapping[int, str]
"""The dynamic axes of one input, and their names."""


class ReadingLayers(Generic[Other]):
    def recording(self, activations: Any) -> Other | None:
        """A runner that also adds what each module returns to a Recording, if the model has modules."""
        return None

    def plainly(self) -> AbstractContextManager[None]:
        """Turns off the framework's shortcuts that change results, for a comparison."""
        return nullcontext()

    def onnx_source(self) -> str | bytes | None:
        """The path or the bytes of the ONNX model that it runs, if it runs one."""
        return None

    def with_graph(self, model: bytes, data_folder: str | None) -> Other:
        """A runner with the same settings for an edited copy of `onnx_source`."""
        raise NotImplementedError


class Exporting:
    def export_onnx(
        self,
        feeds: dict[Any, Any],
        inputs: Mapping[str, tuple[Any, Axes]],
        outputs: Mapping[str, Axes],
        opset: int | None,
        path: str,
    ) -> Trace:
        """Writes the model as ONNX. `inputs` names each tensor in `feeds`, in order."""
        raise UnsupportedError("only a PyTorch module or program can be exported to ONNX")
