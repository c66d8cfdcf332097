"""Turns a copy's loops into launches of convert.cu."""

from __future__ import annotations

import ctypes
import struct
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from math import gcd, prod
from typing import Any

from cuda.bindings import driver as cu

from tensorway.adapters.cuda import compiler
from tensorway.adapters.cuda.compiler import Variant
from tensorway.adapters.cuda.contexts import call, context, handle_of
from tensorway.adapters.cuda.events import Event
from tensorway.core import _native
from tensorway.core._native import Operation, Trait, View
from tensorway.core.devices import drivers
from tensorway.core.devices.drivers import Affine, Loops, Nest, Stream
from tensorway.core.types.device import Device

# These numbers are those of convert.cu, which knows a dtype by its ONNX number.
_BLANK = 0
_SOURCE_FLAGS = {
    Trait.BIT_PACKED: 1,
    Trait.UNPACKED: 2,
    Trait.BYTE_SWAPPED: 4,
    Trait.NEGATED: 8,
    Trait.CONJUGATED: 16,
}
_TO_PACKED, _UNALIGNED, _WIDE_INDEX, _TERMS_VARY = 32, 64, 128, 256
_OPERATIONS = {
    Operation.NORMALIZE: 1,
    Operation.NORMALIZE_DOUBLE: 2,
    Operation.DEQUANTIZE: 3,
    Operation.QUANTIZE: 4,
    Operation.QUANTIZE_FLOAT: 5,
}
_GROUP = 4
_THREADS, _MAX_BLOCKS = 256, 1 << 20

Loop = tuple[int, list[int]]


@dataclass(frozen=True, slots=True)
class Launch:
    variant: Variant
    blocks: int
    job: bytes
    """The end of Job in convert.cu, from its count on."""


def _launch(loops: Loops, nest: Nest, is_blank: bool, source: View, destination: View) -> Launch:
    # Innermost first, so that neighbouring threads write neighbouring elements.
    start, axes = nest[0], nest[1][::-1] or [(1, [0] * 5)]
    skews = source.address % 16, destination.address % 16
    widths = source.dtype.numpy.itemsize, destination.dtype.numpy.itemsize
    flags = (
        0
        if is_blank
        else sum(flag for trait, flag in _SOURCE_FLAGS.items() if _native.traits(source) & trait)
    )
    flags |= _TO_PACKED if _native.traits(destination) & Trait.BIT_PACKED else 0

    def alignment(side: int, among: list[Loop]) -> int:
        return gcd(skews[side] + start[side], *(steps[side] for _, steps in among))

    # A GPU faults on a misaligned access.
    if alignment(1, axes) % widths[1] or (not is_blank and alignment(0, axes) % widths[0]):
        flags |= _UNALIGNED
    # A thread takes a group of elements where it can store them with one instruction.
    length, steps = axes[0]
    is_grouped = steps[1] == widths[1] and not (
        flags & (_TO_PACKED | _UNALIGNED)
        or length % _GROUP
        or alignment(1, axes[1:]) % min(_GROUP * widths[1], 16)
    )
    group = _GROUP if is_grouped else 1
    flags |= _TERMS_VARY if is_grouped and any(steps[2:]) else 0
    count = prod(length for length, _ in axes) // group
    reach = max(abs(start[at]) + sum(n * abs(steps[at]) for n, steps in axes) for at in range(len(start)))
    if max(reach, count + _THREADS * _MAX_BLOCKS) >= 2**31:
        flags |= _WIDE_INDEX

    operations = [0 if is_blank else _OPERATIONS[affine[0]] for affine in loops.affines] + [0] * 3
    first, second, third = operations[:3]
    kinds = _BLANK if is_blank else source.dtype.onnx, destination.dtype.onnx
    axes[0] = (length // group, steps)
    numbers = [count, *start, *(number for length, steps in axes for number in (length, *steps))]
    return Launch(
        Variant(*kinds, flags, first, second, third, len(axes), group),
        min(-(-count // _THREADS), _MAX_BLOCKS),
        struct.pack(f"{len(numbers)}q", *numbers),
    )


@cache
def _side_stream(device: Device) -> Stream:
    """One that none of the caller's work can hold up."""
    stream = context(device.index).device.create_stream()
    return Stream(device, int(stream.handle), stream)


@lru_cache(maxsize=256)
def _terms(affines: tuple[Affine, ...], device: Device) -> tuple[object, bytes]:
    """The shifts and the scales on the device, and the part of Job that leads to them.

    They stay there for later calls, since the host has to wait for their upload.
    """
    tables = [table.ljust(-(-len(table) // 8) * 8) for affine in affines for table in affine[2:]]
    factor = prod(affine[1] for affine in affines)  # only a normalization has one
    if not tables:
        return None, struct.pack("6Qd", *[0] * 6, factor)
    driver = drivers.require(device, "run the kernel")
    data, stream = b"".join(tables), _side_stream(device)
    block = driver.allocate(len(data), stream)
    call(cu.cuMemcpyHtoDAsync, block.address, data, len(data), handle_of(stream))
    Event(stream).wait()
    addresses = list(accumulate(map(len, tables[:-1]), initial=block.address))
    # Any stream may still be reading them when they leave the cache.
    held = _native.borrow_storage(0, 0, (1, 0), True, None, lambda: driver.hold(block, device, None))
    return held, struct.pack("6Qd", *addresses, *[0] * (6 - len(addresses)), factor)


def run(loops: Loops, source: View, destination: View, stream: Stream) -> None:
    device = Device("cuda", stream.device.index)
    _held, terms = _terms(loops.affines, device)
    head = struct.pack("2Q", source.address, destination.address) + terms
    planned = [_launch(loops, nest, False, source, destination) for nest in loops.nests]
    planned += [_launch(loops, nest, True, source, destination) for nest in loops.blanks]
    # All are compiled before any runs, so that a failure leaves nothing half written.
    functions: list[Any] = [compiler.function(launch.variant, device.index) for launch in planned]
    for launch, function in zip(planned, functions, strict=True):
        # cuda.core 1.3 launches no kernel that takes a struct.
        job = ctypes.create_string_buffer(head + launch.job)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(job))
        grid, block = (launch.blocks, 1, 1), (_THREADS, 1, 1)
        kernel, queue = cu.CUfunction(int(function.handle)), handle_of(stream)
        call(cu.cuLaunchKernel, kernel, *grid, *block, 0, queue, ctypes.addressof(parameters), 0)
