"""TensorInfo: a description of a tensor that owns no memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from typing import Any

from tensorway.core import _native, dtypes, pickling
from tensorway.core._native import Trait
from tensorway.core.dtypes import DType, DTypeLike
from tensorway.core.errors import ArgumentError, type_name
from tensorway.core.shapes import Shape, ShapeLike, integers


@dataclass(frozen=True, init=False, repr=False, slots=True)
class TensorInfo:
    """Shape, dtype and strides. Immutable and hashable; make one with `create_nd`."""

    shape: Shape
    dtype: DType
    stride: Shape | None
    """Bytes between neighbours on each axis; None for sub-byte dtypes, which are always dense."""
    nbytes: int = field(compare=False)
    """The bytes that the elements take, gaps left out."""
    is_contiguous: bool = field(compare=False)
    """Whether the elements are in row-major order without gaps."""

    def __init__(self, other: TensorInfo) -> None:
        if not isinstance(other, TensorInfo):
            raise ArgumentError(
                f"TensorInfo() copies another TensorInfo, not a {type_name(other)}. "
                "Use TensorInfo.create_nd(shape, dtype)."
            )
        self._describe(other.shape, other.dtype, other.stride)

    @classmethod
    def create_nd(cls, shape: ShapeLike, dtype: DTypeLike, stride: ShapeLike | None = None) -> TensorInfo:
        """An n-dimensional tensor. Strides count bytes; none, or an empty sequence, means dense."""
        info = object.__new__(cls)
        strides = None if stride is None else integers(stride, "stride")
        info._describe(integers(shape, "shape"), dtypes.dtype(dtype), strides or None)
        return info

    def _describe(self, shape: Shape, dtype: DType, stride: Shape | None) -> None:
        stride, nbytes, traits = _native.measure(shape, dtype, stride)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "stride", stride)
        object.__setattr__(self, "nbytes", nbytes)
        object.__setattr__(self, "is_contiguous", not traits & Trait.NOT_DENSE)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    def __repr__(self) -> str:
        stride = "" if self.is_contiguous else f", stride={self.stride}"
        return f"TensorInfo(shape={self.shape}, dtype={self.dtype}{stride})"

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce("TensorInfo", shape=self.shape, dtype=self.dtype.name, stride=self.stride)


pickling.restorer("TensorInfo")(TensorInfo.create_nd)
