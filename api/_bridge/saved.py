"""A saved bridge: its ONNX files, and a manifest that says what they were exported from."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorway._convert import as_tensor, convert
from tensorway._files.contents import PathLike, as_path
from tensorway.core.errors import FileError, gist
from tensorway.core.exchange import nesting

FORMAT = 1


def main_file(path: PathLike) -> Path:
    """A path that does not end in .onnx is a folder."""
    given = as_path(path)
    if given.suffix.lower() == ".onnx":
        return given
    try:
        given.mkdir(exist_ok=True)
    except OSError as error:
        raise FileError(
            f"path must end in .onnx or be a folder, and {str(given)!r} cannot: {gist(error)}"
        ) from error
    return given / "model.onnx"


def graph_file(main: Path, name: str) -> Path:
    return main.with_name(f"{main.stem}.{name}{main.suffix}") if name else main


def _manifest_file(main: Path) -> Path:
    return main.with_name(f"{main.stem}.bridge.json")


def fingerprint(state: Mapping[str, Any]) -> str:
    """Of a module's weights. A comparison on one example would miss a change to a token's embedding."""
    digest = hashlib.sha256()
    for name, weight in nesting.tensors(dict(state)).items():
        tensor = as_tensor(weight, copy=True)  # to share the weight would stop PyTorch from resizing it
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(convert(tensor, "numpy", device="cpu").ravel().view("uint8").data)
    return digest.hexdigest()


def write_manifest(main: Path, weights: str, settings: Mapping[str, str], graphs: Mapping[str, Any]) -> None:
    manifest = {"format": FORMAT, "weights": weights, "graphs": graphs, "settings": settings}
    _manifest_file(main).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")


def read_manifest(main: Path, weights: str, settings: Mapping[str, str]) -> dict[str, Any]:
    """What was recorded of each graph, if the files came from these weights and settings."""
    file = _manifest_file(main)
    if not file.is_file():
        raise stale(main, f"it has no {file.name} beside it, as a file that bridge saved does")
    try:
        manifest = json.loads(file.read_bytes())
        version = manifest["format"]
        if version == FORMAT:
            saved_weights, saved_settings = manifest["weights"], dict(manifest["settings"])
            graphs = {
                name: {
                    "arguments": dict(each["arguments"]),
                    "limits": {symbol: int(limit) for symbol, limit in each["limits"].items()},
                    "notes": list(map(str, each["notes"])),
                }
                for name, each in manifest["graphs"].items()
            }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise stale(main, f"{file.name} is damaged ({type(error).__name__}: {gist(error)})") from error
    if version != FORMAT:
        raise stale(main, f"it has format {version!r}, and this tensorway reads format {FORMAT}")
    if saved_weights != weights:
        raise stale(main, "it was exported from other weights")
    for name, value in settings.items():
        if (old := saved_settings.get(name, value)) != value:  # a library's next release may add some
            raise stale(main, f"it was exported with {name}={old}, and the module has {value}")
    return graphs


def stale(main: Path, cause: str) -> FileError:
    return FileError(f"cannot use {str(main)!r}: {cause}. Delete it to export again, or pass another path.")
