"""What an adapter implements to run models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

from tensorway.core import pickling
from tensorway.core._native import View
from tensorway.core.backends.base import BaseBackend
from tensorway.core.errors import InputError, UnsupportedError
from tensorway.core.types.device import CPU, Device
from tensorway.core.types.dtypes import DType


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
    """The runtime's own word for it, such as "tensor(float)" or "seq(map(int64,tensor(float)))"."""
    optional: bool = False

    def __str__(self) -> str:
        lengths = (
            "" if self.shape is None else f"[{', '.join('?' if n is None else str(n) for n in self.shape)}]"
        )
        return f"{self.name}: {self.dtype or self.type or 'any'}{lengths}"


@dataclass(slots=True)
class Activation:
    """A tensor that a model's modules returned, as it was at that moment."""

    name: str
    """The innermost module's path, with "#2" for its second call and "[1]" for its second result."""
    scopes: list[str]
    """The path of each module that returned it, innermost first."""
    value: Any
    source: int | None
    """The position of the activation that the module took, if it took just one tensor and has no parts."""
    has_weights: bool


Axes = Mapping[int, str]
"""The dynamic axes of one input, and their names."""


Bounds = Mapping[str, tuple[int, int | None]]
"""The lowest and the highest length of each dynamic dimension for which an export was traced."""


class Runner(ABC):
    """One loaded model. Its methods may be called from several threads at once."""

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    """Empty if they are known only from a run."""
    keyword_inputs: tuple[ValueInfo, ...] = ()
    """Further inputs that may be given by name, such as weights with a default."""
    positional: tuple[str, ...]
    """The inputs that may be given by position."""
    takes_any_positional = False
    """Whether more may follow them. Those are keyed by their position."""
    takes_any_keyword = False
    device: Device = CPU
    takes_host_inputs = False
    """Whether the runtime itself carries inputs from the host to its device."""
    backend: BaseBackend[Any]
    """The framework in which `run` takes the inputs that declare a dtype."""
    takes_as_arrays: Collection[DType] = ()
    """Of those, the dtypes that it takes from the host as NumPy arrays, which `backend` could share."""
    writes_inputs = False

    def prepare(self, info: ValueInfo, value: object, cast: bool) -> Any:
        """The form in which `run` takes an input that declares no dtype."""
        raise InputError("it has no dtype that this runtime takes")

    @abstractmethod
    def run(
        self, feeds: dict[Any, Any], names: Sequence[str] | None, into: Mapping[str, View] | None
    ) -> tuple[Mapping[str, int], list[Any]]:
        """Each output's position, and the outputs, which nothing else holds.

        `names` and `into` are hints: it may return more outputs, and in other memory.
        """

    def recording(self, activations: list[Activation]) -> Runner | None:
        """A runner that also appends what each module returns, if the model is made of modules."""
        return None

    def plainly(self) -> AbstractContextManager[None]:
        """Turns off the framework's shortcuts that change results, for a comparison."""
        return nullcontext()

    def onnx_source(self) -> str | bytes | None:
        """The path or the bytes of the ONNX model that it runs, if it runs one."""
        return None

    def with_graph(self, model: bytes, data_folder: str | None) -> Runner:
        """A runner with the same settings for an edited copy of `onnx_source`."""
        raise NotImplementedError

    def export_onnx(
        self,
        feeds: dict[Any, Any],
        inputs: Mapping[str, tuple[Any, Axes]],
        outputs: Sequence[str],
        opset: int | None,
        path: str,
    ) -> Bounds:
        """Writes the model as ONNX. `inputs` names each tensor in `feeds`, in order."""
        raise UnsupportedError("only a PyTorch module or program can be exported to ONNX")


class Runtime(Protocol):
    name: str

    def load(self, source: object, device: Device, options: object) -> Runner: ...

    def silence(self) -> None:
        """Stops the framework from logging, in this whole process, the errors that it also raises."""


class Checkpoints(Protocol):
    """A framework's own tensor files."""

    metadata: Mapping[str, str]
    """What a safetensors file says to show that its tensors came from this framework."""

    def read(self, path: str) -> object:
        """Tensors in nested containers. It runs no code from the file."""

    def write(self, file: BinaryIO, tree: object) -> None: ...
