"""Where memory lives. Kinds follow DLPack."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

from tensorway.core import _native, pickling
from tensorway.core.errors import DeviceError

DeviceLike: TypeAlias = object
"""A Device, a string such as "cuda:1", or a framework's device that prints as one."""

_CODES = {
    "cpu": 1,
    "cuda": 2,
    "cuda_host": 3,
    "opencl": 4,
    "vulkan": 7,
    "metal": 8,
    "vpi": 9,
    "rocm": 10,
    "rocm_host": 11,
    "ext_dev": 12,
    "cuda_managed": 13,
    "oneapi": 14,
    "webgpu": 15,
    "hexagon": 16,
    "maia": 17,
    "trn": 18,
    "tpu": 19,
    "tpu_host": 20,
    "ascend": 21,
}
_KINDS = {code: kind for kind, code in _CODES.items()}


@pickling.restorer("Device")
@dataclass(frozen=True, init=False, eq=False, repr=False, slots=True)
class Device:
    """A device: `Device("cpu")`, `Device("cuda:1")` or `Device("cuda", 1)`. The index defaults to 0."""

    kind: str
    index: int

    def __init__(self, device: DeviceLike = "cpu", index: int | None = None) -> None:
        text = str(device) if index is None else f"{device}:{index}"
        match = re.fullmatch(r"([a-z_]+)(?::([0-9]{1,9}))?", text.lower())
        if not match or match[1] not in _CODES or (match[1] == "cpu" and int(match[2] or 0)):
            raise DeviceError(
                f"unknown device {text!r}. Write 'cpu', or a kind and an index such as 'cuda:0'. "
                f"The kinds are: {', '.join(_CODES)}."
            )
        object.__setattr__(self, "kind", match[1])
        object.__setattr__(self, "index", int(match[2] or 0))

    @property
    def on_host(self) -> bool:
        """Whether the CPU may read this memory directly: ordinary and pinned memory."""
        return _native.on_host(_CODES[self.kind])

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, Device | str) else NotImplemented

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce("Device", device=str(self))


CPU = Device("cpu")


@lru_cache(maxsize=256)
def from_dlpack(code: int, index: int) -> Device:
    if code not in _KINDS:
        raise DeviceError(f"unknown DLPack device type {code}. The kinds are: {', '.join(_CODES)}.")
    return Device(_KINDS[code], index)


def to_dlpack(device: DeviceLike) -> tuple[int, int]:
    known = device if isinstance(device, Device) else Device(device)
    return _CODES[known.kind], known.index
