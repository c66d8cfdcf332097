"""The native module: ownership, DLPack in and out, the fast path and the copy kernel."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from enum import Enum
from typing import Any, Final, TypeVar, final

import numpy as np

from tensorway.core.copies import Request
from tensorway.core.device import Device
from tensorway.core.dtypes import DType
from tensorway.core.info import TensorInfo
from tensorway.core.meaning import Meaning
from tensorway.core.programs import Nest
from tensorway.core.tensor import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

class Trait:
    """See native/layout.h."""

    READ_ONLY: Final[int]
    NEGATIVE_STRIDE: Final[int]
    NOT_DENSE: Final[int]
    FRACTIONAL_STRIDE: Final[int]
    UNALIGNED: Final[int]
    PACKED: Final[int]
    BYTE_SWAPPED: Final[int]
    NEGATED: Final[int]
    CONJUGATED: Final[int]
    UNPACKED: Final[int]
    PAIRED: Final[int]
    PRODUCER_COPY: Final[int]

@final
class Storage:
    def __new__(cls, size: int, *, device: object = "cpu", alignment: int = 64) -> Storage: ...
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def readonly(self) -> bool: ...
    @property
    def device(self) -> Device: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Layout:
    """A shape, a dtype and strides that are checked and measured."""

    def __init__(
        self, shape: Sequence[int], dtype: DType, stride: Sequence[int] | None, encoding: int = 0
    ) -> None: ...
    stride: Final[tuple[int, ...] | None]
    nbytes: Final[int]
    traits: Final[int]
    low: Final[int]
    high: Final[int]

class View:
    def __init__(self, other: View, /) -> None: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def stride(self) -> tuple[int, ...] | None: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def device(self) -> Device: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def address(self) -> int: ...
    @property
    def readonly(self) -> bool: ...
    @property
    def buffer(self) -> Storage: ...
    @property
    def closed(self) -> bool: ...
    @property
    def _meaning(self) -> Meaning | None: ...
    @property
    def _info(self) -> TensorInfo | None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Exporter:
    """See native/fast_path.h."""

    def __init__(
        self,
        route: object,
        dtypes: Iterable[DType],
        refuses: int,
        keeper: Callable[[Any], object] | None = None,
        wrapper: tuple[type, *tuple[str, ...]] | None = None,
        stream: object = None,
    ) -> None: ...
    def adopt(self, view: View, /) -> Any:
        """The view as the framework's value, unchecked."""
    def share(self, value: object, will_not_write: bool, /) -> Any | None:
        """The value in this framework, or None if the planner must decide."""
    def share_with_shape(
        self, value: object, will_not_write: bool, /
    ) -> tuple[Any, tuple[int, ...]] | None: ...

class Importer:
    """See native/fast_path.h."""

    def __init__(
        self,
        route: object,
        home: Exporter,
        dtypes: dict[DType, Any] = ...,
        vetoes: tuple[Callable[[Any], bool], ...] = (),
        complex_vetoes: tuple[Callable[[Any], bool], ...] = (),
        is_tracked: Callable[[Any], bool] | None = None,
        backing: str | None = None,
        bounds: tuple[Callable[[Any], int], Callable[[Any], int]] | None = None,
        pin: tuple[Callable[[Any], bool], Callable[[Any], object], Callable[[Any], None]] | None = None,
        keeps: Callable[[Any, int], bool] | None = None,
    ) -> None: ...

class Operation(Enum):
    NORMALIZE = ...
    NORMALIZE_DOUBLE = ...
    DEQUANTIZE = ...
    QUANTIZE = ...
    QUANTIZE_FLOAT = ...

class Program:
    """See native/program.h."""

    def __init__(
        self,
        source: Layout,
        destination: Layout,
        nests: Sequence[Nest],
        blanks: Sequence[Nest],
        maths: Sequence[tuple[Operation, float, bytes, bytes]],
        /,
    ) -> None: ...
    def run(self, source: View, destination: View, /) -> None: ...

MARK: str
watch: ContextVar[int]
importers: dict[type, Importer]
exporters: dict[str, Exporter]

def accelerate(slow: _Function, name: str, doc: str, /) -> _Function:
    """The native front of `convert`, `as_tensor` or `cast`. What it cannot do goes to `slow`."""

def is_exchange_api(capsule: object, /) -> bool: ...
def define_dtype(dtype: DType, code: int, bits: int, numpy: np.dtype[Any], /) -> None: ...
def traits(view: View, /) -> int: ...
def on_host(dlpack_kind: int, /) -> bool: ...
def span(view: View, /) -> tuple[int, int]:
    """The first address that the elements touch, and the one after the last."""

def allocate(
    shape: Sequence[int],
    dtype: DType,
    stride: Sequence[int] | None = None,
    encoding: int = 0,
    zeroed: bool = False,
) -> View: ...
def wrap(
    keeper: object,
    address: int,
    shape: Sequence[int],
    dtype: DType,
    stride: Sequence[int] | None = None,
    encoding: int = 0,
    device: tuple[int, int] = (1, 0),
    readonly: bool = False,
    also: object = None,
) -> View:
    """A view of memory that `keeper` and `also` keep alive. The address is trusted."""

def review(
    base: View,
    shape: Sequence[int],
    dtype: DType,
    stride: Sequence[int] | None = None,
    encoding: int = 0,
    offset: int = 0,
) -> View:
    """Another layout, `offset` bytes from the base's first element, checked against the storage."""

def as_cpu(view: View, /) -> View:
    """The view, with pinned memory labelled as the CPU's."""

def owner(view: View, /) -> Any:
    """What keeps the memory alive, under any number of Storages."""

def reown(view: View, owner: object, /) -> View:
    """The view on a new Storage of the same span. `owner` must keep the old one alive."""

def is_allocated(view: View, /) -> bool:
    """Whether tensorway allocated its storage, on the host."""

def allocate_storage(size: int, zeroed: bool, alignment: int, /) -> Storage: ...
def borrow_storage(
    address: int,
    size: int,
    device: tuple[int, int],
    readonly: bool,
    owner: object,
    release: Callable[[], object] | None = None,
) -> Storage: ...
def whole(storage: Storage, /) -> View:
    """All of its bytes."""

def describe(view: View, meaning: Meaning | None, info: TensorInfo | None = None) -> None:
    """Sets these two on a view that nobody else holds yet."""

def become(view: View, other: View, /) -> None: ...
def close(view: View, /) -> None: ...
def define_tensor(kind: type[View], /) -> None: ...
def storage_shape(view: View, /) -> tuple[int, ...]: ...

# See native/windows.cpp. The first three keep the base's meaning.
def region(base: View, start: object, shape: object, /) -> Tensor: ...
def select(base: View, key: tuple[object, ...], /) -> Tensor: ...
def batch(base: View, index: object, /) -> Tensor: ...
def reshape(base: View, shape: object, /) -> Tensor | None: ...
def reshape_view(base: View, shape: object, /) -> View | None: ...
def resolve_shape(shape: object, size: int, /) -> tuple[int, ...]: ...

# See native/replay.h.
def replay(value: object, destination: object, /, *request: object) -> Any | None: ...
def remember(
    request: Request,
    value: object,
    destination: object,
    program: Program,
    source: View,
    result: View,
    exporter: Exporter | None,
    yields_to: int,
    /,
) -> None: ...
def numbers_key(a: object, b: object, c: object, /) -> bytes | None: ...
def forget() -> None: ...
def set_thread_count(wanted: int, quota: int, /) -> None: ...
def thread_count() -> int: ...
def instruction_sets() -> list[str]: ...
def use_instruction_set(index: int, /) -> None: ...
def from_ndarray(array: np.ndarray[Any, Any], /) -> View: ...
def to_ndarray(view: View, /) -> np.ndarray[Any, Any]: ...
def from_capsule(capsule: object, keeper: object = None) -> View: ...
def to_capsule(view: View, versioned: bool = False, copied: bool = False) -> Any: ...
