"""PyTorch's streams."""

from functools import partial

import torch

from tensorway import (
    Device,
    Tensor,
    plugins,
)
from tensorway.plugins import (
    Stream,
)


def _is_external(stream: torch.cuda.Stream) -> bool:
    """Another library may destroy such a stream. PyTorch 2.13 uses its handle as its id."""
    return bool(stream.cuda_stream) and stream.stream_id == stream.cuda_stream


def _described(where: Device, stream: torch.cuda.Stream) -> Stream:
    return Stream(where, stream.cuda_stream, None if _is_external(stream) else stream)


def current_stream(where: Device) -> Stream:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return Stream(where)
    return _described(where, torch.cuda.current_stream(where.index))


def _keeps(value: torch.Tensor, stream: torch.cuda.Stream) -> bool:
    """Has the allocator keep the memory for that stream. It may have been allocated on another."""
    # Memory that PyTorch cannot resize came from elsewhere, and record_stream silently does nothing for it.
    if _is_external(stream) or not value.untyped_storage().resizable():
        return False
    try:
        value.record_stream(stream)
    except RuntimeError:  # the cudaMallocAsync backend objects to memory that is not its own
        return False
    return True


def tracked(tensor: Tensor, value: torch.Tensor) -> Tensor:
    own = torch.cuda.current_stream(tensor.device.index)
    stream = _described(tensor.device, own)
    return plugins.track(tensor, stream, reused_there=_keeps(value, own), producer=partial(_precede, own))


def _precede(own: torch.cuda.Stream, handle: int | None) -> None:
    """Has PyTorch order a consumer's stream after one of its own."""
    with torch.cuda.device(own.device), torch.cuda.stream(own):
        torch.empty(0, device=own.device).__dlpack__(stream=handle)
