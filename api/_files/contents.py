"""What every format reads into and writes from: tensors that are described first and read on demand."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tensorway._files.identify import mistaken_identity
from tensorway.core import _native
from tensorway.core._native import Trait, View
from tensorway.core.backends.neutral import TENSORS
from tensorway.core.copy.reasons import Reason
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
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import dtypes, shapes
from tensorway.core.types.device import CPU
from tensorway.core.types.dtypes import DType

PathLike: TypeAlias = str | os.PathLike[str]
Array: TypeAlias = np.ndarray[Any, Any]

_PIECE = 1 << 21
"""The elements that are converted at a time."""

_GATHER = Reason("a file holds its elements dense and in order", "copy", asked=True)


@dataclass(frozen=True, slots=True)
class Entry:
    """One tensor, with the shape and dtype that it is to have."""

    shape: tuple[int, ...]
    dtype: DType | np.dtype[Any]
    """NumPy's own for what is no tensor of numbers, such as strings. Those are read as arrays."""
    read: Callable[[], Any]
    """The values as they lie, before any change of dtype or layout."""
    at_hand: bool = True
    """Whether `read` allocates nothing."""
    layout: str | None = None
    shard: str | None = None
    done: Callable[[View], None] = lambda _: None
    """Told of each part of the source that a writer has finished with."""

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
        return cls(view.shape, view.dtype, lambda: value)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.dtype, DType)

    @property
    def nbytes(self) -> int:
        bits = self.dtype.bits if isinstance(self.dtype, DType) else 8 * self.dtype.itemsize
        return (prod(self.shape) * bits + 7) // 8

    def is_ready(self) -> bool:
        """Whether `dense` needs no memory of its own."""
        if not self.at_hand or self.layout:
            return False
        view = _storage(self.read())
        return view.dtype is self.dtype and _is_flat(view)

    def dense(self) -> Tensor:
        """The whole tensor, on the host and in row-major order."""
        return self._dense(_storage(self.read()))

    def _dense(self, source: View) -> Tensor:
        on_host = source.device.on_host
        tensor: Tensor = _native.hand_off(
            source,
            TENSORS,
            dtype=self.dtype,
            layout=self.layout,
            device=None if on_host else CPU,
            why=None if self.layout or not on_host or _is_flat(source) else _GATHER,
        )
        if on_host:
            self.done(source)
        return tensor

    def pieces(self) -> Iterator[memoryview]:
        """The bytes of `dense`, a few megabytes at a time where the source is dense too."""
        assert isinstance(self.dtype, DType)
        view = _storage(self.read())
        if self.layout or not _is_flat(view) or view.dtype.bits < 8:
            yield bytes_of(self._dense(view))
            return
        flat = _native.to_ndarray(_native.as_strided(view, [view.size], view.dtype))
        for start in range(0, flat.size, _PIECE):
            piece = _native.read(flat[start : start + _PIECE])
            yield bytes_of(_native.hand_off(piece, TENSORS, dtype=self.dtype))
            self.done(piece)


def _storage(value: object) -> View:
    """The value as a hand-off shows it: a packed or YUV tensor's storage, and a quantized one's integers."""
    view = _native.read(value)
    _native.set_metadata(view, None)
    return view


def _is_flat(view: View) -> bool:
    return view.device.on_host and not _native.traits(view) & (Trait.ENCODINGS | Trait.NOT_DENSE)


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


@dataclass(slots=True)
class Contents:
    entries: dict[str, Entry]
    metadata: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    """The names of what the file holds besides tensors."""
    anonymous: bool = False
    """Whether its one tensor had no name, and took the file's."""
    tree: object = None
    """A checkpoint's own containers, so that a converted checkpoint can keep them."""
    max_shard_bytes: float | None = None
    index_metadata: dict[str, object] = field(default_factory=dict)
    """What an index of shards says besides the total size."""


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"a path must be a string or a Path, not a {type_name(path)}")
    if "\0" in (text := os.fsdecode(path)):
        raise ArgumentError(f"a path cannot hold a NUL, as {text!r} does")
    return Path(text)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a format's library raises into one line that names the file and the cause."""
    try:
        yield
    except MissingFrameworkError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"cannot read {str(path)!r}: it does not fit in memory") from error
    except Exception as error:
        if isinstance(error, FileError) and str(error).startswith("cannot read "):
            raise  # of a shard, which names itself
        if not os.path.exists(path):
            raise NoSuchFileError(f"cannot read {str(path)!r}: there is no such file") from None
        if isinstance(error, TensorwayError | PermissionError):
            cause = gist(error)
        else:
            cause = f"it is truncated or damaged ({gist(error)})"
        raise FileError(f"cannot read {str(path)!r}: {mistaken_identity(str(path)) or cause}") from error
