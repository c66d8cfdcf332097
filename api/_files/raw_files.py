"""Raw dumps: one tensor's bytes, and nothing that says what they are."""

from __future__ import annotations

from pathlib import Path

from tensorway._files.contents import Contents, Entry
from tensorway._files.mapping import MappedFile, tensor_on
from tensorway.core.errors import FileError
from tensorway.core.info import TensorInfo


def read(path: Path, info: TensorInfo) -> Contents:
    mapped = MappedFile(path)
    least = most = info.nbytes
    if not info.is_contiguous and info.stride:
        axes = list(zip(info.shape, info.stride, strict=True))
        least = info.dtype.numpy.itemsize + sum((length - 1) * step for length, step in axes)
        most = max(least, *(length * step for length, step in axes))  # with the last row's padding
    if not least <= mapped.bytes.size <= most:
        raise FileError(f"it has {mapped.bytes.size:,} bytes, but {info} takes {most:,}")
    tensor = tensor_on(mapped.bytes, info.shape, info.dtype, info.stride)
    return Contents(
        {path.stem: Entry(info.shape, info.dtype, lambda: tensor, done=mapped.evict)}, anonymous=True
    )


def write(path: Path, contents: Contents) -> None:
    (entry,) = contents.entries.values()
    with open(path, "wb") as file:
        for piece in entry.pieces():
            file.write(piece)
