"""tensorway inspect"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

import click

from tensorway._cli import models, options
from tensorway._cli.terminal import (
    progress,
    say,
    shape_in_words,
    show_json,
    show_table,
    show_tensors,
    tensor_rows,
)
from tensorway._files import formats, onnx_files
from tensorway._files.contents import Contents, reading
from tensorway._files.selection import Selection, apply
from tensorway._names import counted, some
from tensorway.core.copy.reasons import size_in_words
from tensorway.core.errors import ArgumentError
from tensorway.core.models.runtime import ValueInfo
from tensorway.core.types.info import TensorInfo


@click.command()
@click.argument("file", type=options.PATH)
@click.option("--tensors", "list_tensors", is_flag=True, help="List an ONNX model's initializers too.")
@options.selecting
@models.option()
@options.raw
@options.trusted
@options.as_json
def inspect(
    file: Path,
    list_tensors: bool,
    selection: Selection,
    settings: dict[str, Any] | None,
    raw: TensorInfo | None,
    trusted: bool,
    as_json: bool,
) -> None:
    """List a file's tensors, or a model's inputs and outputs."""
    result: dict[str, Any] = {"file": str(file)}
    if models.is_model(file, raw is not None) and formats.format_of(file) is not formats.ONNX:
        if selection:
            raise ArgumentError("the options that select are for tensor files and ONNX initializers")
        with progress("Loading"):
            program = models.open_model(file, trusted=trusted, settings=settings)
        result |= {"inputs": _values(program.inputs), "outputs": _values(program.outputs)}
    elif formats.format_of(file) is formats.ONNX and raw is None:
        result |= _onnx(file, list_tensors or bool(selection), selection)
    else:
        result |= _tensors(formats.read(file, raw), selection)
    if as_json:
        show_json(result)
    else:
        _show(result)


def _values(infos: Iterable[ValueInfo]) -> list[dict[str, Any]]:
    return [
        {"name": each.name, "dtype": each.dtype.name if each.dtype else each.type, "shape": each.shape}
        | models.quant_of(each)
        for each in infos
    ]


def _tensors(contents: Contents, selection: Selection) -> dict[str, Any]:
    apply(selection, contents)
    result = {"tensors": tensor_rows(contents), "metadata": contents.metadata, "left_out": contents.left_out}
    return result | ({"skipped": contents.skipped} if contents.skipped else {})


def _onnx(file: Path, list_tensors: bool, selection: Selection) -> dict[str, Any]:
    with reading(file):
        model = onnx_files.read_model(file)
        contents = onnx_files.initializers(model, file) if list_tensors else None
        weights = {each.name for each in model.graph.initializer}
        signature = {
            "inputs": _values(
                onnx_files.describe(each) for each in model.graph.input if each.name not in weights
            ),
            "outputs": _values(map(onnx_files.describe, model.graph.output)),
            "opsets": {each.domain or "ai.onnx": each.version for each in model.opset_import},
            "metadata": {each.key: each.value for each in model.metadata_props},
        }
    return (_tensors(contents, selection) if contents else {}) | signature


def _show(result: dict[str, Any]) -> None:
    for kind in ("input", "output"):
        if values := result.get(f"{kind}s"):
            show_table(
                (kind, "dtype", "shape"),
                (
                    (v["name"], (v["dtype"] or "any") + models.quant_in_words(v), shape_in_words(v["shape"]))
                    for v in values
                ),
            )
    if (tensors := result.get("tensors")) is not None:
        show_tensors(tensors)
        elements, nbytes = sum(prod(t["shape"]) for t in tensors), sum(t["nbytes"] for t in tensors)
        say(f"{counted(len(tensors), 'tensor')}, {counted(elements, 'element')}, {size_in_words(nbytes)}")
    for domain, version in result.get("opsets", {}).items():
        say(f"opset: {domain} {version}")
    for key, value in result.get("metadata", {}).items():
        say(f"metadata: {key} = {value[:200]}{'...' * (len(value) > 200)}")
    skipped = result.get("skipped", {})
    if others := [name for name in result.get("left_out", ()) if name not in skipped]:
        say(f"not listed: {some(others)}")
    for name, what in islice(skipped.items(), 20):
        say(f"skipped: {name!r} ({what})", fg="yellow")
    if len(skipped) > 20:
        say(f"skipped: {len(skipped) - 20:,} more, which --json lists", fg="yellow")
