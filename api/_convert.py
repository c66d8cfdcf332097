"""The hand-off functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tensorway.core import (
    _native,
    borrowing,
    containers,
    dtypes,
    handoff,
    pickling,
    registry,
    sources,
)
from tensorway.core.backend import Backend, BaseBackend
from tensorway.core.borrowing import Borrowed
from tensorway.core.device import Device, DeviceLike
from tensorway.core.dtypes import DTypeLike
from tensorway.core.errors import ArgumentError
from tensorway.core.reasons import Reason, size_in_words
from tensorway.core.shapes import ShapeLike
from tensorway.core.tensor import TENSORS, Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _accelerated(function: _Function) -> _Function:
    """Puts the native fast path in front, so that a plain hand-off enters no Python frame."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    doc = f"{function.__name__}{inspect.Signature(bare)}\n--\n\n{inspect.getdoc(function)}"
    return _native.accelerate(function, function.__name__, doc)


def _changes(dtype: DTypeLike = None, device: DeviceLike = None, layout: str | None = None) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if dtype is not None:
        changes["dtype"] = dtypes.dtype(dtype)
    if device is not None:
        changes["device"] = Device(device)
    if layout is not None:
        changes["layout"] = layout
    return changes


def _each_tensor(function: Callable[[Any], Any], x: object) -> Any:
    if containers.is_container(x):
        return containers.map_tensors(function, x)
    return x if type(x) in (type(None), str, bool, int, float, complex) else function(x)


def _own_kind(x: object) -> BaseBackend[Any]:
    return registry.backend_of(x) or TENSORS


def backend(name: str) -> Backend[Any]:
    """One of "numpy", "torch", "ort", "jax", "cupy", "openvino", "arrow" and "tensorway", or a plugin's."""
    return registry.backend(name)


@_accelerated
def as_tensor(x: object, *, dtype: DTypeLike = None, copy: bool | None = None) -> Tensor:
    """A Tensor on the memory of x.

    x is a backend's tensor, a DLPack producer or capsule, a buffer, an array interface, a nested
    list or a scalar. `dtype` and `copy` are as in `convert`.
    """
    handoff.check_flags(copy)
    return handoff.hand_off(x, TENSORS, copy=copy, **_changes(dtype))


def from_dlpack(x: object, *, copy: bool | None = None, stream: object = None) -> Tensor:
    """A Tensor on the memory of a DLPack producer or capsule. A capsule is consumed.

    stream: a framework's stream or a handle, which becomes the stream of a device tensor. A producer orders
        it after its own work. For a capsule, it is the stream that its producer was given.
    """
    handoff.check_flags(copy)
    # A backend knows what its framework's capsules leave out.
    if registry.backend_of(x):
        source = borrowing.describe(x)
        if stream is not None:  # the host has none, so a scattered value is refused here
            source = Borrowed(None, None, sources.on_stream(source.view, stream))
    else:
        source = Borrowed(x, None, sources.from_dlpack(x, stream))
    return handoff.hand_off(source, TENSORS, copy=copy)


@_accelerated
def convert(
    x: object,
    target: str,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    layout: str | None = None,
    copy: bool | None = None,
    will_not_write: bool = False,
) -> Any:
    """x as a tensor of the target framework: "numpy", "torch", "ort" or any other backend's name.

    It shares memory wherever that is safe, and otherwise copies once. It maps over dicts, lists,
    tuples and dataclasses, and leaves their other leaves alone.

    dtype, device: cast or move in the same step.
    layout: reorder the axes, as in "NHWC->NCHW". The result is dense.
    copy: False raises CopyRequiredError rather than copy; True always copies.
    will_not_write: share read-only memory with a target that cannot keep it read-only.
    """
    handoff.check_flags(copy, will_not_write)
    to, changes = registry.backend(target), _changes(dtype, device, layout)
    request = None if device is not None or will_not_write else (target, dtype, layout, copy)
    step = partial(
        handoff.hand_off, target=to, copy=copy, will_not_write=will_not_write, request=request, **changes
    )
    return _each_tensor(step, x)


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
    target: str,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    layout: str | None = None,
    copy: bool | None = None,
    will_not_write: bool = False,
) -> Explanation:
    """Whether `convert` with the same arguments would copy, and why. It moves no data.

    It raises what `convert` would raise, but for CopyRequiredError: `copies` tells that.
    """
    handoff.check_flags(copy, will_not_write)
    to, changes = registry.backend(target), _changes(dtype, device, layout)
    plans: list[handoff.Plan[Any]] = []

    def decide(leaf: object) -> object:
        if sources.is_capsule(leaf):
            raise ArgumentError("explaining a DLPack capsule would consume it. Call from_dlpack on it first.")
        plans.append(handoff.plan(leaf, to, copy=copy, will_not_write=will_not_write, **changes))
        return leaf

    _each_tensor(decide, x)
    reasons = tuple(reason for plan in plans for reason in plan.reasons)
    return Explanation(bool(reasons), reasons, sum(plan.nbytes for plan in plans))


@_accelerated
def cast(x: object, dtype: DTypeLike, *, copy: bool | None = None) -> Any:
    """x's values in another dtype, as x's own kind of tensor. A cast means the same for every kind."""
    handoff.check_flags(copy)
    request = (None, dtype, "cast", copy)  # as in native/entries.cpp
    return handoff.hand_off(x, _own_kind(x), dtype=dtypes.dtype(dtype), copy=copy, request=request)


def reshape(x: object, shape: ShapeLike, *, copy: bool | None = None) -> Any:
    """x with another shape, as x's own kind of tensor: a view if one exists, and otherwise a copy."""
    handoff.check_flags(copy)
    if shape is None:
        raise ArgumentError("a shape is a sequence of integers, not None")
    return handoff.hand_off(x, _own_kind(x), shape=shape, copy=copy)


def to_device(x: object, device: DeviceLike, *, copy: bool | None = None) -> Any:
    """x on that device, as x's own kind of tensor. It is copied only if it is elsewhere."""
    handoff.check_flags(copy)
    return handoff.hand_off(x, _own_kind(x), device=Device(device), copy=copy)
