"""Rewrites a tensor file in another format, dtype or layout, holding little of it in memory."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np

from tensorway._files import formats
from tensorway._files.contents import Entry
from tensorway._names import some
from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.backends import registry
from tensorway.core.errors import ArgumentError
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType
from tensorway.core.types.info import TensorInfo


@dataclass(frozen=True, slots=True)
class Conversion:
    tensors: int
    cast: int
    reordered: int
    nbytes: int
    notes: list[str]


def _largest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]


def _overflows(view: View, dtype: DType) -> bool:
    # bfloat16 has all but a 256th of float32's range, which is not worth a second pass over the data.
    if not view.size or _largest(view.dtype) < 1.01 * _largest(dtype):
        return False
    wide = dtypes.float64 if view.dtype is dtypes.float64 else dtypes.float32
    values = _native.hand_off(view, registry.backend("numpy"), dtype=wide)
    limit = _largest(dtype)
    if -limit <= values.min() and values.max() <= limit:
        return False
    return bool((np.isfinite(values) & (np.abs(values) > limit)).any())


def convert_file(
    source: Path,
    destination: Path,
    dtype: DType | None,
    layout: str | None,
    info: TensorInfo | None,
    progress: Callable[[int, int], None],
) -> Conversion:
    """`dtype` is for the floating tensors, and `layout` for those with as many axes as it names."""
    form = formats.for_writing(destination)
    order = (
        None
        if layout is None
        else _native.axis_order(layout, len(layout.split("->")[0].replace(" ", "")), None)
    )
    contents = formats.read(source, info)
    if contents.tree is not None and source.suffix.lower() == destination.suffix.lower() == ".bin":
        form = formats.CHECKPOINTS[0]  # a hub's checkpoint stays one
    total, finished = sum(prod(entry.shape) for entry in contents.entries.values()), 0
    overflowed: dict[str, None] = {}

    def done(name: str, before: Entry, view: View) -> None:
        nonlocal finished
        if dtype and view.dtype in dtypes.FLOATS and name not in overflowed and _overflows(view, dtype):
            overflowed[name] = None
        before.done(view)
        finished += view.size
        progress(finished, total)

    cast = reordered = 0
    for name, before in contents.entries.items():
        entry = replace(before, done=partial(done, name, before))
        if dtype and entry.is_tensor and entry.dtype in dtypes.FLOATS and entry.dtype is not dtype:
            entry, cast = replace(entry, dtype=dtype), cast + 1
        if order is not None and entry.is_tensor and len(entry.shape) == len(order):
            entry = replace(entry, shape=tuple(entry.shape[axis] for axis in order), layout=layout)
            reordered += 1
        contents.entries[name] = entry
    if order is not None and not reordered:
        raise ArgumentError(f"the layout {layout!r} names {len(order)} axes, and no tensor has that many")

    notes = []
    if contents.left_out and not (form.keeps_tree and contents.tree is not None):
        if destination.exists() and os.path.samefile(source, destination):
            raise ArgumentError(
                f"converting in place would lose {some(contents.left_out)}. Write a new file."
            )
        notes.append(f"only tensors were written; left out: {some(contents.left_out)}")
    held = {*contents.metadata} if not form.has_metadata else set()
    if lost := sorted((held | {*(() if form is formats.SHARDED else contents.index_metadata)}) - {"format"}):
        notes.append(f"{form.name} files cannot hold all the metadata; left out: {some(lost)}")
    formats.write(destination, contents, form)
    if overflowed:
        notes.append(
            f"values beyond the range of {dtype} became infinite or were clipped in {some(overflowed)}"
        )
    nbytes = sum(entry.nbytes for entry in contents.entries.values())
    return Conversion(len(contents.entries), cast, reordered, nbytes, notes)
