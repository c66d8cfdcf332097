"""The table of file formats, and the reading and writing that all of them share."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tensorway._files import checkpoints, numpy_files, onnx_files, raw_files, safetensors_files, shards
from tensorway._files.atomic import staged
from tensorway._files.contents import Contents, reading
from tensorway._names import some
from tensorway.core import frameworks
from tensorway.core.errors import ArgumentError, FileError, UnsupportedError, type_name
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType
from tensorway.core.types.info import TensorInfo


@dataclass(frozen=True)
class Format:
    name: str
    extensions: tuple[str, ...]
    read: Callable[[Path], Contents]
    write: Callable[[Path, Contents], None] | None
    dtypes: Collection[DType] = frozenset(dtypes.ALL)
    other_kinds: str = ""
    """The kinds of NumPy array, such as "U" for text, that it holds besides tensors."""
    holds_one: bool = False
    has_metadata: bool = False
    keeps_tree: bool = False


def _read_undescribed(path: Path) -> Contents:
    with open(path, "rb") as file:
        # Model hubs call their PyTorch checkpoints .bin.
        if path.suffix.lower() == ".bin" and file.read(4) in (b"PK\x03\x04", b"\x80\x02\x8a\x0a"):
            return CHECKPOINTS[0].read(path)
    raise FileError(
        "a raw dump does not say its shape and dtype. Pass info= (--raw 'float32[1,3]' on the command line)."
    )


def _read_index(path: Path) -> Contents:
    return shards.read(path, read)


CHECKPOINTS = [
    Format(
        adapter.name,
        adapter.checkpoints,
        partial(checkpoints.read, adapter.name),
        partial(checkpoints.write, adapter.name),
        keeps_tree=True,
    )
    for adapter in frameworks.ADAPTERS
    if adapter.checkpoints
]
_SAFE = safetensors_files
SHARDED = Format("sharded", (shards.SUFFIX,), _read_index, shards.write, _SAFE.DTYPES, has_metadata=True)
ONNX = Format("onnx", (".onnx",), onnx_files.read_initializers, None)
RAW = Format("raw", (".raw", ".bin"), _read_undescribed, raw_files.write, holds_one=True)
FORMATS = (
    Format("npy", (".npy",), numpy_files.read_npy, numpy_files.write_npy, dtypes.NUMPY_OWN, "USVMmfc", True),
    Format("npz", (".npz",), numpy_files.read_npz, numpy_files.write_npz, dtypes.NUMPY_OWN, "USVMmfc"),
    Format("safetensors", (".safetensors",), _SAFE.read, _SAFE.write, _SAFE.DTYPES, has_metadata=True),
    SHARDED,
    Format("sharded", (".bin.index.json",), _read_index, None),
    *CHECKPOINTS,
    ONNX,
    Format("pb", (".pb",), onnx_files.read_tensor, onnx_files.write_tensor, other_kinds="U", holds_one=True),
    RAW,
)


def format_of(path: Path) -> Format | None:
    return next((each for each in FORMATS if path.name.lower().endswith(each.extensions)), None)


def _checkpoint_in(folder: Path) -> Path:
    for extension in (shards.SUFFIX, ".safetensors"):
        found = sorted(each for each in folder.iterdir() if each.name.lower().endswith(extension))
        whole = folder / (
            found[0].name[: -len(".index.json")] if extension == shards.SUFFIX and found else ""
        )
        found += [whole] * whole.is_file()  # an earlier or a later save, in one file
        if len(found) == 1:
            return found[0]
        if found:
            raise FileError(f"the folder holds {some(each.name for each in found)}. Name one of them.")
    raise FileError("it is a folder with no safetensors checkpoint in it")


def read(path: Path, info: TensorInfo | None = None) -> Contents:
    if info is not None and not isinstance(info, TensorInfo):
        raise ArgumentError(f"info must be a TensorInfo, not a {type_name(info)}")
    form = format_of(path)
    if info is not None and form not in (None, RAW):
        raise ArgumentError(f"{str(path)!r} describes its own tensors; a description is for raw dumps")
    with reading(path):
        if path.is_dir() and info is None:
            return read(_checkpoint_in(path))
        if not path.is_file():
            raise FileError("it is not a regular file")
        if info is not None:
            return raw_files.read(path, info)
        if form is None:
            known = " ".join(extension for each in FORMATS for extension in each.extensions)
            raise FileError(f"its extension is none of the tensor formats: {known}")
        return form.read(path)


def for_writing(path: Path) -> Format:
    form = format_of(path)
    if form is None or form.write is None:
        known = " ".join(extension for each in FORMATS if each.write for extension in each.extensions)
        raise UnsupportedError(f"cannot write {str(path)!r}: tensors can be saved as {known}")
    return form


def write(path: Path, contents: Contents, form: Format | None = None) -> None:
    form = form or for_writing(path)
    if form.holds_one and len(contents.entries) != 1:
        raise UnsupportedError(
            f"cannot write {str(path)!r}: {form.name} files hold one tensor, not {len(contents.entries)}. "
            "Use .safetensors, .npz or .pt."
        )
    for name, entry in contents.entries.items():
        dtype = entry.dtype
        if not (dtype in form.dtypes if isinstance(dtype, DType) else dtype.kind in form.other_kinds):
            raise UnsupportedError(
                f"cannot write {str(path)!r}: {name!r} is {dtype}, which {form.name} files cannot hold. "
                "Cast it, or choose another format."
            )
    assert form.write is not None
    with staged(path, alone=form is not SHARDED) as temporary:
        form.write(temporary, contents)
