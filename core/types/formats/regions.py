"""Where each element of a format lies. native/convert/copy_loops.cpp turns this into loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape


class Axis(NamedTuple):
    """Index i lies at `i // block * outer + i % block * inner`."""

    outer: int
    block: int = 1
    inner: int = 0


class Region(NamedTuple):
    """The elements from `start` up to `stop`. Index 0 would lie at `offset`."""

    start: Shape
    stop: Shape
    axes: tuple[Axis, ...]
    offset: int = 0


class Format(Protocol):
    """A format applied to one shape: how a logical tensor lies in a strided one, its storage."""

    def __hash__(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def storage_shape(self) -> Shape: ...
    @property
    def samples(self) -> int:
        """How many values are stored, padding left out."""

    @property
    def batched(self) -> bool:
        """Whether axis 0 of the shape is axis 0 of the storage."""

    @property
    def scattered(self) -> bool:
        """Whether the storage spans gaps that need not be memory, so that only `regions` may be read."""

    def regions(self, steps: Sequence[int]) -> list[Region]:
        """The elements, given the storage's steps."""

    def padding(self, steps: Sequence[int]) -> list[Region]:
        """What must be zero."""

    def with_batch(self, length: int) -> Format: ...

    def astype(self, old: DType, new: DType) -> Format:
        """The same format for dense memory of another dtype, or of the same."""
