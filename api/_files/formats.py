"""The table of file formats, and the reading and writing that all of them share."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tensorway._files import folders, gguf_files, identify, numpy_files, onnx_files, raw_files, shards
from tensorway._files import safetensors_files as safe
from tensorway._files.atomic import comes_back, staged
from tensorway._files.contents import Contents, reading
from tensorway._files.folders import Names
from tensorway._files.pytorch import reader, writer
from tensorway._files.source import Source, fits_in_memory
from tensorway.core.errors import ArgumentError, FileError, UnsupportedError, type_name
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType
from tensorway.core.types.info import TensorInfo


@dataclass(frozen=True)
class Format:
    name: str
    extensions: tuple[str, ...]
    read: Callable[[Source], Contents] | None
    """None for an index, whose shards each have a format of their own."""
    write: Callable[[Path, Contents], None] | None
    dtypes: Collection[DType] = frozenset(dtypes.ALL)
    other_kinds: str = ""
    """The kinds of NumPy array, such as "U" for text, that it holds besides tensors."""
    holds_one: bool = False
    has_metadata: bool = False
    keeps_tree: bool = False
    keeps_ties: bool = False
    mapped: bool = False
    """Whether its own library maps it. The others rewrite a file in place, which a mapping cannot survive."""
    check: Callable[[Contents], None] = lambda _: None
    """Raises for what else it cannot hold."""

    @property
    def is_index(self) -> bool:
        return self.read is None


def _read_undescribed(source: Source) -> Contents:
    raise FileError(
        "a raw dump does not say its shape and dtype. Pass info= (--raw 'float32[1,3]' on the command line)."
    )


_PYTORCH_EXTENSIONS = tuple(each for each in identify.CHECKPOINT.extensions if each != ".bin")
_HUB_CHECKPOINT = re.compile(r"(pytorch|adapter)_model([-.].*)?\.bin$", re.IGNORECASE)

PYTORCH = Format(
    "torch", _PYTORCH_EXTENSIONS, reader.read, writer.write, writer.DTYPES, keeps_tree=True, keeps_ties=True
)
SAFETENSORS = Format(
    "safetensors",
    (".safetensors",),
    safe.read,
    safe.write,
    safe.DTYPES,
    has_metadata=True,
    mapped=True,
    check=safe.check,
)
SHARDED = Format(
    "sharded",
    (".safetensors.index.json",),
    None,
    partial(shards.write, safe.write, False),
    safe.DTYPES,
    has_metadata=True,
    check=safe.check,
)
SHARDED_PYTORCH = Format(
    "sharded PyTorch",
    (".bin.index.json",),
    None,
    partial(shards.write, writer.write, True),
    writer.DTYPES,
    keeps_ties=True,
)
GGUF = Format("gguf", (".gguf",), gguf_files.read, None, mapped=True)
ONNX = Format("onnx", (".onnx",), onnx_files.read_initializers, None)
RAW = Format("raw", (".raw", ".bin"), _read_undescribed, raw_files.write, holds_one=True)
FORMATS = (
    Format("npy", (".npy",), numpy_files.read_npy, numpy_files.write_npy, dtypes.NUMPY_OWN, "USVMmfc", True),
    Format(
        "npz",
        (".npz",),
        numpy_files.read_npz,
        numpy_files.write_npz,
        dtypes.NUMPY_OWN,
        "USVMmfc",
        check=numpy_files.check_npz,
    ),
    SAFETENSORS,
    SHARDED,
    SHARDED_PYTORCH,
    PYTORCH,
    GGUF,
    ONNX,
    Format("pb", (".pb",), onnx_files.read_tensor, onnx_files.write_tensor, other_kinds="U", holds_one=True),
    RAW,
)


def by_name(path: Path) -> Format | None:
    if (names := Names.of(path.name)) and folders.is_index(path.name):
        return SHARDED_PYTORCH if names.extension == "bin" else SHARDED
    return next((each for each in FORMATS if path.name.lower().endswith(each.extensions)), None)


def _by_content(kind: identify.Kind | None, path: Path) -> Format | None:
    named = by_name(path)
    found = next((each for each in FORMATS if kind and each.name == kind.format), named)
    # The few bytes that mark an ONNX model may also start a raw dump.
    return named if (named, found) in ((RAW, ONNX), (SHARDED_PYTORCH, SHARDED)) else found


def format_of(path: Path) -> Format | None:
    """By the file's content or, if that does not tell, by its name."""
    kind = identify.kind_of(str(path))
    return _by_content(None if kind is identify.TORCHSCRIPT else kind, path)  # which is first of all a model


def _describes_itself(path: Path) -> bool:
    named = by_name(path)
    # PyTorch's files go by many names, such as .th, which a raw dump may have too.
    return identify.kind_of(str(path)) is not None if named in (PYTORCH, GGUF) else named not in (None, RAW)


def read(path: Path, info: TensorInfo | None = None, mmap: bool | None = True) -> Contents:
    """mmap: None maps the file if its own library does, or if it is too large for memory."""
    if info is not None and not isinstance(info, TensorInfo):
        raise ArgumentError(f"info must be a TensorInfo, not a {type_name(info)}")
    if info is not None and _describes_itself(path):
        raise ArgumentError(f"{str(path)!r} describes its own tensors; a description is for raw dumps")
    with reading(path):
        if info is None and os.path.isdir(path):
            path = folders.checkpoint_in(path, PYTORCH.extensions + GGUF.extensions)
    return _read_file(path, None, info=info, mmap=mmap)[1]


def _open(path: Path, retries: int = 3) -> Source:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for a writer
            raise FileError("it is not a regular file")
        return Source(path)
    except FileNotFoundError:
        if not comes_back(path) or not retries:
            raise
    return _open(path, retries - 1)


def _read_file(
    path: Path, set_bytes: int | None, *, info: TensorInfo | None = None, mmap: bool | None
) -> tuple[Source, Contents]:
    """set_bytes: for a shard, the size of its whole set."""
    with reading(path):
        source = _open(path)
        try:
            form = RAW if info is not None else _by_content(identify.identify(source.file), path)
            if form is None:
                known = " ".join(extension for each in FORMATS for extension in each.extensions)
                raise FileError(f"neither its content nor its extension is of a tensor format: {known}")
            by_default = form.mapped or not fits_in_memory(set_bytes or source.size)
            source.mmap, source.mapped = mmap, by_default if mmap is None else mmap
            if info is not None:
                contents = raw_files.read(source, info)
            elif form.read is not None:
                contents = form.read(source)
            elif set_bytes is None:
                contents = shards.read(source, partial(_read_file, mmap=mmap))
            else:
                raise FileError("it is an index, where a shard should be")
            if source.mapped or set_bytes is not None:
                source.release()
        except BaseException:
            source.close()
            raise
    contents.files.insert(0, path)
    contents.stored_bytes += source.size
    contents.close = source.close
    return source, contents


def for_writing(path: Path, advice: str = "") -> Format:
    form = PYTORCH if _HUB_CHECKPOINT.search(path.name) else by_name(path)
    if form is None or form.write is None:
        known = " ".join(extension for each in FORMATS if each.write for extension in each.extensions)
        raise UnsupportedError(f"cannot write {str(path)!r}: tensors can be saved as {known}{advice}")
    return form


def check(path: Path, contents: Contents, form: Format) -> None:
    """Raises if the format cannot hold the contents."""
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
    form.check(contents)


def replaced(path: Path, either_form: bool) -> list[str]:
    """The other files that a save to this path removes.

    either_form: whether it replaces the checkpoint both in one file and in shards.
    """
    names = Names.of(path.name)
    if names is None or not (either_form or folders.is_index(path.name)) or not path.parent.is_dir():
        return []
    both = [name for name in (names.index, names.whole) if either_form and (path.parent / name).exists()]
    return both + names.shards_in(path.parent)


def write(path: Path, contents: Contents, form: Format | None = None, either_form: bool = False) -> None:
    form = form or for_writing(path)
    check(path, contents, form)
    assert form.write is not None
    names = Names.of(path.name)
    with staged(
        path,
        alone=not (form.is_index or either_form),
        family=(names.whole, names.index) if names else (),
        replaces=partial(replaced, path, either_form),
    ) as temporary:
        form.write(temporary, contents)
