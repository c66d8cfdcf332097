"""The hand-off functions. Five of them are native: see core/native/convert/verbs.cpp."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorway.core import _native, pickling
from tensorway.core._native import as_tensor, cast, convert, reshape, to_device
from tensorway.core.backends import registry
from tensorway.core.backends.base import Backend
from tensorway.core.copy.reasons import Reason, size_in_words
from tensorway.core.errors import DeviceError, ExchangeError
from tensorway.core.exchange import foreign, producer_moves
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types.device import Device, DeviceLike
from tensorway.core.types.dtypes import DTypeLike
from tensorway.core.types.natives import Nulls

__all__ = [
    "Explanation",
    "as_tensor",
    "backend",
    "backend_of",
    "cast",
    "convert",
    "explain",
    "from_dlpack",
    "reshape",
    "to_device",
]


def backend(name: str) -> Backend[Any]:
    """One of "numpy", "torch", "ort", "jax", "cupy", "openvino", "arrow" and "tensorway", or a plugin's."""
    return registry.backend(name)


def backend_of(x: object) -> Backend[Any] | None:
    """The backend whose tensor x is, or None. Its `name` is a target for `convert`."""
    return _native.backend_of(x)


def from_dlpack(
    x: object, *, device: DeviceLike = None, copy: bool | None = None, stream: object = None
) -> Tensor:
    """A Tensor on the memory of a DLPack producer or capsule. A capsule is consumed.

    device: where the result must be. If tensorway cannot take it there, the producer is asked to.
    stream: a framework's stream or a handle, which becomes the stream of a device tensor. A producer orders
        it after its own work. For a capsule, it is the stream that its producer was given.
    """
    if device is not None:
        where = Device(device)
        try:
            here = from_dlpack(x, copy=None if copy else copy, stream=stream)
            moved: Tensor = convert(here, "tensorway", device=where, copy=copy)
            return moved
        except (DeviceError, ExchangeError):
            if _native.backend_of(x) or not hasattr(x, "__dlpack__"):
                raise
            return as_tensor(producer_moves.moved_by(x, where, copy))
    # A backend knows what its framework's capsules leave out.
    if stream is None and (hasattr(x, "__dlpack__") or _native.backend_of(x)):
        return as_tensor(x, copy=copy)
    if _native.backend_of(x):
        return as_tensor(foreign.on_stream(_native.describe(x)[0], stream), copy=copy)
    return as_tensor(foreign.from_dlpack(x, stream), copy=copy)


@pickling.record
@dataclass(frozen=True, slots=True)
class Explanation:
    """What `convert` would do."""

    copies: bool
    reasons: tuple[Reason, ...]
    nbytes: int
    """The bytes that would be written; 0 when everything is shared."""

    def __str__(self) -> str:
        return f"copies {size_in_words(self.nbytes)}: {'; '.join(self.reasons)}" if self.copies else "shares"


def explain(
    x: object,
    target: str | None = None,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    layout: str | None = None,
    copy: bool | None = None,
    will_not_write: bool = False,
    *,
    like: object = None,
    nulls: Nulls = None,
) -> Explanation:
    """Whether `convert` with the same arguments would copy, and why. It moves no data.

    It raises what `convert` would raise, but for CopyRequiredError: `copies` tells that.
    """
    copying = _native.explain(x, target, dtype, device, layout, copy, will_not_write, like=like, nulls=nulls)
    reasons = tuple(reason for reasons, _ in copying for reason in reasons)
    return Explanation(bool(reasons), reasons, sum(nbytes for _, nbytes in copying))
