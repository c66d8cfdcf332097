"""One process's attachment to a pool's memory, and the rule by which its bytes are in use.

Bytes are in use while some process has a lock on them, or an unopened handle has a ticket for them.
There is no count to get wrong and no list of free slots: the kernel drops a dead process's locks.
"""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

import numpy as np

from tensorway.serving._errors import SharedMemoryError, StaleHandleError
from tensorway.serving._pool import shared_file as _shared_file
from tensorway.serving._pool import tickets as _tickets
from tensorway.serving._pool.range_locks import LockFile, Span
from tensorway.serving._pool.shared_file import Address
from tensorway.serving._pool.tickets import Tickets

_Held = TypeVar("_Held")

_MUTEX: Span = (0, 1)
_OPEN: Span = (2, 3)  # the owner has a lock here until it closes the pool or ends
_TICKETS = 64
_DATA = -(-(_TICKETS + _tickets.NBYTES) // mmap.PAGESIZE) * mmap.PAGESIZE
_LOW_PROBES = 8


class Slot(NamedTuple):
    serial: int
    start: int
    stop: int

    @property
    def span(self) -> Span:
        return self.start, self.stop


class Segment:
    def __init__(self, file: LockFile, address: Address) -> None:
        self.address = address
        # A mapping keeps its open file alive, in forked children too, so that one never takes a lock.
        # It therefore sees this process's locks beside the others'.
        self._file = file
        try:
            self._locks = file.reopen()
            self._map = mmap.mmap(file.descriptor, 0)
        except OSError as error:
            raise SharedMemoryError(f"cannot map the pool of process {address.pid}: {error}") from None
        memory = np.frombuffer(self._map, np.uint8)
        self.base: int = memory.ctypes.data
        self.nbytes = memory.size - _DATA
        self._data: Span = (_DATA, memory.size)
        self._tickets = Tickets(memory[_TICKETS : _TICKETS + _tickets.NBYTES])
        self._cursor = _DATA
        self._threads = threading.Lock()
        self._holds: dict[Span, int] = {}
        self._dropped: deque[Span] = deque()
        self._closing = False
        self._for_child: LockFile | None = None
        _SEGMENTS[address.token] = self

    @property
    def is_open(self) -> bool:
        return self._file.locked(_OPEN) is not None

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Keeps out every other thread and process."""
        try:
            with self._threads:
                self._unlock_dropped()
                try:
                    self._locks.exclude(_MUTEX)
                    yield
                finally:
                    self._locks.unlock(_MUTEX)
        finally:
            self._settle()

    def _hold(self, slot: Slot, wrap: Callable[[Segment, Slot], _Held]) -> _Held:
        self._locks.share(slot.span)
        self._holds[slot.span] = self._holds.get(slot.span, 0) + 1
        return wrap(self, slot)

    def release(self, span: Span) -> None:
        """It never waits, since the garbage collector may call it on a thread that is inside `_alone`."""
        self._dropped.append(span)
        self._settle()
        if not self._holds and self.address.token in _VISITED and not self.is_open:
            _VISITED.pop(self.address.token, None)

    def _settle(self) -> None:
        """Does the work that could not wait for its turn, unless a thread is inside and will do it next."""
        while (self._dropped or self._closing) and self._threads.acquire(blocking=False):
            try:
                self._unlock_dropped()
                if self._closing:
                    self._closing = False
                    self._free_pages()
            finally:
                self._threads.release()

    def _unlock_dropped(self) -> None:
        while self._dropped:
            span = self._dropped.popleft()
            self._holds[span] -= 1
            if not self._holds[span]:
                del self._holds[span]
                self._locks.unlock(span)

    def take(self, size: int, wrap: Callable[[Segment, Slot], _Held]) -> _Held | None:
        """A new slot, if there is room. `wrap` makes what will release it."""
        with self._alone():
            if not self.is_open:
                return None
            gaps = self._tickets.gaps(self._data, size)
            # The lowest bytes are the likeliest to be mapped and cached. Where many slots are held,
            # going on from the last one saves a walk past them all.
            start = (
                self._fit(gaps, size, _DATA, _LOW_PROBES)
                or self._fit(gaps, size, self._cursor)
                or self._fit(gaps, size, _DATA)
            )
            if start is None:
                return None
            slot = Slot(self._tickets.serial(), start, start + size)
            self._cursor = slot.stop
            self._tickets.forget(slot.span)
            return self._hold(slot, wrap)

    def _fit(self, gaps: list[Span], size: int, lowest: int, probes: float = float("inf")) -> int | None:
        for start, stop in gaps:
            start = max(start, lowest)
            while start + size <= stop and probes:
                lock = self._file.locked((start, start + size))
                if lock is None:
                    return start
                start, probes = lock[1], probes - 1
        return None

    def issue(self, slot: Slot) -> tuple[int, int] | None:
        """A handle's row and ticket, which keep the slot until it is opened. None if the pool is closed."""
        with self._alone():
            return self._tickets.issue(slot.serial, slot.span) if self.is_open else None

    def redeem(self, slot: Slot, row: int, ticket: int, wrap: Callable[[Segment, Slot], _Held]) -> _Held:
        with self._alone():
            if not self.is_open:
                _VISITED.pop(self.address.token, None)
                raise _shared_file.gone(self.address)
            awaited = self._tickets.awaits(row, ticket)
            if not awaited and not (self._tickets.knows(slot.serial) and self._file.locked(slot.span)):
                raise StaleHandleError(
                    "the handle's slot has gone back to its pool: the handle was opened before and its "
                    "tensor dropped, or it lay unopened past handle_ttl while the pool was full. Pickle the "
                    "tensor once for each receiver."
                )
            held = self._hold(slot, wrap)
            if awaited:
                self._tickets.redeem(row)
            return held

    def expire(self, seconds: float) -> None:
        with self._alone():
            self._tickets.expire(seconds)

    def usage(self) -> tuple[list[int], int]:
        """The sizes of the free spans, and the number of unopened handles."""
        with self._alone():
            free = self._file.unlocked(self._tickets.gaps(self._data, 1))
            return [stop - start for start, stop in free], self._tickets.unopened()

    def close(self) -> None:
        """Like `release`, it never waits for a thread, since a signal handler may call it."""
        self._locks.unlock(_OPEN)
        self._closing = True
        self._settle()

    def _free_pages(self) -> None:
        """Gives back every page that no view holds, even while other processes have it mapped."""
        try:
            self._locks.exclude(_MUTEX)
            for start, stop in self._file.unlocked([self._data]):
                start += -start % mmap.PAGESIZE
                if stop < self._data[1]:
                    stop -= stop % mmap.PAGESIZE
                if start < stop:
                    with suppress(OSError):  # a file system that cannot does so when the file closes
                        self._map.madvise(mmap.MADV_REMOVE, start, stop - start)
        finally:
            self._locks.unlock(_MUTEX)

    # A forked child has every view that its parent had. It needs locks of its own on them, from before
    # the parent can drop its own, and it must not keep or undo the parent's.

    def _same_holds(self) -> LockFile:
        locks = self._file.reopen()
        for span in sorted(self._holds):
            locks.share(span)
        return locks

    def before_fork(self) -> None:
        self._threads.acquire()
        with suppress(OSError):  # out of descriptors: the child will have one to spare
            self._for_child = self._same_holds()

    def after_fork(self, in_child: bool) -> None:
        locks, self._for_child = self._for_child, None
        try:
            if in_child:
                self._locks.close()
                self._locks = locks or self._same_holds()
            elif locks:
                locks.close()
        finally:
            self._threads.release()
        self._settle()


_SEGMENTS: weakref.WeakValueDictionary[bytes, Segment] = weakref.WeakValueDictionary()
_VISITED: dict[bytes, Segment] = {}
"""Other processes' pools stay mapped between messages: mapping the pages again costs more than a copy."""
_ATTACHING = threading.RLock()
_FORKING: list[Segment] = []


def create(nbytes: int, directory: str) -> Segment:
    file, address = _shared_file.create(directory, _DATA + nbytes)
    with _ATTACHING:
        segment = Segment(file, address)
        segment._locks.share(_OPEN)
    return segment


def attach(address: Address) -> Segment:
    if segment := _VISITED.get(address.token):
        return segment
    with _ATTACHING:
        segment = _SEGMENTS.get(address.token)
        if segment is None:
            for token, other in list(_VISITED.items()):
                if not other.is_open:
                    _VISITED.pop(token, None)
            segment = _VISITED[address.token] = Segment(_shared_file.find(address), address)
        return segment


def _before_fork() -> None:
    _ATTACHING.acquire()
    for segment in list(_SEGMENTS.values()):
        segment.before_fork()
        _FORKING.append(segment)


def _after_fork(in_child: bool) -> None:
    try:
        while _FORKING:
            _FORKING.pop().after_fork(in_child)
    finally:
        _ATTACHING.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )
