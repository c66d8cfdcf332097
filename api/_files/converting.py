"""Rewrites a tensor file with other tensors, names, dtypes or format, holding little of it in memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from pathlib import Path

from tensorway._files import formats, scales, selection
from tensorway._files.atomic import check_writable
from tensorway._files.casting import Casting
from tensorway._files.contents import Contents
from tensorway._files.destinations import Destination
from tensorway._files.selection import Selection
from tensorway._names import some
from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.copy.reasons import size_in_words
from tensorway.core.errors import ArgumentError, FileError, gist
from tensorway.core.types.dtypes import DType
from tensorway.core.types.info import TensorInfo


@dataclass(frozen=True, slots=True)
class Surgery:
    """The options of a conversion, in the order in which they apply."""

    selection: Selection = field(default_factory=Selection)
    dequantize: bool = False
    dtype: DType | None = None
    """For the floating tensors."""
    keep_dtype: Sequence[str] = ()
    layout: str | None = None
    """For the tensors with as many axes as it names."""
    drop_tied: bool = False
    max_shard_bytes: float | None = None


@dataclass(frozen=True, slots=True)
class Conversion:
    path: Path
    contents: Contents
    cast: int
    dequantized: int
    reordered: int
    notes: list[str]


def convert_file(
    source: Path,
    destination: str,
    surgery: Surgery,
    info: TensorInfo | None,
    progress: Callable[[int, int], None],
    dry_run: bool = False,
) -> Conversion:
    contents = formats.read(source, info)
    target = Destination.of(destination, contents.files[0], surgery.max_shard_bytes)
    scales.pair(contents)
    selection.apply(surgery.selection, contents)
    contents.check_overlap(keeps_ties=target.form.keeps_ties or surgery.drop_tied)
    casting = Casting(surgery.dtype, surgery.dequantize, surgery.keep_dtype, flag="--dequantize")
    casting.apply(contents, lambda entry: entry.dtype in target.form.dtypes)
    reordered = _reorder(contents, surgery.layout) if surgery.layout is not None else 0
    notes = _untie(contents, target, surgery.drop_tied)
    contents.max_shard_bytes = surgery.max_shard_bytes
    target = target.for_size_of(contents)
    notes = _losses(contents, target) + notes
    if casting.spared:
        notes.append(f"counters and scales keep their dtype: {some(casting.spared)}")
    notes += _about_config(source, target, bool(casting.dequantized))

    formats.check(target.path, contents, target.form)
    if not dry_run:
        _report_progress(contents, progress)
        with _folder_for(target):
            formats.write(target.path, contents, target.form, target.either_form)
    elif not target.is_folder or target.path.parent.exists():
        check_writable(target.path)
    return Conversion(
        target.path, contents, casting.cast, casting.dequantized, reordered, notes + casting.notes()
    )


def _reorder(contents: Contents, layout: str) -> int:
    order = _native.axis_order(layout, len(layout.split("->")[0].replace(" ", "")), None)
    chosen = {
        n: each for n, each in contents.entries.items() if each.is_tensor and len(each.shape) == len(order)
    }
    if not chosen:
        raise ArgumentError(f"the layout {layout!r} names {len(order)} axes, and no tensor has that many")
    for name, entry in chosen.items():
        contents.entries[name] = replace(
            entry, shape=tuple(entry.shape[axis] for axis in order), layout=layout
        )
    return len(chosen)


def _untie(contents: Contents, target: Destination, drop: bool) -> list[str]:
    copies = contents.copies()
    if not copies or (target.form.keeps_ties and not drop):
        return []
    size = size_in_words(sum(contents.entries[name].nbytes for name in copies))
    ties = f"{some(copies)}, tied to {some(dict.fromkeys(copies.values()))}"
    if not drop:
        return [f"copies of tied weights take {size}: {ties}. --drop-tied leaves them out."]
    for name in copies:
        del contents.entries[name]
    if target.form.has_metadata:
        contents.metadata = copies | contents.metadata  # as safetensors' save_model records them
    return [f"dropped {size} of tied weights: {ties}"]


def _losses(contents: Contents, target: Destination) -> list[str]:
    """Notes of what the destination will lack. It raises if no other file would have those values."""
    form, notes = target.form, []
    keeps_values = form.keeps_tree and contents.tree is not None
    if lost := list(contents.skipped) if keeps_values else contents.left_out:
        if any(map(target.replaces, contents.files[:2])):
            raise ArgumentError(
                f"converting in place would lose {contents.described(lost)}. Write a new file."
            )
        kept = "only tensors and plain values" if keeps_values else "only tensors"
        notes.append(f"{kept} were written; left out: {contents.described(lost)}")
    lost_keys = set() if form.has_metadata else set(contents.metadata)
    if not form.is_index:
        lost_keys |= set(contents.index_metadata)
    if keys := sorted(lost_keys - {"format"}):
        notes.append(f"{form.name} files cannot hold all the metadata; left out: {some(keys)}")
    return notes


def _about_config(source: Path, target: Destination, is_dequantized: bool) -> list[str]:
    """What transformers needs done to config.json, which a conversion never writes."""
    old, new, notes = source / "config.json", target.path.with_name("config.json"), []
    if target.is_folder and old.exists() and not new.exists():
        notes.append("only the checkpoint is written: copy config.json and any tokenizer beside it")
    config = next((each for each in (new, old) if os.path.isfile(each) and os.access(each, os.R_OK)), None)
    if is_dequantized and config and b'"quantization_config"' in config.read_bytes():
        notes.append("remove quantization_config from config.json, or transformers will look for scales")
    return notes


def _report_progress(contents: Contents, progress: Callable[[int, int], None]) -> None:
    total, finished = sum(prod(entry.shape) for entry in contents.entries.values()), 0

    def done(before: Callable[[View], None], view: View) -> None:
        nonlocal finished
        before(view)
        finished += view.size
        progress(finished, total)

    for name, entry in contents.entries.items():
        contents.entries[name] = replace(entry, done=partial(done, entry.done))


@contextmanager
def _folder_for(target: Destination) -> Iterator[None]:
    """Makes a folder that was asked for, and removes it again if nothing comes of it."""
    missing = [each for each in target.path.parents if target.is_folder and not each.exists()]
    try:
        if missing:
            try:
                missing[0].mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise FileError(f"cannot make the folder {str(missing[0])!r}: {gist(error)}") from error
        yield
    except BaseException:
        for folder in missing:
            with suppress(OSError):
                folder.rmdir()
        raise
