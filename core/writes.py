"""Writes into memory that exists: copy_to, cast_to, set_data and set_zero, on any device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from tensorway.core import (
    _native,
    borrowing,
    containers,
    copies,
    dtypes,
    memory,
    placement,
    programs,
    shapes,
    sources,
    transfers,
)
from tensorway.core import meaning as meanings
from tensorway.core._native import Program, Trait, View
from tensorway.core.copies import Request
from tensorway.core.device import CPU
from tensorway.core.errors import ArgumentError, type_name
from tensorway.core.info import TensorInfo, info_of, mismatch
from tensorway.core.meaning import PLAIN
from tensorway.core.programs import Loops
from tensorway.core.reasons import Reason, reasons_for
from tensorway.core.shapes import Shape
from tensorway.core.yuv import Frames

_UNWRITABLE = Trait.PRODUCER_COPY | shapes.ENCODINGS & ~Trait.UNPACKED
_OVERLAP = Reason("the source overlaps the destination", "overlap", asked=True)


def writable(value: object) -> View:
    """The memory of any framework's tensor, if each element can be written on its own."""
    if isinstance(value, np.generic) or not (
        isinstance(value, bytes | bytearray) or containers.is_tensor(value)
    ):
        raise ArgumentError(f"a {type_name(value)} is not a tensor that can be written to")
    found = borrowing.describe(value)
    view = found.view
    if found.scattered:
        raise ArgumentError(f"cannot write to the tensor: {found.scattered.reason}")
    if view.readonly and view.size:
        raise ArgumentError("cannot write to the tensor: it is read-only")
    if problems := reasons_for(view, _UNWRITABLE):
        raise ArgumentError(f"cannot write to the tensor: {'; '.join(problems)}")
    if shapes.may_overlap_itself(view):
        raise ArgumentError(
            "cannot write to the tensor: its elements may overlap in memory, as in a broadcast view"
        )
    return view


def called(verb: str) -> list[Reason]:
    return [Reason(f"{verb} was called", "copy", asked=True)]


def write(
    source: View, destination: View, planner: Callable[[View, View], Loops], why: list[Reason]
) -> Program | None:
    """Runs the planner's loops between any two tensors. Returns a host program that ran on just those."""
    given = source
    if not destination.device.on_host and not transfers.is_driven(destination):
        staged = _staging(destination)
        write(source, staged, planner, [])
        placement.by_framework(CPU, destination.device).assign(staged, destination)
        copies.record(why, destination.nbytes)
        return None
    loops, place = planner(source, destination), placement.home(destination)
    if shapes.overlap(source, destination):
        source = placement.dense_copy(source)
        copies.record([_OVERLAP], source.nbytes)
    if placement.home(source) == place:
        pass
    elif loops.is_plain_copy and type(placement.find(source.device, place)) is placement.Move:
        transfers.copy(source, destination)
        copies.record(why, destination.nbytes)
        return None
    else:
        source = placement.carried(source, place)
    transfers.run(loops if source is given else planner(source, destination), source, destination)
    copies.record(why, destination.nbytes)
    return loops.on_host if source is given and place == CPU else None


def _staging(view: View) -> View:
    """Zeroed host memory for a tensor that only a framework can write to."""
    fresh = _native.allocate(view.shape, view.dtype, zeroed=True)
    _native.describe(fresh, view._meaning)
    return fresh


def _unquantized(view: View) -> View:
    old, plain = view._meaning or PLAIN, View(view)
    _native.describe(plain, meanings.meaning(old.layout, None, old.form, old.expand_dims))
    return plain


def copy_to(source: View, destination: View, why: list[Reason]) -> Program | None:
    have, want = info_of(source), info_of(destination)
    if field := mismatch(have, want):
        raise ArgumentError(
            f"cannot copy {have} to {want}: they differ in {field}."
            + ("" if field == "shape" else " cast_to converts.")
        )
    return write(_unquantized(source), _unquantized(destination), programs.for_values, why)


def _order(have: TensorInfo, want: TensorInfo) -> Shape | None:
    """The source axis of each destination axis, by label where both have the same letters."""
    order = None
    if have.layout and want.layout and sorted(have.layout) == sorted(want.layout):
        order = tuple(map(have.layout.index, want.layout))
    elif shapes.labels_conflict(have.layout, want.layout):
        raise ArgumentError(f"cannot cast {have} to {want}: their layouts name different axes")
    if tuple(have.shape[axis] for axis in order or range(have.rank)) != want.shape:
        raise ArgumentError(f"cannot cast {have} to {want}: they differ in shape")
    return order


def cast_to(source: View, destination: View, why: list[Reason]) -> Program | None:
    order = _order(info_of(source), info_of(destination))
    return write(source, destination, partial(programs.for_values, order=order), why)


def into(
    action: Callable[[View, View, list[Reason]], Program | None], tensor: View, dst: object, request: Request
) -> None:
    """Does copy_to or cast_to, and remembers how."""
    source, destination = View(tensor), writable(dst)
    if program := action(source, destination, called(str(request[0]))):
        _native.remember(request, tensor, dst, program, source, destination, None, copies.TRACES)


def converted(tensor: View, source: View, info: TensorInfo, request: Request) -> View:
    """New dense memory, on the source's device, with its values. `source` is the tensor, or it relabelled."""
    fresh = memory.allocate(info, placement.home(source), filled=True, like=source)
    _native.describe(fresh, info._meaning)
    if program := cast_to(source, fresh, called(str(request[0]))):
        _native.remember(
            request, tensor, None, program, source, fresh, _native.exporters["tensorway"], copies.TRACES
        )
    return fresh


def set_zero(tensor: View) -> None:
    view = writable(tensor)
    if view.device.on_host or transfers.is_driven(view):
        transfers.run(programs.for_zeros(view), view, view)
    else:
        placement.by_framework(CPU, view.device).assign(_staging(view), view)


def set_data(tensor: View, values: object) -> None:
    destination = writable(tensor)
    want = info_of(destination)
    source = borrowing.borrow(values, None if want.quant else want.dtype, cuts=False).view
    have = info_of(source)
    if have._form or (have.layout and want.layout and have.rank == want.rank):
        _order(have, want)  # checks the shape
    else:
        source, destination = _shaped_alike(source, destination, want)
    if not have.quant and (have.dtype is want.dtype or have.dtype in dtypes.INTEGERS):
        destination = _unquantized(destination)  # these are stored codes, as numpy() shows them
    if not (destination._meaning or PLAIN).quant and (have.quant or have.dtype is not want.dtype):
        programs.check_cast(have.dtype, want.dtype)
        if not sources.fits(borrowing.as_numbers(source), want.dtype):
            raise ArgumentError(
                f"some of the {have.dtype} values do not fit {want.dtype}, so none was written. "
                "cast_to would wrap or saturate them."
            )
    if want.quant and (destination._meaning or PLAIN).quant and info_of(destination).shape != want.shape:
        raise ArgumentError(f"values to be quantized come in the shape {want.shape}, not {have.shape}")
    cast_to(source, destination, called("Tensor.set_data"))


def _shaped_alike(source: View, destination: View, want: TensorInfo) -> tuple[View, View]:
    """The values in the destination's logical shape, or both in the shape of its storage."""
    is_yuv = isinstance(want._form, Frames)  # whose flat run is as a decoder writes it
    flat = want.storage_size if is_yuv else want.size
    if source.shape == want.shape or (source.shape == (flat,) and not is_yuv):
        shape = want.shape
    elif source.shape in (want.storage_shape, (want.storage_size,)):
        shape, destination = want.storage_shape, View(destination)
        _native.describe(destination, meanings.meaning(None, want.quant, None, None))
    else:
        raise ArgumentError(
            f"cannot set {want} from values of shape {source.shape}. "
            f"Give the shape {want.storage_shape if is_yuv else want.shape}, or a flat run of {flat} values."
        )
    quant = (source._meaning or PLAIN).quant
    meaning = meanings.reshaped(meanings.Meaning(quant=quant), source.shape, shape)
    shaped = _native.reshape_view(source, shape)
    if shaped is None:  # only pairs of float4 with gaps have no such view
        shaped = sources.from_array(borrowing.as_numbers(source).reshape(shape))
    _native.describe(shaped, meaning)
    return shaped, destination
