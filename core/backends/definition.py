"""What a framework defines to get a backend. Our adapters and plugins use the same members."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from tensorway.core.copy.reasons import Reason
from tensorway.core.devices.drivers import Stream
from tensorway.core.exchange.copied import Copied
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import dtypes as every
from tensorway.core.types.device import CPU, Device, DeviceLike
from tensorway.core.types.dtypes import DType, DTypeLike
from tensorway.core.types.shapes import Shape

Predicate = Callable[[Any], bool]
Limit = Callable[[DType, Shape, Device], None]


@dataclass(frozen=True)
class Importer:
    """How native code reads the values of one type, with no Python frame of ours."""

    route: object
    """`numpy.ndarray`, a type's `__dlpack_c_exchange_api__`, or a tuple of steps.

    A step is a function or an attribute's name. The last gives a Tensor, a Copied, an array or a capsule.
    """
    plain: bool = True
    """Whether the value can itself be the result of a hand-off to its own framework."""
    dlpack: bool = False
    """Whether the steps name no stream, so that `track` is asked about a value on a device."""

    # What the framework's DLPack export leaves out.
    is_negated: Predicate | None = None
    is_conjugated: Predicate | None = None
    byte_dtypes: Mapping[Any, DType] | None = None
    """By the value's `dtype`, what it holds when DLPack says int8 or uint8."""
    backing: str | None = None
    """The attribute that may name a NumPy array, perhaps read-only, whose memory the value borrows."""

    # Who holds the memory.
    owner: Callable[[Any], object] | None = None
    """Gives the object that owns the value's memory, if that is not the value."""
    bounds: tuple[Callable[[Any], int], Callable[[Any], int]] | None = None
    """These give that owner's size and its address, against which the value is checked."""
    freeze: tuple[Predicate, Callable[[Any], object], Callable[[Any], object]] | None = None
    """Whether the owner's memory may move, and two functions of the value that forbid it: a quick one for
    untracked values of NumPy's own dtypes, and one for any."""

    # Autograd and tracing.
    is_tracked: Predicate | None = None
    """Whether autograd follows the value, so that even its own framework gets an alias."""
    alias: tuple[Callable[[Any], object], Callable[[Any, Shape], object]] | None = None
    """The framework's own ways to detach the value, and to view it in another shape."""
    tracers: tuple[Callable[[Any], None], *tuple[Callable[[], object], ...]] | None = None
    """A function that raises if the value is being traced, and then quick tests for when to call it."""
    guard: Callable[[], AbstractContextManager[Any]] | None = None
    """Makes the context manager in which all of these functions are called."""


@dataclass(frozen=True)
class Exporter:
    """How native code makes the framework's values."""

    route: object
    """As in Importer. Steps start from a legacy DLPack capsule."""
    dtypes: Iterable[DTypeLike]
    """Those that can take this route. `from_tensor` gets the others."""
    owner: Callable[[Any], object] | None = None
    """As in Importer. That object is marked, as by `mark`."""
    wrapper: tuple[type, *tuple[str, ...]] | None = None
    """A class and its instances' attributes. An instance is made without running `__init__`: the first
    attribute holds what the route gave, and the others None."""


class BackendDefinition:
    """A definition needs `name`, `owns`, a way in and a way out. All else is optional.

    The way in is `to_tensor` or `importer`, and the way out is `from_tensor` or `exporter`.
    """

    name: str

    def owns(self, value: object) -> bool:
        """Whether the value is this framework's tensor. The answer must depend on its type alone."""
        raise NotImplementedError

    def to_tensor(self, value: Any) -> Tensor | Copied:
        """A Tensor on the value's memory, which keeps that alive. `gathered` serves if there is no such."""
        raise NotImplementedError

    def from_tensor(self, tensor: Tensor) -> Any:
        """A value on the memory of a tensor that has no obstacle. It must keep that one's `buffer` alive."""
        raise NotImplementedError

    # Native routes

    def importer(self, kind: Any) -> Importer | None:
        """It is asked once for each type that it owns. With None, `to_tensor` is called."""
        return None

    exporter: Exporter | None = None

    # What it takes

    dtypes: Collection[DTypeLike] = tuple(each for each in every.ALL if each.bits >= 8)
    """As a mapping to the framework's own dtype objects, it makes those valid wherever a dtype is."""
    limits: Mapping[DType, Limit] = {}
    """For the dtypes that it has only in some shapes, devices or modes: what raises UnsupportedError."""
    refuses: Collection[str] | None = None
    """The kinds of memory that it cannot share. By default all but "packed", or none if it has `obstacles`.

    A framework that refuses "packed" gets sub-byte elements one in each byte, which `numpy()` shows.
    """
    takes_any_bool_byte = False
    """Whether it reads every byte but 0 as True."""
    rebuilt: Mapping[DType, Reason] = {}
    """The dtypes that `from_tensor` copies into a form of the framework's own, and why."""
    immutable = False
    """Whether its values never change. A result that such a framework cannot hold comes in NumPy."""

    def obstacles(self, tensor: Tensor) -> Sequence[Reason | str]:
        """Further reasons why it cannot share the tensor. A dense, writable, aligned copy must lift them."""
        return ()

    # Its values

    def refuse(self, value: Any) -> None:
        """Reading the value has failed. This may raise an error that names the cause better."""

    def is_tensor(self, value: Any) -> bool:
        """False for a value that it owns and that is to be left alone in a container."""
        return True

    def flatten(self, value: object) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
        """The children of a container that only this framework knows, and what rebuilds it from others."""
        return None

    def mark_written(self, value: Any) -> None:
        """tensorway is about to write to the value's memory."""

    # Devices

    def devices(self) -> Sequence[DeviceLike]:
        return (CPU,)

    def default_device(self) -> Device:
        """For a framework that holds no tensors on the host: where such a tensor goes."""
        return CPU

    def lacks(self, device: Device) -> str | None:
        """Why a device is not among `devices()`, if the framework's build is the cause."""
        return None

    def stream(self, device: Device) -> Stream | None:
        """The stream that must wait for a tensor that the framework is given. With None, the host waits.

        Without this method, `from_tensor` must name its stream to `__dlpack__`, or wait for `tensor.stream`.
        """
        return None

    def track(self, tensor: Tensor, value: Any) -> Tensor | None:
        """The tensor of a device value that an Importer read, after `plugins.track`; or None if unknown."""
        return None

    def allocate(self, shape: Shape, dtype: DType, device: Device) -> Any:
        """A dense value from the framework's own allocator, or None to leave the allocation to tensorway."""
        return None

    allocates_on_host = False
    """Whether `allocate` is asked for host memory too."""

    def to_device(self, value: Any, device: Device) -> Any:
        """A dense copy on another of `devices()`, for a device that tensorway does not drive."""
        raise NotImplementedError

    def assign(self, destination: Any, values: Any) -> None:
        """Writes values on the host into a value on such a device."""
        raise NotImplementedError
