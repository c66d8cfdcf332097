"""The table, in shared memory, of handles: it keeps a slot while its handle is on the way to a receiver.

A row is written under the segment's mutex, and counts only once its `slot` is set. So a process that
is killed between any two writes leaves the table sound.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorway.serving._errors import PoolFullError
from tensorway.serving._pool.range_locks import Span

CAPACITY = 2**16
_SERIAL, _ROWS = 0, 1
_COUNTERS = 8
_COLUMNS = 6
NBYTES = 8 * (_COUNTERS + _COLUMNS * CAPACITY)


class Tickets:
    """A row has a slot's serial number and span, and the ticket of a handle that is not yet opened, or 0."""

    def __init__(self, memory: np.ndarray[Any, Any]) -> None:
        words = memory.view(np.int64)
        self._counters = words[:_COUNTERS].data
        self._table = words[_COUNTERS:].reshape(_COLUMNS, CAPACITY)
        self._slot, self._ticket, self._start, self._stop, self._issued, self._sender = self._table

    def serial(self) -> int:
        """A number that this pool never gives again."""
        self._counters[_SERIAL] += 1
        return self._counters[_SERIAL]

    def issue(self, slot: int, span: Span, sender: int) -> tuple[int, int]:
        """The row and the ticket of a new handle. One with a `sender` is lost once that process ends."""
        row, ticket = self._spare_row(slot), self.serial()
        if self._slot[row] != slot:
            self._slot[row] = 0
            self._start[row], self._stop[row] = span
            self._slot[row] = slot
        self._issued[row] = time.monotonic_ns()
        self._sender[row] = sender
        self._ticket[row] = ticket
        return row, ticket

    def _spare_row(self, slot: int) -> int:
        rows = self._counters[_ROWS]
        slots, idle = self._slot[:rows], self._ticket[:rows] == 0
        # Another slot's row is taken last: it lets a handle of that slot be opened again.
        (spare,) = (idle & ((slots == slot) | (slots == 0))).nonzero()
        if spare.size:
            return int(spare[0])
        if rows < CAPACITY:
            self._counters[_ROWS] = rows + 1
            return rows
        if idle.any():
            return int(idle.argmax())
        raise PoolFullError(f"{CAPACITY} handles of this pool were pickled and are not yet opened")

    def awaits(self, row: int, ticket: int) -> bool:
        return bool(self._ticket[row] == ticket)

    def redeem(self, row: int) -> None:
        self._ticket[row] = 0

    def knows(self, slot: int) -> bool:
        """True only if none of the slot's bytes were given to another."""
        return bool((self._slot[: self._counters[_ROWS]] == slot).any())

    def forget(self, span: Span) -> None:
        """Makes the handles of every slot that overlaps the span stale."""
        if rows := self._counters[_ROWS]:
            self._slot[:rows][(self._start[:rows] < span[1]) & (self._stop[:rows] > span[0])] = 0

    def expire(self, seconds: float) -> None:
        """Gives up on the handles that have gone unopened for that long."""
        rows = self._counters[_ROWS]
        self._ticket[:rows][time.monotonic_ns() - self._issued[:rows] >= seconds * 1e9] = 0

    def expire_orphans(self, is_alive: Callable[[int], object]) -> None:
        """Gives up on the handles whose sender has ended."""
        rows = self._counters[_ROWS]
        tickets, senders = self._ticket[:rows], self._sender[:rows]
        for sender in set(senders[tickets != 0].tolist()) - {0}:
            if not is_alive(sender):
                tickets[senders == sender] = 0

    def unopened(self) -> int:
        return int(np.count_nonzero(self._ticket[: self._counters[_ROWS]]))

    def gaps(self, within: Span, size: int) -> list[Span]:
        """In order, the spans of `size` bytes or more that no unopened handle keeps."""
        (rows,) = self._ticket[: self._counters[_ROWS]].nonzero()
        if not rows.size:
            return [within]
        # Slots are the same or apart, so their starts and stops sort alike.
        starts = np.concatenate(([within[0]], np.sort(self._stop[rows])))
        stops = np.concatenate((np.sort(self._start[rows]), [within[1]]))
        wide = stops - starts >= size
        return list(zip(starts[wide].tolist(), stops[wide].tolist(), strict=True))
