"""A file that is opened once, so that its header and its tensors are of one version."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorway._files import system
from tensorway._files.contents import Array, Entry
from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.errors import FileError
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import dtypes
from tensorway.core.types.info import TensorInfo


def fits_in_memory(nbytes: int) -> bool:
    return nbytes < 2**24 or nbytes <= system.memory_size() // 2


def view_of(data: Array) -> View:
    """Those bytes and no others, though they may be a part of a mapping."""
    return _native.wrap(data, data.ctypes.data, data.shape, dtypes.uint8, readonly=not data.flags.writeable)


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.mmap: bool | None = True
        """What the caller asked for, which holds for the file's external data too."""
        self.mapped = True
        """Whether its parts are views of a private mapping, or else read into memory."""
        self.needs_file = False
        """Set by a format whose library goes on reading from `file`."""
        self.file = open(path, "rb")  # noqa: SIM115 - entries read it later
        self.close: Callable[[], Any] = weakref.finalize(self, self.file.close)
        self._opened = os.fstat(self.file.fileno())
        self.size = self._opened.st_size

    @cached_property
    def _mapping(self) -> Array:
        return system.map_privately(self.file.fileno(), self.size) if self.size else np.empty(0, np.uint8)

    def release(self) -> None:
        """Trades the descriptor, of which a process has few, for a mapping of the same version."""
        if not self.needs_file:
            _ = self._mapping
            self.close()

    def is_current(self) -> bool:
        """Whether its path still leads to the file that was opened."""
        try:
            return os.path.samestat(self._opened, os.stat(self.path))
        except FileNotFoundError:
            return False

    def part(self, name: str, offset: int, nbytes: int) -> Callable[[], Array]:
        """Checks that the bytes are there, and gives the function that reads them."""
        if min(offset, nbytes) < 0 or offset + nbytes > self.size:
            raise FileError(
                f"{name!r} needs {offset + nbytes:,} bytes of {self.path.name!r}, which has only "
                f"{self.size:,}: the file is truncated, or its header is wrong"
            )
        return partial(self._read, offset, nbytes)

    def _read(self, offset: int, nbytes: int) -> Array:
        if self.mapped:
            return self._mapping[offset : offset + nbytes]
        data = _native.to_ndarray(_native.empty([nbytes], "uint8", "cpu", False))
        if self.file.closed:
            data[:] = mapped = self._mapping[offset : offset + nbytes]
            self.evict(_native.read(mapped))
            return data
        self.file.seek(offset)
        count, now = self.file.readinto(data.data), os.fstat(self.file.fileno())
        if (count, now.st_size, now.st_mtime_ns) != (nbytes, self.size, self._opened.st_mtime_ns):
            raise FileError("another program changed it while it was being read")
        return data

    def entry(self, name: str, offset: int, info: TensorInfo) -> Entry:
        data = self.part(name, offset, info.nbytes)
        shape, dtype = info.shape, info.dtype

        def read() -> Tensor:
            return _native.to_tensor(_native.as_strided(view_of(data()), shape, dtype))

        return Entry(shape, dtype, read, done=self.evict)

    def evict(self, view: View) -> None:
        """Gives back the pages under a view, so that a pass over the file holds little of it at a time.

        It would undo writes, so it is only for a mapping that no caller has seen.
        """
        if "_mapping" in vars(self) and view.size:
            start, (first, end) = self._mapping.ctypes.data, _native.span(view)
            if start <= first and end <= start + self.size:
                # A fault maps its neighbours too, among them pages that were given back before.
                system.evict(max(first - 2**21, start), min(end + 2**16, start + self.size))
