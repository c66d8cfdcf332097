"""Exports a PyTorch program from its .pt2 file."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from tensorway._compare import Report, calls
from tensorway._export import export_onnx
from tensorway._model import Model
from tensorway.core import frameworks


def export_saved(source: Path, destination: Path, trusted: bool) -> Report:
    """It is checked on the example that the file holds, or else on random inputs."""
    if not trusted:
        Model(source)  # which refuses, and says why
    program, example = frameworks.bridge("torch").program_and_example(str(source))
    model = Model(program)
    inputs = calls.random_inputs(model) if example is None else example
    return replace(export_onnx(model, inputs, destination), reference=str(source))
