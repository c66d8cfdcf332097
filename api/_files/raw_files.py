"""Raw dumps: one tensor's bytes, and nothing that says what they are."""

from __future__ import annotations

from pathlib import Path

from tensorway._files.contents import Contents, Entry
from tensorway._files.source import Source
from tensorway.core.errors import FileError
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types.info import TensorInfo


def read(source: Source, info: TensorInfo) -> Contents:
    # The padding after the last row may be left off.
    if not info._strided.high - info._strided.low <= source.size <= info.mem_size:
        raise FileError(f"it has {source.size:,} bytes, but {info} takes {info.mem_size:,}")
    name = source.path.stem
    tensor = Tensor.from_buffer(info, source.part(name, 0, source.size)(), -info._strided.low)
    entry = Entry(info.storage_shape, info.dtype, lambda: tensor, done=source.evict)
    return Contents({name: entry}, anonymous=True)


def write(path: Path, contents: Contents) -> None:
    (entry,) = contents.entries.values()
    with open(path, "wb") as file:
        for piece in entry.pieces():
            file.write(piece)
