"""What every format reads into and writes from: tensors that are described first and read on demand."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tensorway._files.identify import unreadable
from tensorway._files.pieces import ELEMENTS, GATHER, converted, is_flat
from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.backends.neutral import TENSORS
from tensorway.core.errors import (
    ArgumentError,
    FileError,
    MissingFrameworkError,
    NoSuchFileError,
    OutOfMemoryError,
    TensorwayError,
    gist,
    located,
    type_name,
)
from tensorway.core.tensors import views
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import dtypes, shapes
from tensorway.core.types.device import CPU
from tensorway.core.types.dtypes import DType

PathLike: TypeAlias = str | os.PathLike[str]
Array: TypeAlias = np.ndarray[Any, Any]

MAX_REPEATED_BYTES = 4 * 2**30
"""How much a file may claim by repeating the values that it stores."""
MAX_COMPRESSION = 1100
"""Deflate cannot shrink data more than 1032 times."""


@dataclass(frozen=True, slots=True)
class Blocks:
    """How a tensor of a block type, such as GGUF's Q4_K, is stored."""

    name: str
    stored: Entry


@dataclass(frozen=True, slots=True)
class Entry:
    """One tensor, with the shape and dtype that it is to have."""

    shape: tuple[int, ...]
    dtype: DType | np.dtype[Any]
    """NumPy's own for what is no tensor of numbers, such as strings. Those are read as arrays."""
    read: Callable[[], Any]
    """The values as they lie, before any change of dtype or layout."""
    is_cast: bool = False
    layout: str | None = None
    shard: str | None = None
    done: Callable[[View], None] = lambda _: None
    """Told of each part of the source that a writer has finished with."""
    parts: Callable[[], Iterator[View]] | None = None
    """For values that are computed: those of `read`, a few megabytes at a time in row-major order."""
    blocks: Blocks | None = None
    scale: Entry | None = None
    """The tensor by which a float8 weight is to be multiplied."""
    tie: Hashable = None
    """Equal for the names of one and the same view, and None where that is not known."""

    @classmethod
    def of(cls, name: str, value: Any) -> Entry:
        if (
            isinstance(value, np.ndarray)
            and value.dtype == object
            and all(type(x) is str for x in value.flat)
        ):
            value = value.astype(str)
        is_plain = type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject
        if is_plain and not isinstance(kind := element_type(name, value.dtype), DType):
            return cls(value.shape, kind, lambda: value)
        try:
            view = _storage(value)
        except TensorwayError as error:
            raise located(error, f"tensor {name!r}") from error.__cause__
        tie = view.address, view.shape, view.stride, view.dtype, view.device, _native.traits(view)
        # The view is held, so that its address cannot be reused.
        return cls(view.shape, view.dtype, lambda: view, tie=tie if view.size else None)

    @classmethod
    def computed(cls, shape: tuple[int, ...], parts: Callable[[], Iterator[View]]) -> Entry:
        """Float32 values, such as those of a quantized tensor."""
        entry = cls(shape, dtypes.float32, lambda: entry.dense(), parts=parts)
        return entry

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.dtype, DType)

    @property
    def nbytes(self) -> int:
        bits = self.dtype.bits if isinstance(self.dtype, DType) else 8 * self.dtype.itemsize
        return (prod(self.shape) * bits + 7) // 8

    def dense(self) -> Tensor:
        """The whole tensor, on the host and in row-major order."""
        if self.parts is None or self.layout:
            return self._dense(_storage(self.read()))
        whole = _native.empty(self.shape, self.dtype, CPU, False)
        data, at = bytes_of(whole), 0
        for piece in self.pieces():
            data[at : at + len(piece)] = piece
            at += len(piece)
        return whole

    def _dense(self, source: View) -> Tensor:
        on_host = source.device.on_host
        tensor: Tensor = _native.hand_off(
            source,
            TENSORS,
            dtype=self.dtype,
            layout=self.layout,
            device=None if on_host else CPU,
            why=None if self.layout or not on_host or is_flat(source) else GATHER,
        )
        if on_host:
            self.done(source)
        return tensor

    def pieces(self) -> Iterator[memoryview]:
        """The bytes of `dense`, a few megabytes at a time. Each piece is valid until the next."""
        assert isinstance(self.dtype, DType)
        in_parts = self.parts is not None and not self.layout and self.dtype.bits >= 8
        for view in self.parts() if self.parts and in_parts else [_storage(self.read())]:
            is_packed = view.dtype.bits < 8 or (self.dtype.bits < 8 and (self.layout or not is_flat(view)))
            if is_packed or not view.device.on_host or view.size <= ELEMENTS:
                yield bytes_of(self._dense(view))
                continue
            if self.layout:
                view = views.permute(view, _native.axis_order(self.layout, view.rank, None))
            yield from map(bytes_of, converted(view, self.dtype, self.done))


def _storage(value: object) -> View:
    """The value as a hand-off shows it: a packed or YUV tensor's storage, and a quantized one's integers."""
    view = _native.read(value)
    if _native.traits(view) & _native.Trait.SCATTERED:
        view = View(_native.hand_off(view, TENSORS, why=GATHER))
    _native.set_metadata(view, None)
    return view


def bytes_of(dense: View) -> memoryview:
    return _native.to_ndarray(shapes.as_bytes(dense)).data


def element_type(name: str, dtype: np.dtype[Any]) -> DType | np.dtype[Any]:
    if dtype.hasobject:
        raise FileError(f"{name!r} holds pickled Python objects, and unpickling them could run code")
    if dtype.type is np.void and dtype.names is None:
        raise FileError(
            f"{name!r} holds {dtype.itemsize}-byte elements of no stated dtype, which is how NumPy saves "
            "bfloat16 and float8. Save it as .safetensors."
        )
    try:
        return dtypes.dtype(dtype)
    except TensorwayError:
        return dtype


@dataclass(frozen=True, slots=True)
class Tree:
    """A checkpoint's own containers, so that a converted checkpoint can keep them."""

    root: object
    leaves: dict[str, Any]
    """What `flatten` makes of the root."""


@dataclass(slots=True)
class Contents:
    entries: dict[str, Entry]
    metadata: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    """The names of what the file holds besides tensors."""
    skipped: dict[str, str] = field(default_factory=dict)
    """What some of those are: the ones that tensorway cannot read, and so cannot write again."""
    outermost: str | None = None
    """The name of the skipped object that holds all the tensors, as a pickled module does."""
    anonymous: bool = False
    """Whether its one tensor had no name, and took the file's."""
    tree: Tree | None = None
    max_shard_bytes: float | None = None
    index_metadata: dict[str, object] = field(default_factory=dict)
    """What an index of shards says besides the total size."""
    files: list[Path] = field(default_factory=list)
    """What it was read from, with any index first."""
    stored_bytes: int = 0
    """The size of those files, and of any external data."""
    close: Callable[[], object] = lambda: None
    """Closes a file that the entries read from, without waiting for their collection."""

    def skip(self, name: str, what: str) -> None:
        self.left_out.append(name)
        self.skipped[name] = what

    def copies(self) -> dict[str, str]:
        """For each name of a tied tensor but the first, that first name."""
        first: dict[Hashable, str] = {}
        originals = (
            (name, first.setdefault((entry.tie, entry.dtype), name))
            for name, entry in self.entries.items()
            if entry.tie is not None
        )
        return {name: original for name, original in originals if name != original}

    def check_overlap(self, *, keeps_ties: bool) -> None:
        """Many tensors can name the same bytes, so that a small file would fill the memory or a disk."""
        # One weight with many scales gives many results.
        free = {name for name in self.copies() if keeps_ties and not self.entries[name].scale}
        total = sum(entry.nbytes for name, entry in self.entries.items() if name not in free)
        if len(self.entries) > 1 and total > MAX_REPEATED_BYTES + MAX_COMPRESSION * self.stored_bytes:
            raise FileError(
                f"cannot read {str(self.files[0])!r}: its tensors repeat {self.stored_bytes:,} stored "
                f"bytes to make {total:,}"
            )

    def described(self, names: Sequence[str], most: int = 5) -> str:
        """Some of what was left out, for a message. What was skipped comes first."""
        listed = sorted(names, key=lambda name: name not in self.skipped)
        texts = (repr(n) + (f" ({self.skipped[n]})" if n in self.skipped else "") for n in listed[:most])
        return ", ".join(texts) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"a path must be a string or a Path, not a {type_name(path)}")
    if "\0" in (text := os.fsdecode(path)):
        raise ArgumentError(f"a path cannot hold a NUL, as {text!r} does")
    return Path(text)


class reading:
    """Turns whatever a format's library raises into one line that names the file and the cause.

    As a generator it would, from Python 3.12 on, form a cycle with the error, and so keep the file mapped.
    """

    def __init__(self, path: Path) -> None:
        self._path = str(path)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception) or isinstance(error, MissingFrameworkError):
            return
        if isinstance(error, FileError) and str(error).startswith("cannot read "):
            return  # of a shard, which names itself
        start = f"cannot read {self._path!r}"
        if isinstance(error, MemoryError):
            raise OutOfMemoryError(f"{start}: it does not fit in memory") from error
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            raise NoSuchFileError(f"{start}: there is no such file") from None
        # EINVAL comes of seeking to an offset that a damaged file gave.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            failure = FileError(f"{start}: {gist(error)}")
            failure.errno = error.errno
            try:
                raise failure from error
            finally:
                del failure  # or this frame and the error would form a cycle
        is_ours = isinstance(error, TensorwayError)
        cause = gist(error) if is_ours else f"it is truncated or damaged ({gist(error)})"
        raise FileError(f"{start}: {unreadable(self._path) or cause}") from error
