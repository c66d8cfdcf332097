"""The Runtime and Runner protocols: what an adapter or a plugin implements to run models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorway.core import _native, pickling
from tensorway.core.backends.base import Backend
from tensorway.core.copy.reasons import Reason, reasons_for
from tensorway.core.errors import UnsupportedError
from tensorway.core.models.gradients import Gradients, Layer
from tensorway.core.models.graphs import Activation, Axes, Exporting, ReadingLayers
from tensorway.core.models.text import holds_objects
from tensorway.core.models.trees import map_tensors
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types.device import CPU, Device
from tensorway.core.types.dtypes import DType
from tensorway.core.types.quant import Quant

__all__ = ["Activation", "Axes", "RunOptions", "Runner", "Runtime", "ValueInfo", "copy_of"]

_UNKNOWN = ("", "?", "*", "None", "-1", -1)
"""What exporters write when they know nothing about a length."""


@pickling.record
@dataclass(frozen=True, slots=True)
class ValueInfo:
    """What a model declares about one input or output."""

    name: str
    dtype: DType | None = None
    """None for strings, sequences and maps, and where the model declares nothing."""
    shape: tuple[int | str | None, ...] | None = None
    """A length is a number, a symbol, or None if it is free."""
    type: str | None = None
    """The runtime's own word for it, such as "tensor(float)". Text is always "tensor(string)"."""
    optional: bool = False
    quant: Quant | None = None
    """What its stored integers stand for."""

    def __post_init__(self) -> None:
        if self.shape and any(length in _UNKNOWN for length in self.shape):
            object.__setattr__(self, "shape", tuple(None if n in _UNKNOWN else n for n in self.shape))

    def __str__(self) -> str:
        lengths = (
            "" if self.shape is None else f"[{', '.join('?' if n is None else str(n) for n in self.shape)}]"
        )
        quant = f" {self.quant}" if self.quant else ""
        return f"{self.name}: {self.dtype or self.type or 'any'}{lengths}{quant}"


@dataclass(frozen=True, slots=True)
class RunOptions:
    """What one call asks of a Runner. All but `timeout` are hints, which it may ignore."""

    returns: str
    """The name of the backend to which the outputs will go."""
    outputs: Sequence[str] | None = None
    """The only outputs that the caller wants."""
    into: Mapping[str, Tensor] = field(default_factory=dict)
    """Buffers that overlap no input. A runner that fills one returns it as that output."""
    timeout: float | None = None
    """Seconds after which to stop and raise TimeoutError. It is set only if the runner `cancels`."""

    def into_as(self, backend: Backend[Any]) -> dict[str, Any]:
        """The buffers that a framework can write in place, as its own values.

        `convert` would read a buffer of bools, whose bytes mean nothing yet, and might copy it.
        """
        target: Any = backend
        return {
            name: target.receive(tensor)
            for name, tensor in self.into.items()
            if tensor.dtype in target.dtypes
            and tensor.dtype not in target.rebuilt
            and not (target.immutable or reasons_for(tensor, target.refuses) or target.more_obstacles(tensor))
        }


def copy_of(value: Any, reason: Reason) -> Any:
    """A Tensor with a copy of any framework's tensor, traced with that reason. Strings stay an array."""
    return value.copy() if holds_objects(value) else _native.hand_off(value, "tensorway", why=reason)


class Runner(ReadingLayers["Runner"], Exporting, Gradients, ABC):
    """One loaded model. It needs `inputs` and `run`, and the flags say what Model must do around `run`."""

    inputs: Sequence[ValueInfo]
    outputs: Sequence[ValueInfo] = ()
    """Empty if they are known only from a run."""
    keyword_inputs: Sequence[ValueInfo] = ()
    """Further inputs that may be given by name, such as weights with a default."""
    positional: Sequence[str] | None = None
    """The inputs that may be given by position; by default all."""
    takes_any_positional = False
    """Whether more may follow them. Those are keyed by their position."""
    takes_any_keyword = False

    backend: str | Backend[Any] = "numpy"
    """The framework in which `run` takes its tensors."""
    takes_as_arrays: Collection[DType] = ()
    """The declared dtypes that it takes from the host as NumPy arrays, which `backend` could share."""
    device: Device = CPU
    takes_host_inputs = False
    """Whether the runtime itself carries inputs from the host to its device."""

    thread_safe = False
    """Whether `run` may be called from several threads at once. If not, calls take turns."""
    reuses_outputs: bool | Collection[str] = False
    """True if something else holds the memory of what `run` returns, or the names of such outputs.

    Model copies them.
    """
    writes_inputs = False
    """Whether `run` may write to an input. If so, a read-only one is copied."""
    cancels = False
    """Whether `run` honours a timeout."""
    takes_pytrees = False
    """Whether its inputs and outputs may be containers that only a backend can `flatten`."""

    def prepare(self, info: ValueInfo, value: object, cast: bool) -> Any:
        """The form in which `run` takes an input that declares no dtype and is not text.

        By default each tensor in it is converted to `backend`. `cast` is Model's cast_inputs.
        """
        backend: Any = self.backend
        device = None if self.device == CPU else self.device

        def feed(leaf: object) -> object:
            if holds_objects(leaf):
                return leaf
            return _native.hand_off(leaf, backend, None, not self.writes_inputs, device=device)

        # The model may add to a list or a dict that it is given, as to a cache.
        return map_tensors(feed, value, True, self.takes_pytrees)

    @abstractmethod
    def run(self, inputs: dict[Any, Any], options: RunOptions, /) -> list[Any] | Mapping[str, Any]:
        """The outputs, in any framework: a mapping by name, or a new list of all of `outputs`, in order."""


class Runtime(ABC):
    """Something that runs models. A plugin names its class under the `tensorway.runtimes` entry point."""

    name: str
    extensions: Collection[str] = ()
    """The endings, in lower case, of the model files that it runs unless another runtime is named."""

    def accepts(self, source: object) -> bool:
        """Whether this object, which is no path, is one of its own models."""
        return False

    def runs_code(self, source: object) -> bool:
        """Whether loading this source can run code from it. Model then asks for trusted=True."""
        return False

    @abstractmethod
    def load(self, source: Any, device: Device, options: object) -> Runner:
        """Raises DeviceError for a device that it cannot use, and ArgumentError for unknown options."""

    def silence(self) -> None:  # noqa: B027
        """Stops the framework from logging, in this whole process, the errors that it also raises."""

    def as_layer(self, layer: Layer) -> Any:
        """Another runtime's model as a part of this framework's programs."""
        raise UnsupportedError(f"a Model cannot be a layer of {self.name}")
