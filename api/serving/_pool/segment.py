"""One process's attachment to a pool's memory, and the rule by which its bytes are in use.

Bytes are in use while some process has a lock on them, or an unopened handle has a ticket for them.
There is no count to get wrong and no list of free slots: the kernel drops a dead process's locks.
"""

from __future__ import annotations

import mmap
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.locks import RLock
from tensorway.core.tensors import pickles
from tensorway.core.types import device
from tensorway.core.types.info import TensorInfo, stored_fields
from tensorway.serving import _pickling
from tensorway.serving._errors import PoolFullError, SharedMemoryError, StaleHandleError
from tensorway.serving._pool import shared_file as _shared_file
from tensorway.serving._pool import tickets as _tickets
from tensorway.serving._pool.range_locks import LockFile, Span
from tensorway.serving._pool.shared_file import Address
from tensorway.serving._pool.tickets import Tickets
from tensorway.serving._pool.uninterrupted import in_one_call

_Result = TypeVar("_Result")

_CPU = device.to_dlpack(device.CPU)
_MUTEX: Span = (0, 1)
_OPEN: Span = (2, 3)  # the owner has a lock here until it closes the pool or ends
_SENDERS = 2**62  # past any pool's end, each sender has a lock on one byte while it lives
_TIMEOUT = _shared_file.TOKEN_BYTES
_TICKETS = 64
_DATA = -(-(_TICKETS + _tickets.NBYTES) // mmap.PAGESIZE) * mmap.PAGESIZE
_LOW_PROBES = 8
_LEAST_PATIENCE = 0.5  # seconds: the process that has the mutex may only be waiting for a core


def pauses() -> Iterator[float]:
    """The seconds between tries. A wait polls, as a process that is killed or stopped tells nobody."""
    pause = 50e-6
    while True:
        yield pause
        pause = min(2 * pause, 2e-3)


class Slot(NamedTuple):
    serial: int
    start: int
    stop: int

    @property
    def span(self) -> Span:
        return self.start, self.stop


@dataclass(eq=False)
class Lease(pickles.SharedOwner):
    """This process's hold on a slot. It ends with the last view of it, in any framework."""

    segment: Segment
    slot: Slot
    lock: object = None
    """Unlocks the slot when it is freed."""

    def bytes(self, readonly: bool = False) -> View:
        address, size = self.segment.base + self.slot.start, self.slot.stop - self.slot.start
        return _native.whole(_native.borrow_storage(address, size, _CPU, readonly, self))

    def handle(self, view: View, info: TensorInfo) -> tuple[Any, ...] | None:
        ticket = self.segment.issue(self.slot)
        return ticket and _pickling.reduce(
            "SharedTensor",
            pool=tuple(self.segment.address),
            slot=tuple(self.slot),
            ticket=ticket,
            offset=view.address - self.segment.base - self.slot.start,
            readonly=view.readonly,
            **stored_fields(info),
        )


def _in_loader_worker() -> bool:
    """PyTorch 2.13 ends a DataLoader's worker only once it will read no more of that worker's batches."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def _life_of(sender: int) -> Span:
    return _SENDERS + 2 * sender, _SENDERS + 2 * sender + 1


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
        self._timeout = memory[_TIMEOUT : _TIMEOUT + 8].view(np.float64)
        self._tickets = Tickets(memory[_TICKETS : _TICKETS + _tickets.NBYTES])
        self._cursor = _DATA
        self._threads = RLock()
        self._leave = self._locks.unlocking(_MUTEX)
        self._leases: dict[Slot, weakref.ref[Lease]] = {}
        self._sender = 0
        self._forking: list[Lease] = []
        self._for_child: LockFile | None = None
        _SEGMENTS[address.token] = self

    @property
    def is_open(self) -> bool:
        return self._file.locked(_OPEN) is not None

    def _alone(self, work: Callable[[], _Result], deadline: float | None = None) -> _Result:
        """Keeps out every other thread and process while it works. By default it waits as the pool does.

        It is no context manager, since Ctrl-C could land in that one's own code, with the locks held.
        """
        if self._threads._is_owned():  # type: ignore[attr-defined]
            raise SharedMemoryError("the pool was called from within its own call, as by a signal handler")
        waits = None
        while True:
            with self._threads:
                try:
                    if self._locks.exclude(_MUTEX):
                        return work()
                except _StillUnlocking:
                    pass
                finally:
                    self._leave()
            now = time.monotonic()
            if waits is None:
                waits, start = pauses(), now
                end = max(now + _LEAST_PATIENCE, now + self._timeout[0] if deadline is None else deadline)
            if now >= end:
                raise PoolFullError(
                    f"another process has been inside a call of this pool for {now - start:.2g} s. It may "
                    "be stopped, as by a debugger or Ctrl-Z: let it go on, or end it."
                )
            time.sleep(next(waits))

    def _lease(self, slot: Slot) -> Lease | None:
        """None if the pool is closed. A lock has no count, so all of a slot's views share one lease."""
        if known := self._leases.get(slot):
            if (lease := known()) is None:
                raise _StillUnlocking
        else:
            lease, token = Lease(self, slot), self.address.token
            closed = compress([token], self._file.found_unlocked(_OPEN))
            release = in_one_call(
                self._locks.unlocking(slot.span),
                partial(self._leases.pop, slot, None),
                then=map(_VISITED.pop, closed, [None]),
            )
            # The storage is empty, and is there to call `release`. Its owner keeps the files open until then.
            lease.lock = in_one_call(
                self._locks.sharing(slot.span),
                partial(_native.borrow_storage, self.base, 0, _CPU, True, (self._locks, self._file), release),
                partial(self._leases.__setitem__, slot, weakref.ref(lease)),
            )()
        # Asked after locking: `close` frees the pages that have no lock, and takes no mutex.
        return lease if self.is_open else None

    def take(self, size: int, deadline: float) -> Lease | None:
        """A new slot, if there is room."""

        def work() -> Lease | None:
            if (start := self._room(size)) is None:
                self._expire_orphans()
                if (start := self._room(size)) is None:
                    return None
            slot = Slot(self._tickets.serial(), start, start + size)
            self._cursor = slot.stop
            self._tickets.forget(slot.span)
            return self._lease(slot)

        return self._alone(work, deadline)

    def _room(self, size: int) -> int | None:
        gaps = self._tickets.gaps(self._data, size)
        # The lowest bytes are the likeliest to be mapped and cached. Where many slots are held,
        # going on from the last one saves a walk past them all.
        return (
            self._fit(gaps, size, _DATA, _LOW_PROBES)
            or self._fit(gaps, size, self._cursor)
            or self._fit(gaps, size, _DATA)
        )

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

        def work() -> tuple[int, int]:
            if not self._sender and _in_loader_worker():
                sender = self._tickets.serial()
                self._locks.sharing(_life_of(sender))()
                self._sender = sender
            return self._tickets.issue(slot.serial, slot.span, self._sender)

        return self._alone(work) if self.is_open else None

    def redeem(self, slot: Slot, row: int, ticket: int) -> Lease:
        def work() -> Lease | None:
            awaited = self._tickets.awaits(row, ticket)
            if not awaited and not (self._tickets.knows(slot.serial) and self._file.locked(slot.span)):
                raise StaleHandleError(
                    "the handle's slot has gone back to its pool: the handle was opened before and its "
                    "tensor dropped, or it was taken for lost while the pool was full (see handle_ttl). "
                    "Pickle the tensor once for each receiver."
                )
            lease = self._lease(slot)
            if awaited:
                self._tickets.redeem(row)
            return lease

        if self.is_open and (lease := self._alone(work)):
            return lease
        _VISITED.pop(self.address.token, None)
        raise _shared_file.gone(self.address)

    def _expire_orphans(self) -> None:
        self._tickets.expire_orphans(lambda sender: self._file.locked(_life_of(sender)))

    def expire(self, seconds: float, deadline: float) -> None:
        self._alone(partial(self._tickets.expire, seconds), deadline)

    def usage(self, deadline: float | None = None) -> tuple[list[int], int]:
        """The sizes of the free spans, and the number of unopened handles."""

        def work() -> tuple[list[int], int]:
            self._expire_orphans()
            free = self._file.unlocked(self._tickets.gaps(self._data, 1))
            return [stop - start for start, stop in free], self._tickets.unopened()

        return self._alone(work, deadline)

    def close(self) -> None:
        """Gives back every page that no view holds. It never waits, since a signal handler may call it."""
        self._locks.unlocking(_OPEN)()
        for start, stop in self._file.unlocked([self._data]):
            start += -start % mmap.PAGESIZE
            if stop < self._data[1]:
                stop -= stop % mmap.PAGESIZE
            if start < stop:
                with suppress(OSError):  # a file system that cannot does so when the file closes
                    self._map.madvise(mmap.MADV_REMOVE, start, stop - start)

    # A forked child has every view that its parent had. It needs locks of its own on them, from before
    # the parent can drop its own, and it must not keep or undo the parent's.

    def _same_locks(self) -> LockFile:
        locks = self._file.reopen()
        for span in sorted(lease.slot.span for lease in self._forking):
            locks.sharing(span)()
        return locks

    def before_fork(self) -> None:
        self._threads.acquire()
        self._forking = [lease for known in self._leases.copy().values() if (lease := known())]
        with suppress(OSError):  # out of descriptors: the child will have one to spare
            self._for_child = self._same_locks()

    def after_fork(self, in_child: bool) -> None:
        locks, self._for_child = self._for_child, None
        try:
            if in_child:
                self._sender = 0
                for slot in self._leases.keys() - {lease.slot for lease in self._forking}:
                    del self._leases[slot]  # the thread that was unlocking it is not here
                # The leases know the descriptor by its number, so the number stays.
                if locks:
                    os.dup2(locks.descriptor, self._locks.descriptor, inheritable=False)
                else:
                    self._replace_locks()
        finally:
            if locks:
                locks.close()
            self._forking = []
            self._threads.release()

    def _replace_locks(self) -> None:
        """For a child with no descriptor to spare. It has one thread, so the number is free to take again."""
        number = self._locks.descriptor
        os.close(number)
        locks = self._same_locks()
        if locks.descriptor == number:
            locks.close.detach()
        else:
            os.dup2(locks.descriptor, number, inheritable=False)


class _StillUnlocking(Exception):
    """Another thread has dropped the slot's lease, and its unlocking would undo a new lock."""


_SEGMENTS: weakref.WeakValueDictionary[bytes, Segment] = weakref.WeakValueDictionary()
_VISITED: dict[bytes, Segment] = {}
"""Other processes' pools stay mapped between messages: mapping the pages again costs more than a copy."""
_ATTACHING = RLock()
_FORKING: list[Segment] = []


def create(nbytes: int, directory: str, timeout: float) -> Segment:
    file, address = _shared_file.create(directory, _DATA + nbytes)
    with _ATTACHING:
        segment = Segment(file, address)
        segment._timeout[0] = timeout
        segment._locks.sharing(_OPEN)()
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
