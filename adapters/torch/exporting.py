"""Calls PyTorch's ONNX exporter."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tensorway.core import registry
from tensorway.core.errors import ExportError, gist
from tensorway.core.runtime import Axes


@contextmanager
def _without_noise() -> Iterator[None]:
    """Hides what PyTorch 2.13 says on every export, and that no caller can act on."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")

    def matters(record: logging.LogRecord) -> bool:
        return "torchvision is not installed" not in record.getMessage()

    logger.addFilter(matters)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*LeafSpec.*")
            warnings.filterwarnings("ignore", r"# The axis name: (\w+) will not be used.*axis: \1\.")
            yield
    finally:
        logger.removeFilter(matters)


def export(
    model: Any,
    arguments: list[Any],
    keywords: dict[str, Any],
    inputs: Mapping[str, tuple[Any, Axes]],
    outputs: Sequence[str],
    opset: int | None,
    path: str,
) -> None:
    registry.require("onnxscript", "exporting to ONNX", "export")
    try:
        with _without_noise():
            program = torch.onnx.export(
                model,
                tuple(arguments),
                kwargs=keywords,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=_dynamic_shapes(model, arguments, keywords, inputs),
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:  # the outer errors only say which step failed
            cause = cause.__cause__
        raise ExportError(
            f"PyTorch cannot export the model: {type(cause).__name__}: {gist(cause)}"
        ) from error
    assert program is not None
    # PyTorch 2.13 only logs a failed conversion, and keeps its own opset.
    if opset is not None and (written := program.model.opset_imports[""]) != opset:
        raise ExportError(f"PyTorch cannot convert the model to opset {opset}. It can write opset {written}.")
    program.save(path)


def _dynamic_shapes(
    model: Any, arguments: list[Any], keywords: dict[str, Any], inputs: Mapping[str, tuple[Any, Axes]]
) -> Any:
    if not any(axes for _, axes in inputs.values()):
        return None
    if not isinstance(model, torch.nn.Module):
        raise ValueError("a program's dynamic axes were fixed when it was made. Leave dynamic_axes out.")
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor, axes in inputs.values():
        shapes[tensor] = dict(axes)
    return shapes.dynamic_shapes(model, tuple(arguments), keywords)
