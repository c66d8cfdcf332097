"""Tensors that lie in a file, mapped into memory."""

from __future__ import annotations

import errno
import mmap
from pathlib import Path

import numpy as np

from tensorway._files.contents import Array, Entry
from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.errors import FileError
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types.info import TensorInfo


class MappedFile:
    """A private mapping: its tensors are writable, so every framework shares them, and the file is not."""

    def __init__(self, path: Path) -> None:
        self._name = path.name
        self._map: mmap.mmap | None = None
        if path.stat().st_size:
            with open(path, "rb") as file:
                try:
                    self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
                except OSError as error:
                    if error.errno != errno.ENOMEM:
                        raise
                    # Linux refuses a writable mapping that is larger than its memory.
                    self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.bytes: Array = np.frombuffer(self._map or bytearray(), np.uint8)

    def part(self, name: str, offset: int, nbytes: int) -> Array:
        if offset + nbytes > self.bytes.size:
            raise FileError(
                f"{name!r} needs {offset + nbytes:,} bytes of {self._name!r}, which has only "
                f"{self.bytes.size:,}: the file is truncated, or its header is wrong"
            )
        return self.bytes[offset : offset + nbytes]

    def entry(self, name: str, offset: int, info: TensorInfo) -> Entry:
        data = self.part(name, offset, info.nbytes)
        return Entry(info.shape, info.dtype, lambda: Tensor.from_buffer(info, data), done=self.evict)

    def evict(self, view: View) -> None:
        """Gives back the pages under a view, so that a pass over the file holds little of it at a time.

        It would undo writes, so it is only for a mapping that no caller has seen.
        """
        if self._map is None or not view.size or not hasattr(mmap, "MADV_DONTNEED"):
            return
        first, end = (address - self.bytes.ctypes.data for address in _native.span(view))
        first -= first % mmap.PAGESIZE
        self._map.madvise(mmap.MADV_DONTNEED, first, end - first)
