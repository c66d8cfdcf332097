"""`Tensor.__dlpack__`: the array API's keywords, on top of the planner."""

from __future__ import annotations

from typing import Any

from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.devices import streams
from tensorway.core.errors import ArgumentError, DeviceError, ExchangeError
from tensorway.core.types import device
from tensorway.core.types.device import CPU, Device

_ON_CPU = device.to_dlpack(CPU)


def export(
    tensor: View,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    if max_version is not None:
        _check_pair("max_version", max_version)
    if dl_device is not None:
        _check_pair("dl_device", dl_device)
    try:
        wanted = None if dl_device is None else device.from_dlpack(*dl_device)
        if stream is not None and stream != -1:
            _check_stream(stream, wanted or tensor.device)
        view = _native.to_consumer(tensor, wanted, copy)
    except DeviceError as error:
        raise ExchangeError(str(error)) from error  # the standard asks for a BufferError
    versioned = max_version is not None and max_version[0] >= 1
    if not versioned and view.readonly and view.size:
        raise ExchangeError(
            "the tensor is read-only, which a legacy DLPack capsule cannot say. "
            "Ask with max_version=(1, 0) or copy=True, or use tensorway.convert."
        )
    if not _native.is_on_cpu(view):
        if not _native.is_on_host(view):
            lend_to_consumer(view, stream)
        elif wanted is None or wanted == CPU:
            view = _native.as_cpu(view)
    return _native.to_capsule(view, versioned, view.buffer is not tensor.buffer)


def exported_device(view: View) -> tuple[int, int]:
    """PyTorch 2.13 and ONNX Runtime 1.32 refuse pinned memory's own type, so it has to be asked for."""
    return _ON_CPU if _native.is_on_host(view) else device.to_dlpack(view.device)


def lend_to_consumer(view: View, stream: int | None) -> None:
    if stream == -1:
        streams.lend_unordered(view)
    else:
        streams.lend(view, streams.of_consumer(view.device, stream), writes=True)


def _check_pair(name: str, given: Any) -> None:
    is_pair = isinstance(given, (tuple, list)) and len(given) == 2
    if not (is_pair and isinstance(given[0], int) and isinstance(given[1], int)):
        raise ArgumentError(f"{name} must be a pair of integers, not {given!r}")


def _check_stream(stream: object, where: Device) -> None:
    if where.kind == "cpu":
        raise ArgumentError(f"a tensor on the CPU has no stream: pass None, not {stream!r}")
    if where.kind.startswith("cuda") and (type(stream) is not int or not 1 <= stream < 2**64):
        raise ArgumentError(
            f"stream={stream!r} is not allowed on CUDA. Pass None or 1 for the legacy default stream, "
            "2 for the per-thread one, a stream's handle, or -1 for no synchronization."
        )
