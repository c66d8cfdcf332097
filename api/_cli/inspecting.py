"""tensorway inspect"""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

import click

from tensorway._cli import options
from tensorway._cli.terminal import progress, say, show_json, show_table
from tensorway._files import formats, onnx_files
from tensorway._files.contents import Contents, reading
from tensorway._names import counted, some
from tensorway.core.copy.reasons import size_in_words
from tensorway.core.models import runtimes
from tensorway.core.models.runtime import ValueInfo
from tensorway.core.types.info import TensorInfo


@click.command()
@click.argument("file", type=options.PATH)
@click.option("--tensors", "list_tensors", is_flag=True, help="List an ONNX model's initializers too.")
@options.raw
@options.trusted
@options.as_json
def inspect(file: Path, list_tensors: bool, raw: TensorInfo | None, trusted: bool, as_json: bool) -> None:
    """List a file's tensors, or a model's inputs and outputs."""
    result: dict[str, Any] = {"file": str(file)}
    if runtimes.file_owner(file):
        with progress("Loading"):
            program = options.open_model(file, None, "cpu", False, trusted)
        result |= {"inputs": _values(program.inputs), "outputs": _values(program.outputs)}
    elif formats.format_of(file) is formats.ONNX and raw is None:
        result |= _onnx(file, list_tensors)
    else:
        result |= _tensors(formats.read(file, raw))
    if as_json:
        show_json(result)
    else:
        _show(result)


def _values(infos: Iterable[ValueInfo]) -> list[dict[str, Any]]:
    return [
        {"name": each.name, "dtype": each.dtype.name if each.dtype else each.type, "shape": each.shape}
        for each in infos
    ]


def _tensors(contents: Contents) -> dict[str, Any]:
    tensors = [
        {"name": name, "dtype": str(entry.dtype), "shape": entry.shape, "nbytes": entry.nbytes}
        for name, entry in contents.entries.items()
    ]
    return {"tensors": tensors, "metadata": contents.metadata, "left_out": contents.left_out}


def _onnx(file: Path, list_tensors: bool) -> dict[str, Any]:
    with reading(file):
        model = onnx_files.read_model(file)
        weights = {each.name for each in model.graph.initializer}
        return (_tensors(onnx_files.initializers(model, file)) if list_tensors else {}) | {
            "inputs": _values(
                onnx_files.describe(each) for each in model.graph.input if each.name not in weights
            ),
            "outputs": _values(map(onnx_files.describe, model.graph.output)),
            "opsets": {each.domain or "ai.onnx": each.version for each in model.opset_import},
            "metadata": {each.key: each.value for each in model.metadata_props},
        }


def _shape(shape: Iterable[object] | None) -> str:
    return "any" if shape is None else f"[{', '.join('?' if each is None else str(each) for each in shape)}]"


def _show(result: dict[str, Any]) -> None:
    for kind in ("input", "output"):
        if values := result.get(f"{kind}s"):
            show_table(
                (kind, "dtype", "shape"),
                ((v["name"], v["dtype"] or "any", _shape(v["shape"])) for v in values),
            )
    if (tensors := result.get("tensors")) is not None:
        rows = ((t["name"], t["dtype"], _shape(t["shape"]), size_in_words(t["nbytes"])) for t in tensors)
        show_table(("tensor", "dtype", "shape", "size"), rows)
        elements, nbytes = sum(prod(t["shape"]) for t in tensors), sum(t["nbytes"] for t in tensors)
        say(f"{counted(len(tensors), 'tensor')}, {counted(elements, 'element')}, {size_in_words(nbytes)}")
    for domain, version in result.get("opsets", {}).items():
        say(f"opset: {domain} {version}")
    for key, value in result.get("metadata", {}).items():
        say(f"metadata: {key} = {value[:200]}{'...' * (len(value) > 200)}")
    if result.get("left_out"):
        say(f"not listed: {some(result['left_out'])}")
