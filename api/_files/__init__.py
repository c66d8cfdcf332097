"""load and save: tensor files as dicts by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorway._files import formats
from tensorway._files.contents import Contents, Entry, PathLike, as_path, reading
from tensorway._names import flatten
from tensorway.core import _native
from tensorway.core.backends import registry
from tensorway.core.errors import ArgumentError, TensorwayError, located, type_name
from tensorway.core.types.info import TensorInfo

__all__ = ["load", "save"]


def load(path: PathLike, to: str | None = None, *, info: TensorInfo | None = None) -> dict[str, Any]:
    """The tensors in a file, by name. The extension says the format. No code in the file is ever run.

    to: "numpy", "torch" or "ort"; by default they are Tensors.
    info: reads the file as a raw dump that is laid out so.

    Where the format allows, the tensors are mapped, not read. Writing to one never changes the file.
    """
    target = registry.backend("tensorway" if to is None else to)
    file = as_path(path)
    tensors = {}
    for name, entry in formats.read(file, info).entries.items():
        with reading(file):
            value = entry.read()
        try:
            tensors[name] = _native.hand_off(value, target) if entry.is_tensor else value
        except TensorwayError as error:
            raise located(error, f"tensor {name!r}") from error.__cause__
    return tensors


def save(
    path: PathLike,
    tensors: object,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
) -> None:
    """Writes a dict of any frameworks' tensors, or one tensor, in the format that the extension says.

    metadata: text to keep in a safetensors file.
    max_shard_bytes: for a path that ends in ".safetensors.index.json"; 5 GB by default.

    Nested containers get dotted names. If it fails, a file that was already there is left as it was.
    """
    file = as_path(path)
    form = formats.for_writing(file)
    if metadata is not None:
        if not form.has_metadata:
            raise ArgumentError(f"{form.name} files hold no metadata; safetensors files do")
        if not isinstance(metadata, Mapping) or not all(
            isinstance(each, str) for item in metadata.items() for each in item
        ):
            raise ArgumentError("metadata is a dict whose keys and values are strings")
    if max_shard_bytes is not None:
        if form is not formats.SHARDED:
            raise ArgumentError("max_shard_bytes needs a path that ends in '.safetensors.index.json'")
        if type(max_shard_bytes) not in (int, float) or not max_shard_bytes > 0:
            raise ArgumentError(f"max_shard_bytes must be a positive number, not {max_shard_bytes!r}")
    if not _native.is_container(tensors) and not _native.is_tensor(tensors):
        raise ArgumentError(f"save takes a dict of tensors or one tensor, not a {type_name(tensors)}")
    entries = {name: Entry.of(name, value) for name, value in flatten(tensors, file.stem).items()}
    formats.write(file, Contents(entries, dict(metadata or {}), max_shard_bytes=max_shard_bytes))
