"""Writes an export, and sets aside one that failed its check."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorway._compare.calls import fresh, named
from tensorway._export.axes import Dimensions
from tensorway._export.example import Example
from tensorway._files.atomic import staged
from tensorway.core import frameworks
from tensorway.core.errors import ExportError, FileError
from tensorway.core.exchange import nesting
from tensorway.core.models.trace import Trace


def write(example: Example, dimensions: Dimensions, opset: int | None, path: Path) -> Trace:
    # PyTorch 2.13 takes a length of 1 for a constant.
    traced = example.resized(dimensions.at({symbol: 2 for symbol, n in dimensions.free.items() if n == 1}))
    feeds = example.model._signature.feeds(fresh(example.placed(traced)), {})
    tensors = zip(example.tensors, nesting.tensors(named(feeds)).values(), strict=True)
    inputs = {name: (tensor, dimensions.of(name)) for name, tensor in tensors}
    return example.model._runner.export_onnx(feeds, inputs, dimensions.outputs, opset, str(path))


@contextmanager
def kept_if_rejected(written: Path, meant: Path) -> Iterator[None]:
    """If the check in the block fails, moves the export beside the path that it was meant for."""
    try:
        yield
    except ExportError as error:
        rejected = meant.with_name(f"{meant.stem}.rejected{meant.suffix}")
        try:
            with staged(rejected, alone=False) as temporary:
                _move(written, temporary)
            fate = f"The rejected export is {str(rejected)!r}."
        except FileError as problem:
            fate = f"The rejected export was not kept: {problem}"
        error.args = (f"{error}\n{fate}",)
        raise


def _move(source: Path, target: Path) -> None:
    if not os.path.exists(f"{source}.data"):
        os.replace(source, target)
        return
    # The graph names its data file, whose name the good export beside it may have.
    onnx = frameworks.require("onnx", "exporting to ONNX", "export")
    proto = onnx.load(source, "protobuf", load_external_data=False)
    for tensor in onnx.external_data_helper._get_all_tensors(proto):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = f"{target.name}.data"
    target.write_bytes(proto.SerializeToString())
    os.replace(f"{source}.data", f"{target}.data")
    source.unlink()
