"""All that a comparison needs of a Model beyond its public members."""

from __future__ import annotations

from typing import Any

from tensorway._model import Model
from tensorway.core.backends.neutral import TENSORS
from tensorway.core.models.recording import Recording


def bind(model: Model, arguments: tuple[Any, ...]) -> dict[Any, Any]:
    return model._signature.bind(arguments, {})


def check_names(model: Model, values: dict[Any, Any]) -> None:
    model._signature.check_names(values)


def call(model: Model, values: dict[Any, Any]) -> dict[str, Any]:
    with model._runner.plainly():
        return dict(model._call(TENSORS, (), values).items())


def recording(model: Model, into: Recording) -> Model | None:
    """The model, recording what its modules return. None if it is not made of modules."""
    runner = model._runner.recording(into)
    return None if runner is None else model._on(runner)


def onnx_source(model: Model) -> str | bytes | None:
    return model._runner.onnx_source()


def with_graph(model: Model, graph: bytes, data_folder: str | None) -> Model:
    """An edited copy of its ONNX source, with the same settings."""
    return model._on(model._runner.with_graph(graph, data_folder))
