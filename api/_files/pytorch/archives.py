"""The three containers that torch.save has used: a zip archive, a run of pickles, and a tar archive."""

from __future__ import annotations

import io
import struct
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tensorway._files import zips
from tensorway._files.contents import Array
from tensorway._files.pytorch.unpickler import Inert, Unpickler
from tensorway._files.source import Source
from tensorway.core.errors import FileError

_MAGIC = 0x1950A86A20F9469CFC6C
_INFLATED_BYTES, _INFLATED_TIMES = 10_000_000, 100
"""A compressed pickle may grow to that size, or by that factor."""

# a storage's class: the dtype and the bytes of its elements
_ELEMENTS = {
    "BoolStorage": ("bool", 1),
    "ByteStorage": ("uint8", 1),
    "UntypedStorage": ("uint8", 1),
    "CharStorage": ("int8", 1),
    "ShortStorage": ("int16", 2),
    "IntStorage": ("int32", 4),
    "LongStorage": ("int64", 8),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "FloatStorage": ("float32", 4),
    "DoubleStorage": ("float64", 8),
    "ComplexFloatStorage": ("complex64", 8),
    "ComplexDoubleStorage": ("complex128", 16),
    "QInt32Storage": ("qint32", 4),
}


def _label(key: object) -> str:
    if type(key) not in (str, int):
        raise FileError("it is damaged: a storage has no valid name")
    return str(key)


class Storage(Inert):
    """A run of elements in one of the archive's records."""

    __slots__ = ("count", "dtype", "first", "itemsize", "key")

    def __init__(self, kind: Inert, key: object, count: int, first: int = 0) -> None:
        super().__init__(kind.name)
        if not all(type(each) is int and 0 <= each < 2**63 for each in (count, first)):
            raise FileError("it is damaged: a storage has no valid size")
        self.key, self.count, self.first = _label(key), count, first
        self.dtype, self.itemsize = _ELEMENTS.get(kind.name.rpartition(".")[2], (kind.name, 1))


@dataclass(frozen=True, eq=False, slots=True)
class Record:
    nbytes: int
    read: Callable[[], Array]


@dataclass(slots=True)
class Archive:
    root: object = None
    records: dict[str, Record] = field(default_factory=dict)
    is_big_endian: bool = False
    skipped: dict[str, str] = field(default_factory=dict)

    def load(self, unpickler: Unpickler) -> None:
        self.root = unpickler.load()
        if unpickler.lost_attributes:
            self.skipped["__dict__"] = "the attributes of an OrderedDict"


def unpack(source: Source) -> Archive:
    start = source.file.read(262)
    source.file.seek(0)
    if start.startswith(b"PK\x03\x04"):
        return _zip(source)
    return _tar(source) if start[257:] == b"ustar" and start[0] != 0x80 else _pickles(source)


def _referent(reference: Any) -> Inert:
    match reference:
        case "storage", Inert() as kind, key, _, _, (_, first, count):  # a view of a storage
            return Storage(kind, key, count, first)
        case ("storage", Inert() as kind, key, _, count) | ("storage", Inert() as kind, key, _, count, None):
            return Storage(kind, key, count)
        case ("module", Inert() as kind, _, _) | (Inert() as kind, _, _):  # a class with its source code
            return kind
    raise FileError("it is damaged: its pickle refers to something other than a storage")


def _zip(source: Source) -> Archive:
    """Since PyTorch 1.6."""
    listed = zipfile.ZipFile(source.file).infolist()
    if sum(member.compress_size for member in listed) > source.size:
        raise FileError("it is damaged: its records claim more bytes than it has")
    members = {each.filename: each for each in listed if not each.filename.startswith("__MACOSX/")}
    pickles = [name for name in members if name.endswith("/data.pkl")]
    if len(pickles) != 1 or any(name.endswith("/archive_format") for name in members):
        raise FileError(f"it is an archive of {len(pickles)} checkpoints, not of one")
    folder, archive = pickles[0].removesuffix("data.pkl"), Archive()

    def whole(name: str) -> bytes:
        member = members[folder + name]
        if member.file_size > max(_INFLATED_BYTES, _INFLATED_TIMES * member.compress_size):
            raise FileError(f"its pickle is compressed more than {_INFLATED_TIMES} times")
        return zips.bytes_of(member, source)().tobytes()

    for name, member in members.items():
        if name.startswith(f"{folder}data/") and not member.is_dir():
            record = Record(member.file_size, zips.bytes_of(member, source))
            archive.records[name.removeprefix(f"{folder}data/")] = record
    if f"{folder}byteorder" in members:
        archive.is_big_endian = {b"little": False, b"big": True}[whole("byteorder")]
    if f"{folder}constants.pkl" in members:
        archive.skipped["constants.pkl"] = "a TorchScript program's code and constants"
    data = whole("data.pkl")
    archive.load(Unpickler(io.BytesIO(data), len(data), _referent))
    return archive


def _next_pickle(source: Source) -> Any:
    return Unpickler(source.file, source.size).load()


def _next_record(source: Source, storage: Storage) -> Record:
    """A count of elements, and then those. They are little-endian on any machine."""
    (count,) = struct.unpack("<q", source.file.read(8))
    nbytes = count * storage.itemsize
    read = source.part(f"storage {storage.key[:40]}", source.file.tell(), nbytes)
    source.file.seek(nbytes, io.SEEK_CUR)
    return Record(nbytes, read)


def _pickles(source: Source) -> Archive:
    """Before PyTorch 1.6."""
    archive = Archive()
    storages: dict[str, Storage] = {}

    def referent(reference: object) -> Inert:
        found = _referent(reference)
        if isinstance(found, Storage):
            storages.setdefault(found.key, found)
        return found

    if type(magic := _next_pickle(source)) is not int or magic != _MAGIC:
        raise FileError("it is a Python pickle that torch.save did not write. Loading it could run code.")
    _next_pickle(source)  # the format's version
    _next_pickle(source)  # the sizes of C's types
    archive.load(Unpickler(source.file, source.size, referent))
    for key in map(_label, _next_pickle(source)):
        archive.records[key] = _next_record(source, storages[key])
    return archive


def _tar(source: Source) -> Archive:
    """The first format, which some early published weights still have."""
    file, archive = source.file, Archive()
    with tarfile.open(fileobj=file, mode="r:") as tar:
        starts = {name: tar.getmember(name).offset_data for name in ("storages", "tensors", "pickle")}
    known: dict[str, Inert] = {}
    file.seek(starts["storages"])
    for _ in range(_next_pickle(source)):
        key, _, kind = _next_pickle(source)
        storage = known[_label(key)] = Storage(kind, key, 0)
        record = archive.records[storage.key] = _next_record(source, storage)
        storage.count = record.nbytes // storage.itemsize
    for key, whole, first, count in _next_pickle(source):
        known[_label(key)] = Storage(known[_label(whole)], whole, count, first)
    file.seek(starts["tensors"])
    for _ in range(_next_pickle(source)):
        key, whole, _ = _next_pickle(source)
        (rank,) = struct.unpack("<B7x", file.read(8))
        *axes, offset = struct.unpack(f"<{2 * rank + 1}q", file.read(16 * rank + 8))
        arguments = known[_label(whole)], offset, tuple(axes[:rank]), tuple(axes[rank:])
        known[_label(key)] = Inert("torch._utils._rebuild_tensor", arguments)

    def referent(reference: object) -> Inert:
        return _referent(reference) if type(reference) is tuple else known[_label(reference)]

    file.seek(starts["pickle"])
    archive.load(Unpickler(file, source.size, referent))
    return archive
