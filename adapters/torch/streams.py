"""PyTorch's streams."""

from functools import partial

import torch

from tensorway.core import streams
from tensorway.core._native import View
from tensorway.core.device import Device
from tensorway.core.streams import LEGACY, Stream

_OWN: dict[tuple[int, int], torch.cuda.Stream] = {}
"""By device and handle. PyTorch has a fixed number and destroys none, and asking for one is slow."""


def _is_external(stream: torch.cuda.Stream) -> bool:
    """Somebody else's, who may destroy it. PyTorch 2.13 uses such a stream's handle as its id."""
    return bool(stream.cuda_stream) and stream.stream_id == stream.cuda_stream


def _described(where: Device, stream: torch.cuda.Stream) -> Stream:
    return Stream(where, stream.cuda_stream or LEGACY, None if _is_external(stream) else stream)


def current_stream(where: Device) -> Stream:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return Stream(where)
    return _described(where, torch.cuda.current_stream(where.index))


def keeps(value: torch.Tensor, handle: int) -> bool:
    """Has the allocator keep the memory for the current stream. It may have been allocated on another."""
    key = (value.get_device(), handle)
    if (stream := _OWN.get(key)) is None:
        stream = torch.cuda.current_stream(key[0])
        if _is_external(stream):
            return False
        _OWN[key] = stream
    try:
        value.record_stream(stream)
    except RuntimeError:  # the cudaMallocAsync backend objects to memory that is not its own
        return False
    return True


def tracked(view: View, value: torch.Tensor) -> View:
    own = torch.cuda.current_stream(view.device.index)
    stream = _described(view.device, own)
    return streams.track(
        view, stream, reused_there=keeps(value, stream.handle), producer=partial(_precede, own)
    )


def _precede(own: torch.cuda.Stream, handle: int | None) -> None:
    """Has PyTorch order a consumer's stream after one of its own."""
    with torch.cuda.device(own.device), torch.cuda.stream(own):
        torch.empty(0, device=own.device).__dlpack__(stream=handle)
