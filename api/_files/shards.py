"""Checkpoints in several files, with a JSON index that says which file holds each tensor."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tensorway._files import safetensors_files
from tensorway._files.contents import Contents, Entry
from tensorway._names import some
from tensorway.core.errors import FileError

SUFFIX = ".safetensors.index.json"
MAX_INDEX_BYTES = 200_000_000
_SHARD_BYTES = 5_000_000_000


def read(path: Path, read_shard: Callable[[Path], Contents]) -> Contents:
    if path.stat().st_size > MAX_INDEX_BYTES:
        raise FileError(f"an index may have {MAX_INDEX_BYTES:,} bytes at most")
    try:
        index = json.loads(path.read_bytes())
    except ValueError as error:
        raise FileError(f"it is not valid JSON ({error})") from error
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not all(isinstance(each, str) for each in places.values()):
        raise FileError("it has no 'weight_map' from tensor names to files, so it is no index of shards")
    contents, shards = Contents({}), {}
    if isinstance(index.get("metadata"), dict):
        contents.index_metadata = {
            key: value for key, value in index["metadata"].items() if key != "total_size"
        }
    for file in dict.fromkeys(places.values()):
        if Path(file).is_absolute() or ".." in Path(file).parts or file.lower().endswith(".json"):
            raise FileError(f"it names {file!r}, which is not a shard in the index's own folder")
        shards[file] = shard = read_shard(path.parent / file)
        contents.metadata |= shard.metadata
        if strays := [name for name in shard.entries if name not in places]:
            raise FileError(
                f"{file!r} holds {some(strays)}, which the index lacks: they are of different saves"
            )
    for name, file in sorted(places.items()):
        if name not in shards[file].entries:
            raise FileError(f"it puts {name!r} in {file!r}, which has no such tensor")
        contents.entries[name] = replace(shards[file].entries[name], shard=file)
    return contents


def _groups(contents: Contents) -> list[dict[str, Entry]]:
    """The shards that the tensors came in, or else as many tensors in each as fit."""
    groups: dict[str, dict[str, Entry]] = {}
    most, count, filled = contents.max_shard_bytes or _SHARD_BYTES, 0, 0
    for name, entry in contents.entries.items():
        if filled and filled + entry.nbytes > most:
            count, filled = count + 1, 0
        filled += entry.nbytes
        groups.setdefault(entry.shard or f"{count:09}", {})[name] = entry
    return [groups[key] for key in sorted(groups)]


def write(path: Path, contents: Contents) -> None:
    groups = _groups(contents)
    places: dict[str, str] = {}
    for number, entries in enumerate(groups, 1):
        file = f"{path.name[: -len(SUFFIX)]}-{number:05}-of-{len(groups):05}.safetensors"
        safetensors_files.write(path.with_name(file), Contents(entries, contents.metadata))
        places |= dict.fromkeys(entries, file)
    total = sum(entry.nbytes for entry in contents.entries.values())
    index = {"metadata": {**contents.index_metadata, "total_size": total}, "weight_map": places}
    path.write_text(json.dumps(index, indent=2) + "\n", "utf-8")
