"""All that a comparison needs of a Model beyond its public members."""

from __future__ import annotations

from typing import Any

from tensorway._model import Model, sources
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
    """A path is absolute where the Model read it, as the current folder may have changed since."""
    source, origin = model._runner.onnx_source(), model._origin
    return origin.path if isinstance(source, str) and isinstance(origin, sources.File) else source


def is_rewritten(model: Model) -> bool:
    """Whether the file that the Model read has changed or gone since."""
    origin = model._origin
    return isinstance(origin, sources.File) and sources.origin_of(origin.path, model._runner) != origin


def with_graph(model: Model, graph: bytes, data_folder: str | None) -> Model:
    """An edited copy of its ONNX source, with the same settings."""
    return model._on(model._runner.with_graph(graph, data_folder))
