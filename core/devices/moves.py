"""The planner's work on devices: moving, allocating and copying.

A driver does it where there is one, and otherwise a framework that drives both ends.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorway.core import _native, frameworks
from tensorway.core._native import Mode, StridedShape, Trait, Transform, View
from tensorway.core.copy.reasons import Reason, reasons_for
from tensorway.core.devices import drivers, streams, transfers
from tensorway.core.devices.backend import DeviceBackend
from tensorway.core.devices.drivers import Loops, Stream
from tensorway.core.errors import DeviceError, OutOfMemoryError
from tensorway.core.types import device, dtypes
from tensorway.core.types.device import CPU, Device
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape

ALIGNMENT = 64
_DRIVER_ALIGNMENT = 256
_UNFIT_RESULT = Trait.NOT_DENSE | Trait.READ_ONLY | Trait.SCATTERED | Trait.ENCODINGS


def _settle_bools(moved: View) -> None:
    """Bytes cross the bus as they are, but every copy gives bools of 0 or 1."""
    if moved.dtype is not dtypes.bool:
        return
    if not moved.device.on_host:
        transfers.run(moved, moved, Transform(Mode.STORAGE))
    elif _native.traits(_native.with_bools_checked(moved)) & Trait.LOOSE_BOOLS:
        codes = _native.to_ndarray(moved).view("uint8")
        codes.clip(0, 1, out=codes)


@dataclass(slots=True)
class Move:
    """By the driver, which carries dense bytes."""

    device: Device

    def carry(
        self, view: View, value: object = None, target: DeviceBackend | None = None
    ) -> tuple[Any, View]:
        """The target's value, if the target allocated the copy, and a dense copy on the device.

        `value` is the framework's value under the view, if there is one.
        """
        if _native.traits(view) & (Trait.NOT_DENSE | Trait.SCATTERED | Trait.ENCODINGS & ~Trait.UNPACKED):
            view = _native.dense_copy(view)
        shape = StridedShape(view.shape, view.dtype, None, _native.traits(view) & Trait.UNPACKED)
        result, moved = allocate(shape, view, self.device, target)
        transfers.copy(view, moved)
        if not view.device.on_host:  # the planner has checked those on the host
            _settle_bools(moved)
        _native.set_metadata(moved, view._metadata)
        return result, moved


@dataclass(slots=True)
class FrameworkMove(Move):
    carrier: DeviceBackend

    def carry(
        self, view: View, value: object = None, target: DeviceBackend | None = None
    ) -> tuple[Any, View]:
        if not self.carrier.owns(value):
            if unfit := reasons_for(view, (self.carrier.refuses | Trait.ENCODINGS) & ~Trait.READ_ONLY):
                raise DeviceError(
                    f"{self.carrier.name} cannot fetch it from {view.device}: {'; '.join(unfit)}"
                )
            value = self.carrier.receive(view, writes=False)
        moved, copied = _native.describe(self.carrier.transfer(value, self.device))
        if copied:
            raise DeviceError(f"{self.carrier.name} cannot share what it moved: {copied}")
        if moved.device.on_host:
            _settle_bools(moved)
        _native.set_metadata(moved, view._metadata)
        return None, moved

    def assign(self, view: View, destination: View) -> None:
        """Writes dense host memory into a tensor on the device, of the same shape and dtype."""
        self.carrier.require(view.dtype, view.shape)
        if unfit := reasons_for(destination, self.carrier.refuses):
            raise DeviceError(f"{self.carrier.name} cannot write to it on {self.device}: {'; '.join(unfit)}")
        self.carrier.assign(self.carrier.receive(destination), self.carrier.receive(view))


@dataclass(slots=True)
class ProducerMove(Move):
    """To the host, by the DLPack producer that the memory came from."""

    download: Callable[[View], View]

    def carry(
        self, view: View, value: object = None, target: DeviceBackend | None = None
    ) -> tuple[Any, View]:
        moved = _native.with_bools_checked(self.download(view))
        _native.set_metadata(moved, view._metadata)
        is_fit = not _native.traits(moved) & _UNFIT_RESULT and not moved.address % ALIGNMENT
        return None, moved if is_fit and moved.nbytes == moved.buffer.size else _native.dense_copy(moved)


@dataclass(slots=True)
class PlannedMove:
    """What native/convert/ reads of a move. By default, the kernel runs first, where the tensor lies."""

    route: Move
    reason: Reason
    refuses: int
    """The traits that the kernel must resolve."""
    holder: DeviceBackend
    """The framework in whose form the kernel writes."""
    comes_first: bool = False
    """Whether the kernel has to wait until the data has arrived on the host."""
    by_kernel: bool = False
    """Whether the kernel makes the move itself, by writing straight into pinned memory."""


def plan_move(
    view: View,
    wanted: Device | None,
    source: DeviceBackend | None,
    target: DeviceBackend,
    dtype: DType,
    shape: Shape,
) -> PlannedMove | None:
    """The move that brings the view to the wanted device as that dtype and shape, or None if it is there."""
    here = view.device
    route = _route(view, wanted, source, target)
    if not (there := route.device if route else here).on_host:
        target.require_on(there, dtype, shape)
    if route is None:
        return None
    reason = Reason(f"it moves from {here} to {there}", "device", asked=wanted is not None)
    if isinstance(route, ProducerMove):
        return PlannedMove(route, reason, target.refuses & Trait.BIT_PACKED, target, comes_first=True)
    if not isinstance(route, FrameworkMove):
        refuses = Trait.NOT_DENSE | Trait.LOOSE_BOOLS | target.refuses & (Trait.ENCODINGS | Trait.BIT_PACKED)
        return PlannedMove(route, reason, refuses, target, by_kernel=here.on_host and there.on_host)
    if here.on_host:
        route.carrier.require(dtype, shape)
        return PlannedMove(route, reason, route.carrier.refuses & ~Trait.READ_ONLY, route.carrier)
    route.carrier.require(view.dtype, view.shape)
    return PlannedMove(route, reason, target.refuses & Trait.BIT_PACKED, target, comes_first=True)


def require_kernel(here: Device, move: PlannedMove | None, reasons: list[Reason]) -> None:
    """Raises unless a kernel can copy a tensor on that device: there, or once it is on the host."""
    if not drivers.find(here) and not (move and move.route.device.on_host):
        raise DeviceError(
            f"the tensor is on {here} and needs a copy, because {'; '.join(reasons)}, but "
            f"{(drivers.absence(here) or 'tensorway has no kernel for that device')}. "
            "Do that step in the tensor's own framework, or pass device='cpu'."
        )


def _route(
    view: View, wanted: Device | None, source: DeviceBackend | None, target: DeviceBackend
) -> Move | None:
    here = view.device
    if wanted is None and here.on_host and not target.reaches(here):
        return find(here, target.default_device(), source, target)
    if wanted is None or wanted == here or (wanted == CPU and here.on_host):
        if not target.reaches(here):
            advice = "" if here.on_host else " Pass device='cpu' to copy it to the host."
            raise DeviceError(f"the tensor is on {here}, and {_has(target)}.{advice}")
        return None
    if not target.reaches(wanted):
        causes = filter(None, (_has(target), target.lacks(wanted), drivers.absence(wanted)))
        raise DeviceError(f"cannot place a tensor on {wanted}: {'; '.join(causes)}")
    return _find_for(view, wanted, source, target)


def _has(backend: DeviceBackend) -> str:
    devices = ", ".join(map(str, backend.devices()))
    return f"{backend.name} has only {devices} here" if devices else f"{backend.name} has no device here"


def find(here: Device, wanted: Device, *preferred: DeviceBackend | None) -> Move:
    ends = [wanted] * (wanted != CPU) + [here] * (not here.on_host)
    if all(map(drivers.find, ends)) and drivers.processor(wanted) == wanted:
        return Move(wanted)
    return _by_framework(here, wanted, *preferred)


def _find_for(view: View, wanted: Device, *preferred: DeviceBackend | None) -> Move:
    try:
        return find(view.device, wanted, *preferred)
    except DeviceError:
        if wanted == CPU and (download := streams.downloader(view)):
            return ProducerMove(CPU, download)
        raise


def _by_framework(here: Device, wanted: Device, *preferred: DeviceBackend | None) -> FrameworkMove:
    for carrier in (*preferred, *frameworks.loaded_backends()):
        if carrier and carrier.carries(here, wanted):
            return FrameworkMove(wanted, carrier)
    missing = dict.fromkeys(filter(None, map(drivers.absence, (wanted, here))))
    raise DeviceError(
        f"cannot move a tensor from {here} to {wanted}: "
        f"{'; '.join(missing) or 'no driver or framework in use reaches both'}"
    )


def device_for_copy(view: View) -> Device:
    """The device for a copy of this view. A copy of pinned memory is not pinned."""
    return CPU if view.device.on_host else drivers.processor(view.device)


def carried(view: View, device: Device) -> View:
    """A dense copy on another device."""
    return _find_for(view, device).carry(view)[1]


def new_bytes(size: int, where: Device, alignment: int, zeroed: bool, like: View | None = None) -> View:
    """On a device, the memory gets the stream of the tensor that it is `like`."""
    if size > _native.MAX_BYTES:
        raise OutOfMemoryError(f"cannot allocate {size} bytes")
    if where is CPU or where == CPU:
        return _native.whole(_native.allocate_storage(size, zeroed, max(alignment, ALIGNMENT)))
    move = find(CPU, where)
    if _is_opaque(where):  # a handle has no alignment
        return move.carry(new_bytes(size, CPU, 1, zeroed=True))[1]
    if isinstance(move, FrameworkMove):  # which allocates at an alignment of its own choosing
        _, block = move.carry(new_bytes(size + alignment, CPU, 1, zeroed=True))
    else:
        stream = Stream(where) if like is None or device_for_copy(like) != where else streams.beside(like)
        if alignment <= _DRIVER_ALIGNMENT:
            return transfers.new_bytes(size, stream, zeroed)
        block = transfers.new_bytes(size + alignment, stream, zeroed=True)
    return narrowed(
        _native.as_strided(block, [size], dtypes.uint8, offset=-block.address % alignment), block.buffer
    )


def _is_opaque(where: Device) -> bool:
    return _native.is_opaque(device.to_dlpack(where)[0])


def narrowed(raw: View, owner: object) -> View:
    """The same bytes on a Storage that is just those bytes. `owner` must keep them alive.

    A Storage on an opaque handle must start at the handle, so it stays whole.
    """
    return _native.with_owner(raw, owner, None if _is_opaque(raw.device) else raw.size)


def allocate(
    shape: StridedShape,
    like: View | None,
    where: Device | None = None,
    target: DeviceBackend | None = None,
    zeroed: bool = False,
) -> tuple[Any, View]:
    """The target's value, if the target allocated it, and memory for a result that is made from `like`."""
    where = where or (CPU if like is None else device_for_copy(like))
    # A framework's own allocator knows its caches and its streams.
    is_pinned = where != CPU and where.on_host
    if target and not is_pinned and (value := _allocated_by(target, shape, where)) is not None:
        view, _ = _native.describe(value)
        streams.note_allocation(view)
        return value, view
    if where == CPU and like is not None and not like.device.on_host:
        driver = drivers.require(like.device, "copy to the host")
        raw = _native.whole(driver.allocate_for_download(shape.mem_size))
    else:
        zeroed |= shape.dtype.bits < 8 and not where.on_host  # for the spare bits of the last byte
        raw = new_bytes(shape.mem_size, where, ALIGNMENT, zeroed, like)
    encoding = shape.traits & Trait.ENCODINGS
    return None, _native.as_strided(raw, shape.shape, shape.dtype, shape.stride, encoding, -shape.low)


def _allocated_by(target: DeviceBackend, shape: StridedShape, where: Device) -> Any:
    try:
        return target.allocate(shape.shape, shape.dtype, where)
    except OutOfMemoryError:
        if not (driver := drivers.find(where)):
            raise
        driver.reclaim()
    return target.allocate(shape.shape, shape.dtype, where)


def copy_on_device(source: View, destination: View, transform: Transform) -> None:
    """A copy between two tensors that do not overlap, of which one or both are on a device."""
    if not destination.device.on_host and not transfers.is_driven(destination):
        # Only a framework can write there, so the values are made on the host first.
        staged = _native.allocate(StridedShape(destination.shape, destination.dtype), zeroed=True)
        _native.set_metadata(staged, destination._metadata)
        if transform.mode is not Mode.ZEROS:
            copy_on_device(source, staged, transform)
        return _by_framework(CPU, destination.device).assign(staged, destination)
    if device_for_copy(source) != (place := device_for_copy(destination)):
        is_plain = transfers.is_plain_copy(Loops(*transform.loops(source, destination)), source, destination)
        if is_plain and type(_find_for(source, place)) is Move:
            return transfers.copy(source, destination)
        source = carried(source, place)
    transfers.run(source, destination, transform)
