"""Which file a conversion writes, and in which format."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from tensorway._files import formats, shards
from tensorway._files.contents import Contents
from tensorway._files.folders import Names
from tensorway._files.formats import Format
from tensorway.core.errors import ArgumentError


@dataclass(frozen=True, slots=True)
class Destination:
    path: Path
    form: Format
    either_form: bool = False
    """Whether the tensors' size decides between one file and shards. It then replaces both."""
    is_folder: bool = False

    @classmethod
    def of(cls, text: str, source: Path, max_shard_bytes: float | None) -> Destination:
        """source: the file that was read."""
        if not text:  # as from a shell's variable that is not set. Path would make it the current folder.
            raise ArgumentError("the destination is empty. Write . for the current folder.")
        path = Path(text)
        is_bare = not (path.suffix or formats.by_name(path) or path.exists())
        if path.is_dir() or text.endswith(("/", os.sep)) or is_bare:
            return cls(path / _name_in_folder(source, path), formats.SAFETENSORS, True, True)
        form = _own_format(source, path) or formats.for_writing(path, ", or in a folder, which ends in /")
        if max_shard_bytes is None or form.is_index:
            return cls(path, form)
        if form not in (formats.SAFETENSORS, formats.PYTORCH) or Names.of(path.name) is None:
            raise ArgumentError(
                "--max-shard-size needs a folder, a .safetensors or pytorch_model.bin file, or an index"
            )
        return cls(path, form, True)

    def for_size_of(self, contents: Contents) -> Destination:
        names = Names.of(self.path.name)
        if not self.either_form or names is None or len(shards.groups(contents, self.form.keeps_ties)) <= 1:
            return self
        index = self.path.with_name(names.index)
        return Destination(index, formats.for_writing(index), True, self.is_folder)

    def replaces(self, file: Path) -> bool:
        names = [self.path.name, *formats.replaced(self.path, self.either_form)]
        others = (self.path.with_name(name) for name in names)
        return any(other.exists() and other.samefile(file) for other in others)


def _own_format(source: Path, path: Path) -> Format | None:
    """The source's format, if both have an extension that does not tell one, such as .bin."""
    suffix = path.suffix.lower()
    if suffix != source.suffix.lower() or (suffix != ".bin" and formats.by_name(path)):
        return None
    own = formats.format_of(source)
    return own if own and own.write and not own.is_index and own is not formats.RAW else None


def _name_in_folder(source: Path, folder: Path) -> str:
    """The name that transformers, diffusers or PEFT looks for."""
    names = Names.of(source.name)
    if names is None:
        return "model.safetensors"
    is_in_place = folder.is_dir() and folder.samefile(source.parent)
    if is_in_place and names.extension == "safetensors":
        return names.whole
    is_special = names.stem.endswith("_model") and names.stem.startswith(("adapter", "diffusion"))
    return f"{names.stem if is_special else 'model'}{names.variant * is_in_place}.safetensors"
