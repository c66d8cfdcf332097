"""Linux's locks on byte ranges of a file. They belong to an open file, and end when its process does."""

from __future__ import annotations

import os
import struct
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from operator import call

from tensorway.serving._pool.uninterrupted import Step

if sys.platform == "linux":
    import fcntl

Span = tuple[int, int]
"""The first byte, and the one after the last."""

_FLOCK = struct.Struct("hhqqi4x")


class LockFile:
    """An open file that closes, and so drops its locks, when it is collected."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False  # later exit handlers may still use tensors

    def reopen(self) -> LockFile:
        """The same file with locks of its own, which dup() would not give."""
        return LockFile(os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDWR))

    def _step(self, command: int, kind: int, span: Span) -> Callable[[], bytes]:
        start, stop = span
        request = _FLOCK.pack(kind, os.SEEK_SET, start, stop - start, 0)
        return partial(fcntl.fcntl, self.descriptor, command, request)  # type: ignore[return-value]

    # These three give a step that runs no Python. See uninterrupted.py.

    def sharing(self, span: Span) -> Step:
        return self._step(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, span)

    def unlocking(self, span: Span) -> Step:
        return self._step(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, span)

    def found_unlocked(self, span: Span) -> Iterator[bool]:
        """One answer, which is looked up only when it is asked for."""
        replies = map(call, [self._step(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, span)])
        return map(bytes.startswith, replies, [struct.pack("h", fcntl.F_UNLCK)])

    def exclude(self, span: Span) -> bool:
        """Locks the span, unless another open file has a lock there."""
        try:
            self._step(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, span)()
        except BlockingIOError:
            return False
        return True

    def locked(self, span: Span) -> Span | None:
        """Some lock of another open file that overlaps the span."""
        kind, _, start, length, _ = _FLOCK.unpack(self._step(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, span)())
        return None if kind == fcntl.F_UNLCK else (start, start + length)

    def unlocked(self, spans: list[Span]) -> list[Span]:
        """The parts of the spans on which no other open file has a lock."""
        found, todo = [], list(spans)
        while todo:
            start, stop = todo.pop()
            if start >= stop:
                continue
            if lock := self.locked((start, stop)):
                todo += [(start, lock[0]), (lock[1], stop)]
            else:
                found.append((start, stop))
        return found
