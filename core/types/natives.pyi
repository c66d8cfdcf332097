"""Where a framework is not installed, its type is Any. The protocols match its values all the same."""

from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import jax
import onnxruntime  # pyright: ignore[reportMissingTypeStubs]
import torch

from tensorway.core._native import View

TorchTensor: TypeAlias = torch.Tensor
JaxArray: TypeAlias = jax.Array
OrtValue: TypeAlias = onnxruntime.OrtValue

Nulls: TypeAlias = Literal["nan"] | float | None

class IsTorch(Protocol):
    def untyped_storage(self) -> Any: ...

class _IsJax(Protocol):
    def block_until_ready(self) -> Any: ...

class _IsOrt(Protocol):
    def is_sparse_tensor(self) -> Any: ...

class _Producer(Protocol):
    def __dlpack_device__(self) -> Any: ...

class _HasArray(Protocol):
    def __array__(self) -> Any: ...

class _HasInterface(Protocol):
    @property
    def __array_interface__(self) -> Any: ...

TensorLike: TypeAlias = _Producer | _HasArray | _HasInterface | _IsOrt | _IsJax
"""One tensor, and no container of them."""
Own = TypeVar("Own", bound=View | _IsJax | _IsOrt)
"""A tensor whose results have its very type."""
