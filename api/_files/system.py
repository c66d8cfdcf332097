"""Every call of the files layer that only POSIX systems have."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import signal
import stat
from contextlib import suppress
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types.info import TensorInfo

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes, _libc.mmap.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64), c_void_p
_libc.munmap.argtypes = (c_void_p, c_size_t)
_libc.madvise.argtypes = (c_void_p, c_size_t, c_int)
_MAP_FAILED = c_void_p(-1).value
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

STOP_SIGNALS = (signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT)
"""Those with which users and job schedulers tell a program to save or to stop."""


def map_privately(descriptor: int, size: int) -> np.ndarray[Any, Any]:
    """A file's bytes, which can be written without changing the file.

    Not through the mmap module, which before Python 3.13 keeps a descriptor open for each mapping.
    """
    # Linux refuses a writable mapping that is larger than its memory.
    for access in (mmap.PROT_READ | mmap.PROT_WRITE, mmap.PROT_READ):
        address = _libc.mmap(None, size, access, mmap.MAP_PRIVATE, descriptor, 0)
        if address != _MAP_FAILED or ctypes.get_errno() != errno.ENOMEM:
            break
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    info, unmap = TensorInfo.create_nd([size], "uint8"), _libc.munmap
    return Tensor.wrap(
        address, info, release=lambda at: unmap(at, size), readonly=access == mmap.PROT_READ
    ).numpy()


def evict(first: int, end: int) -> None:
    """Drops the pages between two addresses of a mapped file, with any writes to them."""
    first -= first % mmap.PAGESIZE
    _libc.madvise(first, end - first, mmap.MADV_DONTNEED)


def memory_size() -> int:
    """The machine's memory in bytes, or the container's if that is less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for limit in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(limit).read_bytes()))
    return min(sizes)


def lock(descriptor: int) -> bool:
    """Waits for an exclusive lock, which ends with the process. False where the file system has none."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


def unlock(descriptor: int) -> None:
    """Closing is not enough, as a child that was forked meanwhile shares the lock."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def copy_owner(old: os.stat_result, file: Path) -> None:
    """As far as the system allows: only root may give a file to another user."""
    for user, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.chown(file, user, group)


def is_planted(folder: Path) -> bool:
    """Whether it is no real folder, or is another user's in a public one such as /tmp."""
    found = folder.lstat()
    is_public = bool(folder.parent.stat().st_mode & stat.S_ISVTX)
    return not stat.S_ISDIR(found.st_mode) or (is_public and found.st_uid != os.geteuid())
