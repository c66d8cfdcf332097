"""The system's calls on Windows, where a file that is open or mapped can be renamed but not replaced."""

from __future__ import annotations

import _winapi
import ctypes
import errno
import mmap
import msvcrt
import os
import shutil
import signal
import stat
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

assert sys.platform == "win32"

STOP_SIGNALS = (signal.SIGTERM, signal.SIGBREAK, signal.SIGINT)
# With 0o700, Python gives a folder an access list of its own, which its files would keep once moved out.
WORKPLACE_MODE = 0o777

_SHARE_ALL, _DELETE, _DELETE_ON_CLOSE = 0x7, 0x10000, 0x4000000
_NO_MEMORY = (8, 1455)  # ERROR_NOT_ENOUGH_MEMORY, ERROR_COMMITMENT_LIMIT
_LOCKED: set[int] = set()  # Windows would make a descriptor wait for its own lock
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.restype = ctypes.c_ssize_t
_kernel32.VirtualUnlock.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def _handle(path: str | Path, access: int, flags: int) -> int:
    handle: int = _kernel32.CreateFileW(
        os.fspath(path), ctypes.c_uint32(access), _SHARE_ALL, None, _winapi.OPEN_EXISTING, flags, None
    )
    if handle == -1:
        code = ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(code), os.fspath(path), code)
    return handle


def open_to_read(path: str | Path, flags: int) -> int:
    """An opener for open(). Unlike Python's own, it lets the file be renamed meanwhile."""
    handle = _handle(path, _winapi.GENERIC_READ, 0)
    try:
        return msvcrt.open_osfhandle(handle, flags)
    except OSError:
        _winapi.CloseHandle(handle)
        raise


def map_privately(descriptor: int, size: int) -> np.ndarray[Any, Any]:
    try:
        mapping = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        if error.winerror not in _NO_MEMORY:
            raise
        # Windows sets memory aside for every page that could be written.
        mapping = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
    return np.frombuffer(mapping, np.uint8)


def evict(first: int, end: int) -> None:
    """Unlocking pages that are not locked takes them out of the working set."""
    _kernel32.VirtualUnlock(first, end - first)


def memory_size() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its size
    if not _kernel32.GlobalMemoryStatusEx(status):
        raise ctypes.WinError(ctypes.get_last_error())
    return int(status[1])


def replace_at_once(source: Path, target: Path) -> bool:
    try:
        os.replace(source, target)
    except PermissionError:
        return False
    return True


def remove_workplace(folder: Path, parent: Path) -> None:
    """A replaced file that is still mapped waits in `parent`, and Windows deletes it after its last use."""
    shutil.rmtree(folder / "new", ignore_errors=True)
    for file in folder.glob("old/*"):
        with suppress(OSError):
            aside = file.rename(parent / f".tensorway-{os.urandom(6).hex()}.old")
            reparse_point = 0x200000  # a link itself, not what it leads to
            _winapi.CloseHandle(_handle(aside, _DELETE, _DELETE_ON_CLOSE | reparse_point))
    shutil.rmtree(folder, ignore_errors=True)


def lock(descriptor: int) -> bool:
    # Windows's own wait either gives up after ten seconds or ignores Ctrl-C.
    while descriptor not in _LOCKED:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            _LOCKED.add(descriptor)
        except OSError as error:
            if error.errno != errno.EACCES:
                return False
            time.sleep(0.02)
    return True


def close_lock(descriptor: int, is_locked: bool, file: Path | None) -> None:
    _LOCKED.discard(descriptor)
    if is_locked:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
    os.close(descriptor)
    if file:
        with suppress(OSError):  # it stays if the next save has it open
            file.unlink()


def copy_owner(old: os.stat_result, file: Path) -> None:
    """Nothing: a new file takes its folder's access list."""


def is_planted(folder: Path) -> bool:
    found = folder.lstat()
    return not stat.S_ISDIR(found.st_mode) or found.st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT
