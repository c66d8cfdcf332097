"""Raw dumps: one tensor's bytes, and nothing that says what they are."""

from __future__ import annotations

from pathlib import Path

from tensorway._files.contents import Contents, Entry
from tensorway._files.mapping import MappedFile
from tensorway.core.errors import FileError
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types.info import TensorInfo


def read(path: Path, info: TensorInfo) -> Contents:
    mapped = MappedFile(path)
    # The padding after the last row may be left off.
    if not info._strided.high - info._strided.low <= mapped.bytes.size <= info.mem_size:
        raise FileError(f"it has {mapped.bytes.size:,} bytes, but {info} takes {info.mem_size:,}")
    tensor = Tensor.from_buffer(info, mapped.bytes, -info._strided.low)
    entry = Entry(info.storage_shape, info.dtype, lambda: tensor, done=mapped.evict)
    return Contents({path.stem: entry}, anonymous=True)


def write(path: Path, contents: Contents) -> None:
    (entry,) = contents.entries.values()
    with open(path, "wb") as file:
        for piece in entry.pieces():
            file.write(piece)
