"""Turns a copy between two described tensors into the kernel's loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise, product
from math import lcm, prod
from typing import Any, NamedTuple

from tensorway.core import _native, dtypes, shapes, yuv
from tensorway.core._native import Layout, Operation, Program, Trait, View
from tensorway.core.dtypes import DType
from tensorway.core.errors import UnsupportedError
from tensorway.core.meaning import PLAIN, Meaning
from tensorway.core.regions import Axis, Region
from tensorway.core.shapes import ENCODINGS, Shape

_OPERANDS = 5  # source, destination, and a channel for each of three maths
_STILL = Axis(0)

Nest = tuple[list[int], list[tuple[int, list[int]]]]


class Math(NamedTuple):
    """See native/kernel/pipeline.h."""

    operation: Operation
    factor: float
    shifts: bytes
    scales: bytes
    axis: int | None
    """The destination's axis along which the terms change."""


class _Side(NamedTuple):
    """A view without its memory."""

    storage_shape: Shape
    dtype: DType
    stride: Shape | None
    encoding: int
    meaning: Meaning

    @classmethod
    def of(cls, view: View, raw: bool = False) -> _Side:
        meaning = PLAIN if raw else view._meaning or PLAIN
        return cls(view.shape, view.dtype, view.stride, _native.traits(view) & ENCODINGS, meaning)

    @property
    def layout(self) -> Layout:
        return Layout(self.storage_shape, self.dtype, self.stride, self.encoding)

    @property
    def steps(self) -> Shape:
        """In bytes, or in elements where those are packed."""
        return shapes.dense_steps(self.storage_shape) if self.stride is None else self.stride

    def regions(self) -> list[Region]:
        if self.meaning.form:
            return self.meaning.form.regions(self.steps)
        axes = tuple(map(Axis, self.steps))
        if self.encoding & Trait.PAIRED:
            axes = (*(Axis(2 * step) for step in self.steps[:-1]), Axis(2 * self.steps[-1], 2, 1))
        return [Region((0,) * len(axes), self.storage_shape, axes)]

    def padding(self) -> list[Region]:
        return self.meaning.form.padding(self.steps) if self.meaning.form else []


@dataclass(frozen=True, eq=False)
class Loops:
    """One copy, for any kernel. Each step is in bytes, or in elements where those are packed."""

    source: _Side
    destination: _Side
    nests: list[Nest]
    blanks: list[Nest]
    """These write zeros."""
    maths: list[Math]
    compiled: dict[object, Any] = field(default_factory=dict)
    """What drivers have made of it."""

    @cached_property
    def on_host(self) -> Program:
        terms = [each[:4] for each in self.maths]
        return Program(self.source.layout, self.destination.layout, self.nests, self.blanks, terms)

    def run(self, source: View, destination: View) -> None:
        self.on_host.run(source, destination)

    @cached_property
    def is_plain_copy(self) -> bool:
        """Whether it only copies one dense run of bytes."""
        a, b = self.source, self.destination
        if a.dtype is not b.dtype or self.maths or self.blanks or len(self.nests) != 1:
            return False
        if (a.layout.traits | b.layout.traits) & (Trait.NOT_DENSE | Trait.PACKED | ENCODINGS):
            return False
        start, loops = self.nests[0]
        whole = prod(length for length, _ in loops) == prod(a.storage_shape) == prod(b.storage_shape)
        return whole and start[:2] == [0, 0] and all(steps[0] == steps[1] for _, steps in loops)


def check_cast(source: DType, destination: DType) -> None:
    if source in dtypes.COMPLEX and destination not in dtypes.COMPLEX and destination is not dtypes.bool:
        raise UnsupportedError(
            f"cannot cast {source} to {destination}: the imaginary part would be lost. "
            "Take the real part first."
        )


def for_values(
    source: View,
    destination: View,
    order: Shape | None = None,
    math: Math | None = None,
    flip: int | None = None,
) -> Loops:
    """Gives the destination the source's values, through any quantization and format.

    The destination's axis i is the source's axis order[i], reversed if i is `flip`.
    """
    return _compile(_Side.of(source), _Side.of(destination), order, math, flip)


def for_storage(source: View, destination: View, order: Shape | None = None) -> Loops:
    """Copies the stored elements, whatever they mean."""
    return _compile(_Side.of(source, raw=True), _Side.of(destination, raw=True), order, None, None)


def for_zeros(view: View) -> Loops:
    return _compile_zeros(_Side.of(view))


@lru_cache(maxsize=256)
def _compile_zeros(side: _Side) -> Loops:
    return Loops(side, side, [], _blanks(side.regions() + side.padding()), [])


@lru_cache(maxsize=256)
def _compile(
    source: _Side, destination: _Side, order: Shape | None, math: Math | None, flip: int | None
) -> Loops:
    check_cast(source.dtype, destination.dtype)
    yuv.check_holds_chroma(source.meaning.form, destination.meaning.form)
    sources = source.regions()
    order = order or tuple(range(len(sources[0].axes)))
    maths = _maths(source, destination, order, math)
    nests: list[Nest] = []
    for given, to in product(sources, destination.regions()):
        start = tuple(max(given.start[axis], first) for axis, first in zip(order, to.start, strict=True))
        stop = tuple(min(given.stop[axis], last) for axis, last in zip(order, to.stop, strict=True))
        operands = [Region(start, stop, tuple(given.axes[axis] for axis in order), given.offset), to]
        for each in maths:
            axes = tuple(Axis(1) if axis == each.axis else _STILL for axis in range(len(order)))
            operands.append(Region(start, stop, axes))
        if flip is not None:
            last = given.stop[order[flip]] - 1
            operands[0] = _flipped(operands[0], flip, last)
            if maths[0].operation == Operation.DEQUANTIZE:
                operands[2] = _flipped(operands[2], flip, last)
        nests += _nests(start, stop, operands)
    return Loops(source, destination, nests, _blanks(destination.padding()), maths)


def _maths(source: _Side, destination: _Side, order: Shape, math: Math | None) -> list[Math]:
    before = after = None
    if quant := source.meaning.quant:
        before = Math(
            Operation.DEQUANTIZE, 1, *quant._tables, None if quant.axis is None else order.index(quant.axis)
        )
    if quant := destination.meaning.quant:
        operation = Operation.QUANTIZE if destination.dtype in dtypes.INTEGERS else Operation.QUANTIZE_FLOAT
        after = Math(operation, 1, *quant._tables, quant.axis)
    if before and after and not math and source.dtype is destination.dtype and before[1:] == after[1:]:
        return []  # the same codes
    return [each for each in (before, math, after) if each]


def _flipped(region: Region, axis: int, last: int) -> Region:
    step = region.axes[axis].outer
    axes = (*region.axes[:axis], Axis(-step), *region.axes[axis + 1 :])
    return region._replace(axes=axes, offset=region.offset + last * step)


def _blanks(regions: list[Region]) -> list[Nest]:
    return [
        nest
        for region in regions
        for nest in _nests(region.start, region.stop, [Region((), (), (_STILL,) * len(region.axes)), region])
    ]


def _nests(start: Shape, stop: Shape, operands: Sequence[Region]) -> Iterator[Nest]:
    """Loops with constant steps that visit every index from start to stop, once."""
    if any(first >= last for first, last in zip(start, stop, strict=True)):
        return
    unused = [0] * (_OPERANDS - len(operands))
    by_axis = list(zip(*(operand.axes for operand in operands), strict=True))
    for runs in product(*map(_runs, start, stop, by_axis)):
        offsets = [operand.offset for operand in operands]
        loops = []
        for (index, spans), axes in zip(runs, by_axis, strict=True):
            here = [axis.at(index) for axis in axes]
            offsets = [offset + at for offset, at in zip(offsets, here, strict=True)]
            for length, by in spans:
                steps = [axis.at(index + by) - at for axis, at in zip(axes, here, strict=True)]
                if length > 1 and steps[1]:  # pixels that share a chroma sample write it once
                    loops.append((length, steps + unused))
        yield offsets + unused, loops


def _runs(start: int, stop: int, axes: Sequence[Axis]) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """Cuts an axis where any block ends. Gives each run's first index, and its loops' lengths and steps."""
    blocks = {axis.block for axis in axes} - {1}
    period = lcm(*blocks)
    first = min(stop, -(-start // period) * period)
    last = max(first, stop // period * period)
    for low, high, repeats in (
        (start, first, 1),
        (first, first + period, (last - first) // period),
        (last, stop, 1),
    ):
        if repeats and low < high:
            cuts = {low, high}.union(*(range(low - low % block + block, high, block) for block in blocks))
            for left, right in pairwise(sorted(cuts)):
                yield left, [(repeats, period), (right - left, 1)]


def instruction_sets() -> list[str]:
    return _native.instruction_sets()


def use_instruction_set(name: str) -> None:
    """For tests and benchmarks. The results are the same on each."""
    _native.use_instruction_set(instruction_sets().index(name))
    _compile.cache_clear()
    _compile_zeros.cache_clear()
    _native.forget()
