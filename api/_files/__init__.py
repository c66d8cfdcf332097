"""load and save: tensor files as dicts by name."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tensorway._files import formats, scales, selection
from tensorway._files.casting import Casting
from tensorway._files.contents import Contents, Entry, PathLike, as_path, reading
from tensorway._files.selection import Selection
from tensorway._names import flatten, printable
from tensorway.core import _native, frameworks
from tensorway.core.backends import registry
from tensorway.core.errors import ArgumentError, TensorwayError, UnsupportedError, located, type_name
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DTypeLike
from tensorway.core.types.info import TensorInfo

__all__ = ["load", "save"]


def load(
    path: PathLike,
    to: str | None = None,
    *,
    info: TensorInfo | None = None,
    select: str | None = None,
    dtype: DTypeLike = None,
    dequantize: bool = False,
    mmap: bool | None = None,
) -> dict[str, Any]:
    """The tensors in a file or a checkpoint's folder, by name. No code in the file is ever run.

    to: "numpy", "torch" or any other backend; by default they are Tensors.
    info: reads the file as a raw dump that is laid out so.
    select: only the tensors under this name, such as "state_dict", without that prefix.
    dtype: casts the floating tensors, except for counters and scales. An integer or complex dtype is for the
        tensors of that kind which `to` cannot hold.
    dequantize: multiplies float8 weights by their scales, and decodes GGUF's block types.
    mmap: whether to map the file rather than read it. By default, safetensors and GGUF files are mapped,
        and others only if they are too large for memory. Writing to a tensor never changes the file.

    It warns of objects that it skips, and of values that a cast loses.
    """
    target = registry.backend("tensorway" if to is None else to)
    file = as_path(path)
    if select is not None and not isinstance(select, str):
        raise ArgumentError(f"select must be a name, not a {type_name(select)}")
    if not isinstance(dequantize, bool):
        raise ArgumentError(f"dequantize must be True or False, not {dequantize!r}")
    if not isinstance(mmap, bool | None):
        raise ArgumentError(f"mmap must be True, False or None, not {mmap!r}")
    casting = Casting(None if dtype is None else dtypes.dtype(dtype), dequantize, flag="dequantize=True")
    contents = formats.read(file, info, mmap)
    try:
        scales.pair(contents)
        selection.apply(Selection(select), contents)
        contents.check_overlap(keeps_ties=True)
        casting.apply(contents, partial(_can_hold, target))
        tensors = _values(file, contents, target)
    finally:
        contents.close()
    skipped = [f"skipped {contents.described(list(contents.skipped))}"] if contents.skipped else []
    for note in skipped + casting.notes():
        warnings.warn(printable(f"{str(file)!r}: {note}"), stacklevel=2)
    return tensors


def _can_hold(target: Any, entry: Entry) -> bool:
    try:
        target.require(entry.dtype, entry.shape)
    except UnsupportedError:
        return False
    return True


def _values(file: Path, contents: Contents, target: Any) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    copies = contents.copies()
    for name, entry in contents.entries.items():
        if name in copies:
            # An object of its own on the same memory, unless the memory is immutable, as JAX's is.
            view = _native.read(first := tensors[copies[name]])
            value = first if view.readonly else view
        else:
            with reading(file):
                value = entry.dense() if entry.is_cast else entry.read()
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
    max_shard_bytes: for a path that ends in ".safetensors.index.json" or ".bin.index.json"; 5 GB by default.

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
        if not form.is_index:
            raise ArgumentError(
                "max_shard_bytes needs a path that ends in '.safetensors.index.json' or '.bin.index.json'"
            )
        if type(max_shard_bytes) not in (int, float) or not max_shard_bytes > 0:
            raise ArgumentError(f"max_shard_bytes must be a positive number, not {max_shard_bytes!r}")
    if not _native.is_container(tensors) and not _native.is_tensor(tensors):
        raise ArgumentError(f"save takes a dict of tensors or one tensor, not a {type_name(tensors)}")
    values, text = flatten(tensors, file.stem), dict(metadata or {})
    if any("torch" in frameworks.packages_of(value) for value in values.values()):
        text.setdefault("format", "pt")  # some readers require it
    entries = {name: Entry.of(name, value) for name, value in values.items()}
    formats.write(file, Contents(entries, text, max_shard_bytes=max_shard_bytes))
