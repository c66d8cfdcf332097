"""The names that transformers gives a checkpoint's files, and the checkpoint that a folder holds."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from tensorway._files.atomic import check_finished
from tensorway._names import some
from tensorway.core.errors import FileError

_INDEX = re.compile(r"(.*)\.(safetensors|bin)\.index(\.[^.]+)?\.json", re.IGNORECASE | re.DOTALL)
_WHOLE = re.compile(r"(.*?)(\.[^.]+)?\.(safetensors|bin)", re.IGNORECASE | re.DOTALL)
_SHARD = re.compile(r".*-\d+-of-0*(?!1\.)[1-9]\d*(\.[^.]+)?\.(safetensors|bin)", re.IGNORECASE)
"""One of several."""


@dataclass(frozen=True, slots=True)
class Names:
    """A checkpoint's names in one file and in shards."""

    stem: str
    variant: str
    """Such as ".fp16", or empty."""
    extension: str
    whole: str
    index: str

    @classmethod
    def of(cls, name: str) -> Names | None:
        if found := _INDEX.fullmatch(name):
            stem, extension, variant = found.groups("")
            return cls(stem, variant, extension.lower(), f"{stem}{variant}.{extension}", name)
        if found := _WHOLE.fullmatch(name):
            stem, variant, extension = found.groups("")
            if not stem.endswith("model"):  # in "llama-3.1.safetensors", ".1" is no variant
                stem, variant = stem + variant, ""
            return cls(stem, variant, extension.lower(), name, f"{stem}.{extension}.index{variant}.json")
        return None

    def shard(self, number: int, count: int) -> str:
        return f"{self.stem}{self.variant}-{number:05}-of-{count:05}.{self.extension}"

    def shards_in(self, folder: Path) -> list[str]:
        """By their names, not by an old index, which may be a copy that names another checkpoint's."""
        stem, variant, extension = map(re.escape, (self.stem, self.variant, f".{self.extension}"))
        number = r"-\d+-of-\d+"
        pattern = re.compile(f"{stem}({variant}({extension})?{number}|{number}{variant}){extension}")
        # Where the disk ignores case, as on Windows and macOS, our spelling leads to another's files too.
        spelled = {self.stem + name[len(self.stem) :] for name in os.listdir(folder)}
        return sorted(name for name in spelled if pattern.fullmatch(name) and os.path.lexists(folder / name))


def is_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def _candidates(files: list[str], extension: str) -> list[str]:
    """The checkpoints of one format. A variant counts only where there is no other."""
    known = {file: names for file in files if (names := Names.of(file)) and names.extension == extension}
    if extension == "bin":  # a trainer keeps its arguments and its optimizer in such files too
        known = {file: names for file, names in known.items() if "model" in file or is_index(file)} or known
    if indexes := [file for file, names in known.items() if is_index(file) and not names.variant]:
        return indexes + [known[file].whole for file in indexes if known[file].whole in known]
    found = [file for file in known if not _SHARD.fullmatch(file)]
    stems = tuple(known[file].stem for file in found)
    if strays := [file for file in known if not file.startswith(stems)]:
        raise FileError(f"the folder holds the shards {some(strays, 2)}, but not their index. Name one file.")
    return [file for file in found if not known[file].variant] or found


def checkpoint_in(folder: Path, other_extensions: tuple[str, ...]) -> Path:
    check_finished(folder, lambda name: Names.of(name) is not None)
    # macOS leaves a "._" twin beside each file on a foreign disk.
    files = sorted(name for name in os.listdir(folder) if not name.startswith("._"))
    found = (
        _candidates(files, "safetensors")
        or _candidates(files, "bin")
        or [file for file in files if file.lower().endswith(other_extensions)]
    )
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise FileError(f"the folder holds {some(found)}. Name one of them.")
    raise FileError("it is a folder with no safetensors, PyTorch or GGUF checkpoint in it")
