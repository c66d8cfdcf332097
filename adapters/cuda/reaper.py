"""Lets go of memory once the work that uses it is done, on a thread of its own, so that no caller waits."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

from cuda.bindings import driver as cu

from tensorway.adapters.cuda.contexts import Event
from tensorway.core.errors import TensorwayError


class Reaper:
    def __init__(self) -> None:
        # Destructors call `hold`, at any point of any thread. Only a SimpleQueue is safe for that.
        self._queue: SimpleQueue[tuple[Sequence[Event], object]] = SimpleQueue()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="tensorway-cuda-reaper", daemon=True)
        self._thread.start()

    def hold(
        self,
        memory: object,
        record: Callable[[], Sequence[Event]],
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        """Keeps the object until the events that `record` gives have happened."""
        if not is_finalizing() and os.getpid() == self._process:  # CUDA does not work in the child of a fork
            with suppress(TensorwayError):  # a context that has failed runs no more work
                self._queue.put((record(), memory))

    def drain(self) -> None:
        """Waits until all that is held now has been let go."""
        if threading.current_thread() is not self._thread and os.getpid() == self._process:
            done = threading.Event()
            self._queue.put(((), done))
            done.wait()

    def _run(self) -> None:
        # Otherwise a wait on this thread would spoil a graph that another is capturing.
        cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        while True:
            events, memory = self._queue.get()
            for event in events:
                with suppress(TensorwayError):
                    event.wait()
            if isinstance(memory, threading.Event):
                memory.set()
            del memory
