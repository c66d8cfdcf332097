"""Which streams use a device's memory, so that each is ordered after the others and none is left behind."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tensorway.core import _native, frameworks
from tensorway.core._native import Storage, View
from tensorway.core.devices import drivers
from tensorway.core.devices.drivers import LEGACY, Stream
from tensorway.core.errors import ArgumentError
from tensorway.core.types.device import Device

_MAX_STREAMS = 16


def given(device: Device, stream: Any) -> Stream:
    """A stream as a caller names it: None, a handle, or a framework's stream."""
    if stream is None:
        return Stream(device)
    if hasattr(stream, "__cuda_stream__"):
        return Stream(device, stream.__cuda_stream__()[1] or LEGACY, stream)
    for name in ("cuda_stream", "ptr"):  # PyTorch and CuPy, before they had that method
        if isinstance(handle := getattr(stream, name, None), int):
            return Stream(device, handle or LEGACY, stream)
    if hasattr(stream, "stream_id"):
        return Stream(device, _native_handle(stream) or LEGACY, stream)
    if type(stream) is not int or not 0 <= stream < 2**64:
        raise ArgumentError(f"a stream must be a framework's stream or its handle, not {stream!r}")
    return of_consumer(device, stream)


def _native_handle(stream: Any) -> int:
    """That of a torch.Stream, which may be any device's."""
    try:
        return int(stream.native_handle)
    except (AttributeError, RuntimeError) as error:
        raise ArgumentError(
            f"{stream!r} tells no handle: it is not a GPU's, or PyTorch is too old. Pass a torch.cuda.Stream."
        ) from error


def current(device: Device) -> list[Stream]:
    """The streams on which this thread's next work will run, in the frameworks that tell."""
    return list(filter(None, (backend.stream(device) for backend in frameworks.loaded_backends())))


def of_consumer(device: Device, handle: Any) -> Stream:
    """A bare handle may be destroyed at any time, unless it is one that a framework shows us."""
    stream = Stream(device, handle or LEGACY)
    if stream.lasts:
        return stream
    return next((each for each in current(device) if each == stream), stream)


class Lease:
    """Owns a device's memory for its views, and lets go once the streams that used it are done."""

    __slots__ = (
        "download",
        "memory",
        "producer",
        "ready",
        "reuse_stream",
        "streams",
        "sync_on_free",
        "unknown_consumer",
        "unknown_writer",
        "used",
    )

    def __init__(
        self,
        memory: Storage,
        ready: Stream,
        reuse_stream: Stream | None,
        producer: Callable[[Any], object] | None,
    ) -> None:
        self.memory = memory
        self.ready = ready
        self.reuse_stream = reuse_stream
        """The stream on which its allocator will reuse the memory after we let go, if that is known."""
        self.producer = producer
        """Orders a consumer's stream after the data, where there is no driver to do it."""
        self.download: Callable[[View], View] | None = None
        """Has the producer copy a view to the host, where nothing else can."""
        self.streams = {ready: True}
        """The streams that may use the memory, and whether each may write to it."""
        self.used = False
        """Whether work other than its owner's may still be queued on it."""
        self.unknown_writer = False
        """Whether its owner may write to it, or donate it, on a stream that we do not know."""
        self.unknown_consumer = False
        """Whether it was lent to a consumer whose stream we cannot name later."""
        self.sync_on_free = False
        """Whether freeing must wait for every stream, as a framework may use our memory on any of its own."""

    def join(self, stream: Stream, writes: bool) -> None:
        stream = stream.for_any_thread
        if not stream.lasts and stream not in self.streams:
            self.unknown_consumer = True
            return
        # Another thread may be reading this dict, so an update never removes or downgrades an entry.
        if not self.streams.setdefault(stream, writes) and writes:
            self.streams[stream] = True
        if len(self.streams) > _MAX_STREAMS:  # as when each request makes a stream of its own
            oldest = next(each for each in list(self.streams) if each != self.ready)
            self.sync_on_free = True
            if driver := drivers.find(oldest.device):
                driver.order(oldest, self.ready)
            self.streams.pop(oldest, None)

    def before(self, stream: Stream | None, writes: bool) -> list[Stream]:
        """The streams whose work must come first."""
        return [each for each, wrote in list(self.streams.items()) if (wrote or writes) and each != stream]

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self.used or is_finalizing():
            return
        others = self.before(self.reuse_stream, True)
        on_any = self.unknown_consumer or self.sync_on_free or not all(each.lasts for each in others)
        if (on_any or others) and (driver := drivers.find(self.ready.device)):
            driver.hold(self.memory, self.ready.device, None if on_any else others)


def _lease(view: View) -> Lease | None:
    owner = None if view.device.on_host else _native.owner(view)
    return owner if isinstance(owner, Lease) else None


def track(
    view: View, stream: Stream, *, reused_there: bool = False, producer: Callable[[Any], object] | None = None
) -> View:
    """The view, knowing that its data becomes ready on the stream where its owner works.

    reused_there: the owner will not reuse the memory before that stream's work on it is done.
    """
    if view.device.on_host:
        return view
    if lease := _lease(view):
        if not stream.lasts and stream not in lease.streams and (driver := drivers.find(view.device)):
            driver.order(stream, lease.ready)  # now, while the handle is good
        lease.join(stream, not view.readonly)
        return view
    stream = stream.for_any_thread
    lease = Lease(view.buffer, stream, stream if reused_there else None, producer)
    # On a GPU, XLA refuses to donate an array that is still exported. So no read of it may outlast our call.
    lease.unknown_writer = view.readonly and producer not in (None, _already_there)
    return _native.with_owner(view, lease)


def track_foreign(
    view: View,
    stream: Stream,
    producer: Callable[[Any], object] | None = None,
    download: Callable[[View], View] | None = None,
) -> View:
    """As `track`, for an owner whose own stream we do not know."""
    known = _lease(view)
    view = track(view, stream, producer=producer or _already_there)
    if not known and (lease := _lease(view)):
        lease.unknown_writer |= not view.readonly
        lease.download = download
    return view


def downloader(view: View) -> Callable[[View], View] | None:
    lease = _lease(view)
    return lease.download if lease else None


def _already_there(stream: object) -> None:
    """A bare capsule or address has nobody to ask."""


def _order(lease: Lease, stream: Stream, writes: bool) -> None:
    earlier = lease.before(stream, writes)
    if not earlier:
        return
    if lease.producer is None or drivers.find(stream.device):
        driver = drivers.require(stream.device, "order one stream after another")
        for each in earlier:
            driver.order(each, stream)
    elif stream != lease.ready:
        lease.producer(None if stream.handle == LEGACY else stream.handle)


def lend(view: View, stream: Stream | None, writes: bool) -> None:
    """Orders a consumer after the data. For one that has no stream, the host waits."""
    if not (lease := _lease(view)):
        return
    writes = writes and not view.readonly
    if stream is None:
        for each in lease.before(None, writes):
            drivers.require(view.device, "wait for the tensor's stream").wait(each)
        lend_unordered(view)
        return
    lease.used = True
    _order(lease, stream, writes)
    lease.join(stream, writes)
    lease.sync_on_free |= isinstance(_native.owner(_native.whole(lease.memory)), Allocation)


def lend_unordered(view: View) -> None:
    """Notes a consumer that orders itself, on a stream that it does not name."""
    if lease := _lease(view):
        lease.used = lease.unknown_consumer = True


class Allocation:
    """The base of what owns the memory that a driver allocated."""

    __slots__ = ()


def ready(view: View) -> Stream | None:
    """The view's own stream, once it has been ordered after every other that may have written."""
    lease = _lease(view)
    if lease is None:
        return None
    if len(lease.streams) > 1 and drivers.find(view.device):
        lease.used = True
        _order(lease, lease.ready, False)
    return lease.ready


def on(view: View, stream: Stream) -> View:
    """The view with that as its own stream. To any other view of the memory, it is one more consumer."""
    lease = _lease(view)
    if lease is None:
        return track(view, stream)
    lend(view, stream, writes=True)
    own = Lease(view.buffer, stream.for_any_thread, None, lease.producer)
    own.download = lease.download
    return _native.with_owner(view, own)


def note_allocation(view: View) -> None:
    """The framework has just allocated this memory on the view's stream, and will reuse it there."""
    if lease := _lease(view):
        lease.reuse_stream = lease.ready


def beside(view: View) -> Stream:
    """The stream for new memory that is made from the view."""
    lease, device = _lease(view), drivers.processor(view.device)
    return replace(lease.ready, device=device) if lease and lease.ready.lasts else Stream(device)


@contextmanager
def working(source: View, destination: View) -> Iterator[Stream]:
    """A stream for our own work, in order with all that came before on either tensor and all that follows."""
    sides = ((destination, True), (source, False))
    leases = [(lease, writes) for view, writes in sides if (lease := _lease(view))]
    stream = leases[0][0].ready
    for lease, writes in leases:
        _order(lease, stream, writes)
        if writes and lease.unknown_consumer and (driver := drivers.find(stream.device)):
            driver.order(lease.ready.device, stream)
    is_finished = False
    try:
        yield stream
        is_finished = destination.device.on_host  # a download returns when the data has arrived
    finally:
        if not is_finished:
            _follow(leases, stream)


def _follow(leases: list[tuple[Lease, bool]], stream: Stream) -> None:
    """Orders each lease's other users after the work just queued, which wrote to it or not.

    If the host has to wait for that work, nothing of it is left to hold the memory for.
    """
    driver, is_finished = drivers.find(stream.device), False
    try:
        if driver and any(lease.unknown_writer or lease.unknown_consumer for lease, _ in leases):
            driver.wait(stream)
            is_finished = True
        elif driver:
            for lease, wrote in leases:
                for each in lease.before(stream, wrote):
                    driver.order(stream, each)
    finally:
        for lease, _ in [] if is_finished else leases:
            lease.used = True


def give_back(view: View, stream: Stream) -> None:
    """Orders whoever may write to the view after the work that a borrower has queued on that stream."""
    if lease := _lease(view):
        _follow([(lease, False)], stream)
