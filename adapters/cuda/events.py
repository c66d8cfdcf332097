"""Events, and when one may be recorded without spoiling a graph that is being captured."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from tensorway.adapters.cuda.contexts import call, context, core_stream, handle_of
from tensorway.core.devices import streams
from tensorway.core.devices.drivers import Stream
from tensorway.core.types.device import Device

Source = Stream | Device
"""One stream, or all of a device's."""


def _index(source: Source) -> int:
    return source.index if isinstance(source, Device) else source.device.index


class Event:
    """The work that is queued on a source when the event is made."""

    def __init__(self, source: Source) -> None:
        self.source = source  # which keeps the stream alive
        with context(_index(source)) as self._owner:
            if isinstance(source, Device):
                self._event: Any = self._owner.device.create_event()
                call(cu.cuCtxRecordEvent, self._owner.handle, self._event.handle)
            else:
                self._event = core_stream(source).record()

    def precede(self, stream: Stream) -> None:
        with context(stream.device.index):
            core_stream(stream).wait(self._event)

    def has_happened(self) -> bool:
        with self._owner:
            return bool(self._event.is_done)

    def wait(self) -> None:
        with self._owner:
            self._event.sync()


def is_capturing(source: Source) -> bool:
    """Whether an event there would spoil a capture. For a device, CUDA has no way to ask about every stream.

    So this asks about the frameworks' current streams, and the legacy one, which answers for all that block.
    """
    if isinstance(source, Device):
        return any(map(is_capturing, {Stream(source), *streams.current(source)}))
    with context(source.device.index):
        status, capture = cu.cuStreamIsCapturing(handle_of(source))
    return bool(status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or (not status and capture))


def xla_may_be_capturing() -> bool:
    """XLA captures unasked, on streams that it does not show, while a call into JAX runs.

    Programs mostly make those calls on the main thread, which is not inside one while it runs our code.
    """
    return "jax_plugins" in sys.modules and threading.current_thread() is not threading.main_thread()


@contextmanager
def beside_captures() -> Iterator[None]:
    """Without this, even a query or a free on another stream spoils a capture, on any thread."""
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = call(cu.cuThreadExchangeStreamCaptureMode, mode)
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(before)
