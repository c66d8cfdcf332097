"""Lets go of memory once the work that uses it is done, on a thread of its own, so that no caller waits."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from cuda.bindings import driver as cu

from tensorway.adapters.cuda.contexts import Event
from tensorway.core.errors import TensorwayError

_POLL_SECONDS = 0.0005
_PATIENCE_SECONDS = 5  # a stream may be waiting for the very thread that waits here


@dataclass(slots=True)
class _Held:
    events: list[Event]
    memory: object

    def is_done(self) -> bool:
        while self.events and self.events[-1].has_happened():
            self.events.pop()
        return not self.events


class Reaper:
    def __init__(self) -> None:
        # Destructors call `hold`, at any point of any thread. Only a SimpleQueue is safe for that.
        self._arrivals: SimpleQueue[_Held | threading.Event] = SimpleQueue()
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
        record: Callable[[], Sequence[Event]],
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        """Keeps the object until the events that `record` gives have happened."""
        if not is_finalizing() and os.getpid() == self._process:
            with suppress(TensorwayError):  # a context that has failed runs no more work
                self._arrivals.put(_Held(list(record()), memory))

    def drain(self) -> None:
        """Waits, for a few seconds at most, until nothing is held."""
        if threading.current_thread() is not self._thread and self._is_running():
            done = threading.Event()
            self._arrivals.put(done)
            done.wait(_PATIENCE_SECONDS)

    def _stop(self) -> None:
        """A thread that is ended inside a framework's destructor aborts the process."""
        if self._is_running():
            self._stopped = True
            self._arrivals.put(threading.Event())
            self._thread.join(_PATIENCE_SECONDS)

    def _run(self) -> None:
        # Otherwise a query on this thread would spoil a graph that another is capturing.
        cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        waiters: list[threading.Event] = []
        while not self._stopped:
            self._admit(waiters)
            self._release()
            if self._lines:
                time.sleep(_POLL_SECONDS)
            while waiters and not self._lines and self._arrivals.empty():
                waiters.pop().set()

    def _admit(self, waiters: list[threading.Event]) -> None:
        with suppress(Empty):
            arrival = self._arrivals.get(block=not self._lines)
            while True:
                if isinstance(arrival, threading.Event):
                    waiters.append(arrival)
                else:
                    line = tuple(event.source for event in arrival.events)
                    self._lines.setdefault(line, deque()).append(arrival)
                arrival = self._arrivals.get_nowait()

    def _release(self) -> None:
        for key, line in list(self._lines.items()):
            while line and not self._stopped and line[0].is_done():
                line.popleft()
            if not line:
                del self._lines[key]
