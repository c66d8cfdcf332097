"""A Batcher's queue: when the next batch starts, and which requests are in it."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import filterfalse, islice
from math import prod
from typing import Any

from tensorway.core.errors import ClosedError
from tensorway.core.locks import RLock
from tensorway.serving import _pickling
from tensorway.serving._batching.joint_runs import Call
from tensorway.serving._errors import QueueFullError

clock = time.perf_counter  # on Windows, before Python 3.13, monotonic ticks only every 16 ms

_MOST_PADDING = 0.1
_FREE_PADDING = 32
"""Positions of padding in each input that are taken to cost less than another run."""


@_pickling.record
@dataclass(slots=True, kw_only=True)
class BatcherStats:
    """A Batcher's counters, since it was made."""

    accepted: int = 0
    rejected: int = 0
    """Requests that found the queue full."""
    cancelled: int = 0
    expired: int = 0
    failed: int = 0
    """Requests on which the model raised."""
    queued: int = 0
    """Requests that are waiting now."""
    batch_sizes: dict[int, int] = field(default_factory=Counter)
    """For each number of requests, how many batches had that many."""
    total_wait: float = 0.0
    """The seconds in the queue, over all the requests that ran."""
    longest_wait: float = 0.0
    fallback: str | None = None
    """Why it has stopped padding or batching, if it has."""

    @property
    def batches(self) -> int:
        return sum(self.batch_sizes.values())

    @property
    def mean_batch_size(self) -> float:
        return self._started / (self.batches or 1)

    @property
    def mean_wait(self) -> float:
        return self.total_wait / (self._started or 1)

    @property
    def _started(self) -> int:
        return sum(size * count for size, count in self.batch_sizes.items())


@dataclass(slots=True, eq=False)
class Request:
    call: Call
    future: Future[Any] | asyncio.Future[Any]
    arrived: float
    deadline: float
    due: float
    """When it stops waiting for company."""


class Queue:
    def __init__(self, max_batch: int, max_queue: int) -> None:
        self.max_batch, self._max_queue = max_batch, max_queue
        self.may_pad = True
        self.stats = BatcherStats()
        self._lock = RLock()  # the garbage collector may close a Batcher on any thread
        self._changed = threading.Condition(self._lock)
        self._waiting: list[Request] = []
        self._rows = 0
        self._due = 0.0
        """When the next batch starts, however small it is."""
        self._expected = max_batch
        """The number of requests that is worth waiting for."""
        self._is_idle = False
        self.closed = False

    def put(self, request: Request) -> list[Request]:
        """Returns the expired requests that made room for it."""
        dropped = []
        with self._lock:
            if self.closed:
                raise ClosedError("the batcher is closed")
            if len(self._waiting) >= self._max_queue:
                dropped = self._prune(request.arrived)
                if len(self._waiting) >= self._max_queue:
                    self.stats.rejected += 1
                    raise QueueFullError(
                        f"{self._max_queue} requests are waiting (max_queue). Try again later."
                    )
            sooner = not self._waiting or request.due < self._due
            if sooner:
                self._due = request.due
            self._waiting.append(request)
            self._rows += request.call.rows
            self.stats.accepted += 1
            if self._is_idle and (sooner or self._is_enough()):
                self._is_idle = False
                self._changed.notify()
        return dropped

    def _is_enough(self) -> bool:
        return len(self._waiting) >= self._expected or self._rows >= self.max_batch

    def _keep(self, requests: list[Request]) -> None:
        self._waiting, self._rows = requests, sum([each.call.rows for each in requests])
        self._due = min([each.due for each in requests], default=0.0)

    def _prune(self, now: float) -> list[Request]:
        """Drops the cancelled requests, and returns the expired ones."""
        kept, expired = [], []
        for request in self._waiting:
            if request.future.cancelled():
                self._start(request)
            elif request.deadline >= now:
                kept.append(request)
            elif self._start(request):
                expired.append(request)
        self.stats.expired += len(expired)
        if len(kept) < len(self._waiting):
            self._keep(kept)
        return expired

    def _start(self, request: Request) -> bool:
        """False if it was cancelled. Otherwise a concurrent Future no longer can be."""
        future = request.future
        if type(future) is not Future:
            started = not future.done()
        else:  # its owner may have given it a result
            started = (future.cancelled() or not future.done()) and future.set_running_or_notify_cancel()
        if not started:
            self.stats.cancelled += 1
        return started

    def take(self) -> tuple[list[Request], list[Request]] | None:
        """Waits for the next batch, and gives it with the expired requests. None once closed and empty."""
        with self._lock:
            while not (self._waiting and (self._is_enough() or self.closed)):
                if self.closed:
                    return None
                left = self._due - clock() if self._waiting else threading.TIMEOUT_MAX
                if left <= 0:
                    break
                self._is_idle = True
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
            now = clock()
            expired = self._prune(now)
            batch = self._pick() if self._waiting else []
            taken = set(batch)
            self._keep(list(filterfalse(taken.__contains__, self._waiting)))
            if batch := list(filter(self._start, batch)):
                stats = self.stats
                stats.batch_sizes[len(batch)] += 1
                stats.total_wait += now * len(batch) - sum([each.arrived for each in batch])
                stats.longest_wait = max(stats.longest_wait, now - batch[0].arrived)
            return batch, expired

    def ran(self, count: int) -> None:
        """Expects as many requests as are in flight now, so a lone caller never waits for company."""
        with self._lock:
            self._expected = count + len(self._waiting)

    def _pick(self) -> list[Request]:
        """The oldest request, so that none starves, and those that cost least to pad along with it."""
        oldest = self._waiting[0]
        batch, key, rows, size = [oldest], oldest.call.key, oldest.call.rows, oldest.call.size
        if key is None:
            return batch
        others: Iterable[Request] = (each for each in self._waiting[1:] if each.call.key == key)
        if not self.may_pad:
            others = (each for each in others if each.call.lengths == oldest.call.lengths)
        elif oldest.call.lengths:
            others = sorted(others, key=lambda each: max(each.call.size / size, size / each.call.size))
        longest, used, free = oldest.call.lengths, rows * size, _FREE_PADDING * len(oldest.call.lengths)
        for other in islice(others, min(2 * self.max_batch, len(self._waiting))):
            call = other.call
            if rows + call.rows > self.max_batch:
                continue
            if call.lengths:
                wider = tuple([tuple(map(max, *pair)) for pair in zip(longest, call.lengths, strict=True)])
                filled = used + call.rows * call.size
                if (rows + call.rows) * sum(map(prod, wider)) - filled > max(free, _MOST_PADDING * filled):
                    continue
                longest, used = wider, filled
            batch.append(other)
            if (rows := rows + call.rows) == self.max_batch:
                break
        return batch

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._changed.notify()

    def snapshot(self) -> BatcherStats:
        with self._lock:
            sizes = dict(sorted(self.stats.batch_sizes.items()))
            return replace(self.stats, queued=len(self._waiting), batch_sizes=sizes)
