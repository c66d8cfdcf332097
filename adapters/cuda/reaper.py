"""Lets go of memory once the work that uses it is done, on a thread of its own, so that no caller waits.

Only an event that has happened shows that. After an error of any kind, the memory is kept.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from tensorway.adapters.cuda.events import Event, Source, beside_captures, is_capturing, xla_may_be_capturing
from tensorway.core.errors import TensorwayError
from tensorway.core.types.device import Device

_POLL_SECONDS = 0.0005
_RETRY_SECONDS = 1.0
_PATIENCE_SECONDS = 5  # a stream may be waiting for the very thread that waits here


@dataclass(slots=True)
class _Held:
    memory: object
    users: Callable[[], Sequence[Source]]
    events: list[Event] = field(default_factory=list)
    met_capture: bool = False
    """Only the program's threads can tell when it has finished capturing, so ours does not try again."""

    def record(self, insists: bool) -> bool:
        """Whether it now has its events. insists: even where XLA may be capturing."""
        with suppress(Exception):  # one that left a destructor would release the memory
            users = self.users()
            self.met_capture = any(map(is_capturing, users))
            is_wide = any(isinstance(each, Device) for each in users)
            if not self.met_capture and (insists or not (is_wide and xla_may_be_capturing())):
                self.events = [Event(each) for each in users]
                return True
        return False

    def is_done(self) -> bool:
        while self.events and self.events[-1].has_happened():
            self.events.pop()
        return not self.events


class Reaper:
    def __init__(self) -> None:
        # Destructors call `hold`, at any point of any thread. Only these two take no lock.
        self._arrivals: SimpleQueue[_Held | threading.Event | None] = SimpleQueue()
        self._unrecorded: deque[_Held] = deque()
        # What waits for the same streams is done in order, and holds up nothing else.
        self._lines: dict[Hashable, deque[_Held]] = {}
        self._process, self._stopped = os.getpid(), False
        self._thread = threading.Thread(target=self._run, name="tensorway-cuda-reaper", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def _is_running(self) -> bool:
        return not self._stopped and os.getpid() == self._process  # CUDA does not work after a fork

    def hold(
        self,
        memory: object,
        users: Callable[[], Sequence[Source]],
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        """Keeps the object until the work that is queued on its users is done."""
        if not is_finalizing() and os.getpid() == self._process and self._submit(_Held(memory, users), False):
            self.catch_up()

    def _submit(self, held: _Held, insists: bool) -> bool:
        if not (is_recorded := held.record(insists)):
            self._unrecorded.append(held)
        self._arrivals.put(held if is_recorded else None)
        return is_recorded

    def catch_up(self, insists: bool = False) -> None:
        """Records the events that had to be put off, if this is a better moment."""
        is_ours = threading.get_ident() == self._thread.ident
        with suppress(IndexError):  # another thread is at it too
            for _ in range(len(self._unrecorded)):
                held = self._unrecorded.popleft()
                if is_ours and held.met_capture:
                    self._unrecorded.append(held)
                elif not self._submit(held, insists) and not insists:
                    return

    def drain(self) -> None:
        """Waits, for a few seconds at most, until all is let go that can be."""
        if threading.current_thread() is not self._thread and self._is_running():
            self.catch_up(insists=True)
            done = threading.Event()
            self._arrivals.put(done)
            done.wait(_PATIENCE_SECONDS)

    def _stop(self) -> None:
        """A thread that is ended inside a framework's destructor aborts the process."""
        if self._is_running():
            self._stopped = True
            self._arrivals.put(None)
            self._thread.join(_PATIENCE_SECONDS)

    def _run(self) -> None:
        waiters: list[threading.Event] = []
        settled = time.monotonic()
        with beside_captures():
            while not self._stopped:
                was_settled = not self._unrecorded
                self._admit(waiters, None if was_settled else _RETRY_SECONDS)
                self._release()
                if was_settled:
                    settled = time.monotonic()
                if time.monotonic() - settled >= _RETRY_SECONDS or (waiters and not self._lines):
                    self.catch_up(insists=True)
                    self._admit(waiters, 0)
                    settled = time.monotonic()
                if self._lines:
                    time.sleep(_POLL_SECONDS)
                while waiters and not self._lines:
                    waiters.pop().set()

    def _admit(self, waiters: list[threading.Event], timeout: float | None) -> None:
        with suppress(Empty):
            arrival = self._arrivals.get(not self._lines, timeout)
            while True:
                if isinstance(arrival, threading.Event):
                    waiters.append(arrival)
                elif arrival:
                    line = tuple(event.source for event in arrival.events)
                    self._lines.setdefault(line, deque()).append(arrival)
                arrival = self._arrivals.get_nowait()

    def _release(self) -> None:
        for key, line in list(self._lines.items()):
            try:
                while line and not self._stopped and line[0].is_done():
                    line.popleft()
            except TensorwayError:
                self._unrecorded.append(line.popleft())
            if not line:
                del self._lines[key]
