"""Checkpoints in several files, with a JSON index that says which file holds each tensor."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tensorway._files.contents import Contents, Entry
from tensorway._files.folders import Names
from tensorway._files.source import Source
from tensorway._names import some
from tensorway.core.errors import FileError

MAX_INDEX_BYTES = 200_000_000
SHARD_BYTES = 5_000_000_000
_REPLACED = "a save replaced it while it was being read. Try again."


def _parsed(index: Source) -> tuple[dict[str, str], dict[str, object]]:
    if index.size > MAX_INDEX_BYTES:
        raise FileError(f"an index may have {MAX_INDEX_BYTES:,} bytes at most")
    try:
        found = json.loads(index.file.read())
    except ValueError as error:
        raise FileError(f"it is not valid JSON ({error})") from error
    places = found.get("weight_map") if isinstance(found, dict) else None
    if not isinstance(places, dict) or not all(isinstance(each, str) for each in places.values()):
        raise FileError("it has no 'weight_map' from tensor names to files, so it is no index of shards")
    for file in set(places.values()):
        if Path(file).anchor or ".." in Path(file).parts or file.lower().endswith(".json"):
            raise FileError(f"it names {file!r}, which is not a shard in the index's own folder")
    places = {name: os.path.normpath(file) for name, file in places.items()}  # so that each is read once
    metadata = found["metadata"] if isinstance(found.get("metadata"), dict) else {}
    return places, {key: value for key, value in metadata.items() if key != "total_size"}


def read(index: Source, read_shard: Callable[[Path, int], tuple[Source, Contents]]) -> Contents:
    """`read_shard` is also told the size of the whole set."""
    places, metadata = _parsed(index)
    paths = {file: index.path.parent / file for file in places.values()}
    try:
        total = sum(os.path.getsize(path) for path in paths.values() if os.path.isfile(path))
        shards = {file: read_shard(path, total) for file, path in paths.items()}
    except OSError:
        if index.is_current():
            raise
        raise FileError(_REPLACED) from None
    # A save takes the index away before it touches a shard. One that failed may have put it back since.
    if not index.is_current() or not all(source.is_current() for source, _ in shards.values()):
        raise FileError(_REPLACED)

    contents = Contents({}, index_metadata=metadata, files=list(paths.values()))
    for file, (_, shard) in sorted(shards.items()):
        if strays := [name for name in shard.entries if name not in places]:
            raise FileError(
                f"{file!r} holds {some(strays)}, which the index lacks: they are of different saves"
            )
        contents.metadata |= shard.metadata
        contents.stored_bytes += shard.stored_bytes
        contents.left_out += shard.left_out
        contents.skipped |= shard.skipped
        contents.entries |= {n: replace(e, shard=file) for n, e in shard.entries.items() if places[n] == file}
    present = {*contents.entries, *contents.left_out}
    if missing := next((name for name in places if name not in present), None):
        raise FileError(f"it puts {missing!r} in {places[missing]!r}, which has no such tensor")
    # A pickle's order tells which of the tied names is the model's own.
    if all(shard.tree is None for _, shard in shards.values()):
        contents.entries = dict(sorted(contents.entries.items()))
    return contents


def groups(contents: Contents, keeps_ties: bool) -> list[dict[str, Entry]]:
    """As many tensors in each shard as fit or, if no size was asked for, the shards that they came in."""
    found: dict[str, dict[str, Entry]] = {}
    homes: dict[str, str] = {}
    copies = contents.copies() if keeps_ties else {}
    most, count, filled = contents.max_shard_bytes or SHARD_BYTES, 0, 0
    for name, entry in contents.entries.items():
        key = copies.get(name, name)
        if key not in homes:
            if filled and filled + entry.nbytes > most:
                count, filled = count + 1, 0
            filled += entry.nbytes
            homes[key] = (not contents.max_shard_bytes and entry.shard) or f"{count:09}"
        found.setdefault(homes[key], {})[name] = entry
    return [found[key] for key in sorted(found)]


def write(
    write_shard: Callable[[Path, Contents], None], keeps_ties: bool, path: Path, contents: Contents
) -> None:
    names, shards = Names.of(path.name), groups(contents, keeps_ties)
    assert names is not None
    places: dict[str, str] = {}
    for number, entries in enumerate(shards, 1):
        file = names.shard(number, len(shards))
        write_shard(path.with_name(file), Contents(entries, contents.metadata))
        places |= dict.fromkeys(entries, file)
    total = sum(entry.nbytes for entry in contents.entries.values())
    index = {"metadata": {**contents.index_metadata, "total_size": total}, "weight_map": places}
    path.write_text(json.dumps(index, indent=2) + "\n", "utf-8")
