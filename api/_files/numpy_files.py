""".npy and .npz files."""

from __future__ import annotations

import os
import zipfile
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from tensorway._files import zips
from tensorway._files.contents import Array, Contents, Entry, element_type, reading
from tensorway._files.source import Source
from tensorway.core.errors import FileError, UnsupportedError
from tensorway.core.types.dtypes import DType


def _header(name: str, file: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """NumPy allocates what a header claims, so the claim is checked first."""
    older = npy.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if older else npy.read_array_header_2_0)(file)
    element_type(name, dtype)
    needed, present = prod(shape) * dtype.itemsize, size - file.tell()
    if min(shape, default=0) < 0 or needed > present:
        raise FileError(
            f"the header of {name!r} claims {dtype}{list(shape)}, or {needed:,} bytes, but only {present:,} "
            "follow: the file is truncated, or its header is wrong"
        )
    if needed < present:
        raise FileError(
            f"{present - needed:,} bytes follow the array {name!r}: the file holds several arrays, "
            "or its header is wrong"
        )
    return shape, fortran, dtype


def read_npy(source: Source) -> Contents:
    name, file = source.path.stem, source.file
    shape, fortran, dtype = _header(name, file, source.size)
    data = source.part(name, file.tell(), source.size - file.tell())
    file.seek(0)
    if dtype.names and npy.read_magic(file) >= (3, 0):  # only NumPy's whole reader decodes such field names
        file.seek(0)
        return Contents({name: Entry.of(name, npy.read_array(file, allow_pickle=False))}, anonymous=True)

    def read() -> Array:
        return np.ndarray(shape, dtype, data().data, order="F" if fortran else "C")

    return Contents({name: Entry(shape, element_type(name, dtype), read, done=source.evict)}, anonymous=True)


def _is_finders(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    """Whether it is the twin, with the same extension, that macOS adds for each file that it zips."""
    if not member.filename.startswith("__MACOSX/"):
        return False
    with archive.open(member) as file:
        return file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX


def read_npz(source: Source) -> Contents:
    archive, source.needs_file = zipfile.ZipFile(source.file), True

    def read(member: zipfile.ZipInfo) -> Array:
        with reading(source.path), archive.open(member) as file:
            return npy.read_array(file, allow_pickle=False)

    contents = Contents({})
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        if name == member.filename or _is_finders(archive, member):
            contents.left_out.append(member.filename)
            continue
        if name in contents.entries:
            raise FileError(f"it holds two arrays named {name!r}")
        zips.check_size(name, member, source)
        with archive.open(member) as file:
            shape, _, dtype = _header(name, file, member.file_size)
        contents.entries[name] = Entry(shape, element_type(name, dtype), partial(read, member))
    if contents.left_out and not contents.entries:
        raise FileError("it holds no arrays")
    return contents


def _write_array(file: IO[bytes], entry: Entry) -> None:
    if not isinstance(entry.dtype, DType):
        npy.write_array(file, entry.read(), allow_pickle=False)
        return
    header = {"descr": npy.dtype_to_descr(entry.dtype.numpy), "fortran_order": False, "shape": entry.shape}
    npy.write_array_header_1_0(file, header)
    for piece in entry.pieces():
        file.write(piece)


def write_npy(path: Path, contents: Contents) -> None:
    with open(path, "wb") as file:
        _write_array(file, *contents.entries.values())


def check_npz(contents: Contents) -> None:
    for name in contents.entries:
        # A member's name ends at a NUL, and a careless unzip would follow "..".
        # On Windows, zipfile turns a backslash into a slash.
        is_changed = "\0" in name or name != name.replace(os.sep, "/")
        if is_changed or ".." in name.replace("\\", "/").split("/")[:-1]:
            raise UnsupportedError(f"an .npz archive cannot hold the name {name!r}. Use .safetensors.")


def write_npz(path: Path, contents: Contents) -> None:
    # Not numpy.savez, which takes the names as keywords and so cannot save one called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, entry in contents.entries.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                _write_array(file, entry)
