"""The native module: views and their ownership, the planner, and the copy kernel."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from enum import Enum
from types import ModuleType
from typing import Any, Final, Literal, TypedDict, Unpack, final, overload

import numpy as np

from tensorway.core.backends.base import BaseBackend
from tensorway.core.copy.reasons import Reason
from tensorway.core.devices.backend import DeviceBackend
from tensorway.core.devices.drivers import Affine, Nest
from tensorway.core.models.runtime import ValueInfo
from tensorway.core.tensors.tensor import Tensor as Tensor  # set by define_tensor
from tensorway.core.types.device import Device, DeviceLike
from tensorway.core.types.dtypes import DType, DTypeLike
from tensorway.core.types.info import TensorInfo
from tensorway.core.types.metadata import Metadata
from tensorway.core.types.natives import IsTorch, JaxArray, Nulls, OrtValue, Own, TensorLike, TorchTensor
from tensorway.core.types.shapes import Shape, ShapeLike

_Array = np.ndarray[Any, Any]
_Symbols = dict[str, tuple[int, str]]

def connect(callbacks: ModuleType, /) -> None: ...

# native/tensor/

MARK: str
"""The attribute under which a value that we exported remembers its Storage."""
MAX_BYTES: int
dtype_spellings: dict[object, DType]

class Trait:
    """The bits of tensor/strided_shape.h, and the Causes of convert/planner.h."""

    READ_ONLY: Final[int]
    NEGATIVE_STRIDE: Final[int]
    NOT_DENSE: Final[int]
    FRACTIONAL_STRIDE: Final[int]
    UNALIGNED: Final[int]
    BIT_PACKED: Final[int]
    BYTE_SWAPPED: Final[int]
    NEGATED: Final[int]
    CONJUGATED: Final[int]
    UNPACKED: Final[int]
    PAIRED: Final[int]
    LOOSE_BOOLS: Final[int]
    PRODUCER_COPY: Final[int]
    SCATTERED: Final[int]
    ENCODINGS: Final[int]
    CAST: Final[int]
    LAYOUT: Final[int]
    RESHAPE: Final[int]
    PYTHON_VALUES: Final[int]
    COPY_TRUE: Final[int]

@final
class Storage:
    def __new__(cls, size: int, *, device: object = "cpu", alignment: int = 64) -> Storage: ...
    address: Final[int]
    size: Final[int]
    readonly: Final[bool]
    device: Final[Device]
    def __buffer__(self, flags: int, /) -> memoryview: ...

class StridedShape:
    """A shape, a dtype and byte strides that are checked and measured. No strides means dense."""

    def __init__(
        self, shape: ShapeLike, dtype: DType, stride: ShapeLike | None = None, encoding: int = 0
    ) -> None: ...
    shape: Final[Shape]
    dtype: Final[DType]
    stride: Final[Shape | None]
    nbytes: Final[int]
    mem_size: Final[int]
    may_overlap: Final[bool]
    traits: Final[int]
    low: Final[int]
    high: Final[int]

class View:
    def __init__(self, other: View, /) -> None: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    stride: Final[Shape | None]
    dtype: Final[DType]
    device: Final[Device]
    address: Final[int]
    readonly: Final[bool]
    buffer: Final[Storage]
    closed: Final[bool]
    _metadata: Final[Metadata | None]
    _info: Final[TensorInfo | None]
    def __buffer__(self, flags: int, /) -> memoryview: ...

def define_dtype(dtype: DType, code: int, bits: int, numpy: np.dtype[Any], /) -> None: ...
def define_tensor(kind: type[View], /) -> None: ...
def on_host(dlpack_kind: int, /) -> bool: ...
def is_opaque(dlpack_kind: int, /) -> bool: ...
def is_on_cpu(view: View, /) -> bool: ...
def is_on_host(view: View, /) -> bool: ...
def allocate(shape: StridedShape, zeroed: bool = False) -> View: ...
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

def wrap(
    owner: object,
    address: int,
    shape: ShapeLike,
    dtype: DTypeLike,
    stride: ShapeLike | None = None,
    encoding: int = 0,
    device: tuple[int, int] = (1, 0),
    readonly: bool = False,
    also: object = None,
) -> View:
    """A view of memory that `owner` and `also` keep alive. The address is trusted."""

def borrow(
    owner: object,
    address: int,
    shape: ShapeLike,
    dtype: DTypeLike,
    stride: ShapeLike | None = None,
    device: DeviceLike = None,
    readonly: bool = False,
    also: object = None,
) -> Tensor: ...
def as_strided(
    base: View,
    shape: ShapeLike,
    dtype: DType,
    stride: ShapeLike | None = None,
    encoding: int = 0,
    offset: int = 0,
) -> View:
    """Another shape, `offset` bytes from the base's first element, checked against the storage."""

def as_cpu(view: View, /) -> View:
    """The view, with pinned memory labelled as the CPU's."""

def with_owner(view: View, owner: object, size: int | None = None) -> View:
    """On a new Storage: of the same span, or `size` bytes from its address. `owner` holds the old."""

def owner(view: View, /) -> Any:
    """What keeps the memory alive, under any number of Storages."""

def span(view: View, /) -> tuple[int, int]:
    """The first address that the elements touch, and the one after the last."""

def is_allocated(view: View, /) -> bool:
    """Whether tensorway allocated its storage, on the host."""

def set_metadata(view: View, metadata: Metadata | None, info: TensorInfo | None = None) -> None:
    """For a view that nobody else holds yet."""

def traits(view: View, /) -> int: ...
def with_bools_checked(view: View, /) -> View:
    """With the trait LOOSE_BOOLS if it applies, which takes reading every element."""

def storage_shape(view: View, /) -> Shape: ...
def logical_shape(view: View, /) -> Shape: ...
def to_tensor(view: View, /) -> Tensor: ...
def become(view: View, other: View, /) -> None: ...
def close(view: View, /) -> None: ...

# See tensor/slicing.cpp. These keep the base's metadata.
def region(base: View, start: object, shape: object, /) -> Tensor: ...
def select(base: View, key: tuple[object, ...], /) -> Tensor: ...
def batch(base: View, index: object, /) -> Tensor: ...

# See tensor/rearrange.h.
def resolve_shape(shape: object, size: int, /) -> Shape: ...
@overload
def reshape_view(base: Tensor, shape: object, /) -> Tensor | None: ...
@overload
def reshape_view(base: View, shape: object, /) -> View | None: ...
def axis_order(layout: object, rank: int, labels: str | None, /) -> Shape: ...
def labels_conflict(a: str | None, b: str | None, /) -> bool: ...
def permuted_if_dense(base: View, order: Shape, /) -> View | None: ...

# native/exchange/

MAX_DEPTH: int
EXCHANGE_API: object
targets: dict[str, Target]
importers: dict[type, Importer]

class Importer:
    """core/backends/definition.py describes the fields, but for two.

    builds: the one step makes an array of Python numbers, as `python_values.to_array` does.
    tabular: the one step also takes the wanted dtype. In a container, a value that it refuses is left alone.
    """

    def __init__(self, route: object, backend: DeviceBackend | None = None, **fields: object) -> None: ...

class Exporter:
    def __init__(self, route: object, **fields: object) -> None: ...

class Target:
    """See exchange/target.h."""

    def __init__(
        self,
        backend: BaseBackend[Any],
        certain: Iterable[DType],
        has_obstacles: bool,
        has_is_tensor: bool,
        hears_writes: bool,
    ) -> None: ...

def export(backend: DeviceBackend, view: View, writes: bool, /) -> Any: ...
def mark_written(view: View, /) -> None:
    """Tells the framework whose value `writable` was given."""

def backend_of(value: object, /) -> BaseBackend[Any] | None: ...
def is_exchange_api(capsule: object, /) -> bool: ...
def from_ndarray(array: _Array, /) -> View: ...
def is_new_memory(box: list[Any], /) -> bool:
    """Whether the memory of the list's first item can be reached through the list alone."""

def to_ndarray(view: View, /) -> _Array: ...
def from_capsule(capsule: object, owner: object = None) -> View: ...
def to_capsule(view: View, versioned: bool = False, copied: bool = False) -> Any: ...

# See exchange/containers.h.
def is_tensor(value: object, /) -> bool: ...
def is_tabular(value: object, /) -> bool: ...
def is_container(value: object, /) -> bool: ...
def map_tensors(function: Callable[[Any], Any], value: object, reuses: bool = False) -> Any: ...

# native/convert/

copy_scopes: ContextVar[Any]

class _Options(TypedDict, total=False):
    device: DeviceLike
    layout: str | None
    copy: bool | None
    will_not_write: bool
    nulls: Nulls

# These five are public. convert/verbs.cpp has their docstrings.
@overload
def convert(
    x: TensorLike, target: Literal["numpy"], dtype: DTypeLike = None, **options: Unpack[_Options]
) -> _Array: ...
@overload
def convert(
    x: TensorLike, target: Literal["torch"], dtype: DTypeLike = None, **options: Unpack[_Options]
) -> TorchTensor: ...
@overload
def convert(
    x: TensorLike, target: Literal["ort", "onnxruntime"], dtype: DTypeLike = None, **options: Unpack[_Options]
) -> OrtValue: ...
@overload
def convert(
    x: TensorLike, target: Literal["jax"], dtype: DTypeLike = None, **options: Unpack[_Options]
) -> JaxArray: ...
@overload
def convert(
    x: TensorLike, target: Literal["tensorway"], dtype: DTypeLike = None, **options: Unpack[_Options]
) -> Tensor: ...
@overload
def convert(
    x: TensorLike, *, like: _Array, dtype: DTypeLike = None, **options: Unpack[_Options]
) -> _Array: ...
@overload
def convert(
    x: TensorLike, *, like: IsTorch, dtype: DTypeLike = None, **options: Unpack[_Options]
) -> TorchTensor: ...
@overload
def convert(x: TensorLike, *, like: Own, dtype: DTypeLike = None, **options: Unpack[_Options]) -> Own: ...
@overload
def convert(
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
) -> Any: ...
@overload
def cast(x: _Array, dtype: DTypeLike, *, copy: bool | None = None) -> _Array: ...
@overload
def cast(x: IsTorch, dtype: DTypeLike, *, copy: bool | None = None) -> TorchTensor: ...
@overload
def cast(x: Own, dtype: DTypeLike, *, copy: bool | None = None) -> Own: ...
@overload
def cast(x: object, dtype: DTypeLike, *, copy: bool | None = None) -> Any: ...
@overload
def reshape(x: _Array, shape: ShapeLike, *, copy: bool | None = None) -> _Array: ...
@overload
def reshape(x: IsTorch, shape: ShapeLike, *, copy: bool | None = None) -> TorchTensor: ...
@overload
def reshape(x: Own, shape: ShapeLike, *, copy: bool | None = None) -> Own: ...
@overload
def reshape(x: object, shape: ShapeLike, *, copy: bool | None = None) -> Any: ...
@overload
def to_device(x: _Array, device: DeviceLike, *, copy: bool | None = None) -> _Array: ...
@overload
def to_device(x: IsTorch, device: DeviceLike, *, copy: bool | None = None) -> TorchTensor: ...
@overload
def to_device(x: Own, device: DeviceLike, *, copy: bool | None = None) -> Own: ...
@overload
def to_device(x: object, device: DeviceLike, *, copy: bool | None = None) -> Any: ...
def as_tensor(
    x: object, *, dtype: DTypeLike = None, copy: bool | None = None, nulls: Nulls = None
) -> Tensor: ...
def hand_off(
    x: object,
    target: str | DeviceBackend,
    copy: bool | None = None,
    will_not_write: bool = False,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    layout: str | None = None,
    shape: ShapeLike | None = None,
    nulls: Nulls = None,
    why: Reason | None = None,
) -> Any:
    """`convert` for one tensor, list of numbers or View. `why` is copy=True in other words."""

def explain(
    x: object, target: str | None, /, *options: object, **named: object
) -> list[tuple[list[Reason], int]]:
    """The reasons and the bytes of each copy that `convert` would make."""

def to_consumer(tensor: View, device: DeviceLike, copy: bool | None, /) -> View:
    """A view that any DLPack consumer can take."""

def describe(value: object, keeps: bool = False) -> tuple[View, Reason | None]:
    """The value's memory. If a Reason comes with it, that is a copy's, and may hold nothing yet.

    keeps: a Tensor will be made of it, so its framework must not move it, and is told of writes.
    """

def read(value: object, wanted: DType | None = None, keeps: bool = False) -> View:
    """The value's elements. Python numbers are kept exactly enough to check them against `wanted`."""

def dense_copy(view: View, /) -> View: ...
def writable(value: object, /) -> View: ...
def overlap(a: View, b: View, /) -> bool: ...
def check_cast(source: DType, destination: DType, /) -> None: ...
def empty(shape: ShapeLike, dtype: DTypeLike, device: DeviceLike, zeroed: bool, /) -> Tensor: ...
def empty_like(view: View, /) -> Tensor:
    """With the view's metadata, and with its strides where they make sense for new memory."""

def copy_into(source: View, destination: View, transform: Transform, why: Reason | None, /) -> None:
    """The caller has checked that the shapes agree. With no `why`, the copy is not traced."""

def copy_as(
    source: View, dtype: DTypeLike, metadata: Metadata | None, transform: Transform, why: Reason | None, /
) -> Tensor:
    """As `copy_into`, with new, dense memory for the destination."""

def normalize(*arguments: object) -> Any: ...

class Operation(Enum):
    NORMALIZE = ...
    NORMALIZE_DOUBLE = ...
    DEQUANTIZE = ...
    QUANTIZE = ...
    QUANTIZE_FLOAT = ...

class Mode(Enum):
    VALUES = ...
    CODES = ...
    STORAGE = ...
    ZEROS = ...

class Transform:
    """See convert/copy_loops.h."""

    def __init__(self, mode: Mode, order: Shape = ()) -> None: ...
    mode: Final[Mode]
    def loops(
        self, source: View, destination: View, /
    ) -> tuple[list[Nest], list[Nest], tuple[Affine, ...]]: ...
    def run_on_host(self, source: View, destination: View, /) -> None: ...

class Feeder:
    """Hands a model's typed inputs to the backend `receiver`. The settings are those of a Runner."""

    def __init__(
        self,
        receiver: DeviceBackend,
        as_array: Collection[DType],
        casts: bool,
        writes: bool = False,
        takes_host_inputs: bool = False,
        device: DeviceLike = "cpu",
    ) -> None: ...
    def feed(self, value: object, dtype: DType, /) -> Any: ...
    def feed_all(
        self,
        values: dict[Any, Any],
        infos: dict[str, ValueInfo],
        symbols: _Symbols,
        check_dims: bool,
        signature: object,
        /,
    ) -> dict[Any, Any]: ...

def misfit(info: ValueInfo, shape: Sequence[int], symbols: _Symbols, check_dims: bool, /) -> str | None: ...
def deliver(value: object, target: str | DeviceBackend, is_implied: bool, /) -> Any:
    """Hands a result off. If the caller did not name the target, NumPy stands in where that falls back."""

class Placement:
    """Where each request lies in a batch. It holds no tensor.

    rows: each request's number of rows.
    lengths: each request's lengths on `axes`.
    padded: the batch's lengths on `axes`.
    stacked: whether each request is one example, with no axis of rows.
    frameworks: the name of each request's backend.
    """

    rows: tuple[int, ...]
    lengths: tuple[tuple[int, ...], ...]
    padded: tuple[int, ...]
    axes: tuple[int, ...]
    left: bool
    stacked: bool
    frameworks: Sequence[str]
    def __init__(
        self,
        rows: Iterable[int],
        lengths: Iterable[Iterable[int]],
        padded: Sequence[int],
        axes: Sequence[int],
        left: bool,
        stacked: bool,
        frameworks: Sequence[str],
    ) -> None: ...
    def cut(self, array: _Array, trim: bool, /) -> list[_Array]: ...
    def indices(self, shape: Sequence[int], trim: bool, /) -> list[tuple[Any, ...]]:
        """The index of each request's part, for an output that is no array of numbers."""
    def mask(self, dtype: DTypeLike, allocate: Callable[..., View] | None, /) -> _Array: ...

class Column:
    """One input's tensor in each request."""

    rank: int
    dtype: DType
    strings: _Array | None
    """If given, the tensors hold indices into these. Index 0 is the padding."""
    def place(
        self,
        axes: Sequence[int],
        stacked: bool,
        left: bool,
        multiple_of: int,
        frameworks: Sequence[str],
        known: list[Placement],
        /,
    ) -> Placement:
        """One of `known`, or a new one that it adds there. An InputError has the request's `index`."""
    def join(
        self, where: Placement, filler: _Array | None, allocate: Callable[..., View] | None, /
    ) -> _Array: ...

def read_column(values: list[Any], /) -> Column | None:
    """None unless all are frameworks' tensors on the host, of one dtype and without metadata."""

def frameworks_of(columns: dict[Any, list[Any]], count: int, /) -> list[str]:
    """For each request, the backend of its first tensor."""

def set_thread_count(wanted: int, quota: int, /) -> None: ...
def thread_count() -> int: ...
def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None:
    """For tests and benchmarks. The results are the same on each."""
