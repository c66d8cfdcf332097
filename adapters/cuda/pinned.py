"""A bounded pool of pinned host memory, which the GPU reads and writes at the full speed of its bus."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Callable

from cuda.bindings import driver as cu

from tensorway.adapters.cuda.contexts import Context, active_contexts, call, context
from tensorway.adapters.cuda.events import Source
from tensorway.adapters.cuda.reaper import Reaper
from tensorway.core import _native
from tensorway.core._native import Storage
from tensorway.core.devices.drivers import Stream
from tensorway.core.errors import ArgumentError, OutOfMemoryError, TensorwayError
from tensorway.core.locks import RLock
from tensorway.core.types.device import Device

_LIMIT = "TENSORWAY_PINNED_MIB"


def configured_limit() -> int:
    text = os.environ.get(_LIMIT, "1024")
    if not text.isdecimal():
        raise ArgumentError(f"{_LIMIT} must be a whole number of mebibytes, not {text!r}")
    return int(text) << 20


def _rounded(size: int) -> int:
    """Four sizes for each power of two, so that blocks can be reused and waste a fifth at most."""
    granule = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 3, 0))
    return max(-(-size // granule), 1) * granule


class _Block:
    """Ordinary pages that are then pinned, so that they stay private memory after a fork."""

    def __init__(self, size: int) -> None:
        self.owner: Context = next(iter(active_contexts()), None) or context(0)
        self.storage = _native.allocate_storage(size, False, mmap.PAGESIZE)
        with self.owner:
            call(cu.cuMemHostRegister, self.storage.address, size, cu.CU_MEMHOSTREGISTER_PORTABLE)

    def unpin(self) -> None:
        with self.owner:
            cu.cuMemHostUnregister(self.storage.address)


class _Return:
    """Gives a block back when it is dropped, which the reaper does once no copy uses the block."""

    def __init__(self, block: _Block, give_back: Callable[[_Block], None]) -> None:
        self.block, self.give_back, self.process = block, give_back, os.getpid()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and os.getpid() == self.process:
            self.give_back(self.block)


class PinnedPool:
    def __init__(self, limit: int, reaper: Reaper) -> None:
        self.limit = limit
        self.total = 0
        """The bytes in the pool's blocks, lent or idle."""
        self._reaper = reaper
        self._idle: list[_Block] = []  # destructors append to it, without the lock
        self._lock = RLock()

    def lend(self, size: int, kind: int, user: Stream | None = None) -> Storage | None:
        """Memory labelled with that DLPack kind, or None if the pool is full.

        user: the only stream that will use it, if that is known.
        """
        self._reaper.catch_up()
        block = self._take(_rounded(size))
        return None if block is None else self._lent(block, size, kind, self._idle.append, user)

    def allocate(self, size: int, kind: int) -> Storage:
        """From outside the pool, if that is full."""
        if (storage := self.lend(size, kind)) is not None:
            return storage
        try:
            return self._lent(_Block(_rounded(size)), size, kind, _Block.unpin, None)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"cannot pin {size} bytes of host memory") from error

    def _take(self, size: int) -> _Block | None:
        with self._lock:
            idle = list(self._idle)
            if block := next((each for each in reversed(idle) if each.storage.size == size), None):
                self._idle.remove(block)
                return block
            if self.total - sum(each.storage.size for each in idle) + size > self.limit:
                return None
            while self.total + size > self.limit:
                oldest = self._idle.pop(0)
                self.total -= oldest.storage.size
                oldest.unpin()
            try:
                block = _Block(size)
            except TensorwayError:  # the system allows no more, and ordinary memory will do
                return None
            self.total += size
            return block

    def _lent(
        self, block: _Block, size: int, kind: int, give_back: Callable[[_Block], None], user: Stream | None
    ) -> Storage:
        def users() -> list[Source]:
            if user is not None and user.lasts:
                return [user]
            # A framework may be copying from it without blocking, as after x.cuda(non_blocking=True).
            return [Device("cuda", each.index) for each in active_contexts()]

        ticket = [_Return(block, give_back)]

        return _native.borrow_storage(
            block.storage.address,
            size,
            (kind, 0),
            False,
            None,
            lambda: self._reaper.hold(ticket.pop(), users),
        )
