"""The native module: ownership, DLPack in and out, the fast path and the copy kernel."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, TypeVar, final

import numpy as np

from tensorway.core.device import Device
from tensorway.core.dtypes import DType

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
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def readonly(self) -> bool: ...
    @property
    def device(self) -> Device: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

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
    ) -> None: ...

MARK: str
importers: dict[type, Importer]
exporters: dict[str, Exporter]

def accelerate(slow: _Function, name: str, doc: str, /) -> _Function:
    """The native front of `convert` or `as_tensor`. What it cannot share goes to `slow`."""

def is_exchange_api(capsule: object, /) -> bool: ...
def define_dtype(dtype: DType, code: int, bits: int, numpy: np.dtype[Any], /) -> None: ...
def measure(
    shape: Sequence[int], dtype: DType, stride: Sequence[int] | None, encoding: int = 0
) -> tuple[tuple[int, ...] | None, int, int]:
    """Checks a layout, and gives its strides, its nbytes and its traits."""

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
    base: View, shape: Sequence[int], dtype: DType, stride: Sequence[int] | None = None, encoding: int = 0
) -> View:
    """Another layout at the same address, checked against the storage."""

def as_cpu(view: View, /) -> View:
    """The view, with pinned memory labelled as the CPU's."""

def owner(view: View, /) -> Any: ...
def copy_values(source: View, destination: View, order: Sequence[int], /) -> None: ...
def from_ndarray(array: np.ndarray[Any, Any], /) -> View: ...
def to_ndarray(view: View, /) -> np.ndarray[Any, Any]: ...
def from_capsule(capsule: object, keeper: object = None) -> View: ...
def to_capsule(view: View, versioned: bool = False, copied: bool = False) -> Any: ...
