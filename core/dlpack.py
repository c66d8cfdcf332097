"""`Tensor.__dlpack__`: the array API's keywords, on top of the one decision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorway.core import _native, device, dtypes, handoff, streams
from tensorway.core._native import Trait, View
from tensorway.core.backend import BaseBackend
from tensorway.core.device import Device
from tensorway.core.errors import ArgumentError, DeviceError, ExchangeError
from tensorway.core.shapes import ENCODINGS


class _AnyConsumer(BaseBackend[View]):
    name = "a DLPack consumer"
    dtypes = dtypes.ALL
    # The consumer may be PyTorch, which in 2.13 aborts the process on a negative stride.
    refuses = ENCODINGS | Trait.NEGATIVE_STRIDE | Trait.FRACTIONAL_STRIDE | Trait.UNALIGNED

    def owns(self, value: object) -> bool:
        return False

    def borrow(self, value: View) -> View:
        return value

    def adopt(self, view: View) -> View:
        return view

    def receive(self, view: View, writes: bool = True) -> View:
        return view

    def reaches(self, device: Device) -> bool:
        return True


_CONSUMER = _AnyConsumer()


def export(
    tensor: View,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    handoff.check_flags(copy)
    for name, pair in (("max_version", max_version), ("dl_device", dl_device)):
        if pair is not None and not (
            isinstance(pair, Sequence) and [isinstance(n, int) for n in pair] == [True] * 2
        ):
            raise ArgumentError(f"{name} is a pair of integers, not {pair!r}")
    try:
        wanted = None if dl_device is None else device.from_dlpack(*dl_device)
        plan = handoff.plan(tensor, _CONSUMER, device=wanted, copy=copy)
    except DeviceError as error:
        raise ExchangeError(str(error)) from error  # the standard asks for a BufferError
    _check_stream(stream, wanted or tensor.device)
    versioned = max_version is not None and max_version[0] >= 1
    if tensor.readonly and plan.view.size and not versioned and not plan.reasons:
        raise ExchangeError(
            "the tensor is read-only, which a legacy DLPack capsule cannot say. "
            "Ask with max_version=(1, 0) or copy=True, or use tensorway.convert."
        )
    view = plan.run(copy)
    if stream == -1:
        streams.lend_unordered(view)
    elif not view.device.on_host:
        streams.lend(view, streams.of_consumer(view.device, stream), writes=True)
    if wanted == device.CPU:
        view = _native.as_cpu(view)
    return _native.to_capsule(view, versioned, bool(plan.reasons))


def _check_stream(stream: object, where: Device) -> None:
    if stream is None or stream == -1:
        return
    if where.kind == "cpu":
        raise ArgumentError(f"a tensor on the CPU has no stream: pass None, not {stream!r}")
    if where.kind.startswith("cuda") and (type(stream) is not int or not 1 <= stream < 2**64):
        raise ArgumentError(
            f"stream={stream!r} is not allowed on CUDA. Pass None or 1 for the legacy default stream, "
            "2 for the per-thread one, a stream's handle, or -1 for no synchronization."
        )
