"""A file in shared memory that has no name, so that no exit or kill can leave it behind."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from tensorway.core.copy.reasons import size_in_words
from tensorway.serving._errors import SharedMemoryError, StaleHandleError
from tensorway.serving._pool.range_locks import LockFile

TOKEN_BYTES = 16


class Address(NamedTuple):
    """How another process finds the file: among the open files of the one that made it."""

    pid: int
    descriptor: int
    device: int
    inode: int
    token: bytes
    """The file's first bytes. Every other field can come again, as on another machine."""


def create(directory: str, size: int) -> tuple[LockFile, Address]:
    if sys.platform != "linux":
        raise SharedMemoryError(f"a SharedPool needs Linux, not {sys.platform}")
    try:
        mount = os.statvfs(directory)
        free = mount.f_bavail * mount.f_frsize
        if mount.f_blocks and size > free:  # a tmpfs with no limit has no blocks
            raise OSError(f"it has {size_in_words(free)} free")
        file = LockFile(os.open(directory, os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600))
        try:
            os.fchmod(file.descriptor, 0o600)  # whatever the umask
            # A page that is only promised is a bus error when the mount fills up.
            os.posix_fallocate(file.descriptor, 0, size)
        except BaseException:
            file.close()
            raise
    except OSError as error:
        raise SharedMemoryError(
            f"cannot reserve {size_in_words(size)} in {directory}: {error.strerror or error}. Make the pool "
            "smaller, enlarge the mount (in Docker, with --shm-size), or pass another directory=."
        ) from None
    token, status = os.urandom(TOKEN_BYTES), os.fstat(file.descriptor)
    os.pwrite(file.descriptor, token, 0)
    return file, Address(os.getpid(), file.descriptor, status.st_dev, status.st_ino, token)


def find(address: Address) -> LockFile:
    try:
        # O_PATH opens nothing, so it is harmless if the number now stands for a pipe or a device.
        path = LockFile(os.open(f"/proc/{address.pid}/fd/{address.descriptor}", os.O_PATH))
        status = os.fstat(path.descriptor)
        if (status.st_dev, status.st_ino) == (address.device, address.inode):
            file = path.reopen()
            if os.pread(file.descriptor, TOKEN_BYTES, 0) == address.token:
                return file
    except (FileNotFoundError, ProcessLookupError):
        pass
    except PermissionError:
        raise StaleHandleError(
            f"cannot open the pool of process {address.pid}: that process has ended, or runs as another "
            "user, or has changed its user"
        ) from None
    except OSError as error:
        raise SharedMemoryError(f"cannot open the pool of process {address.pid}: {error}") from None
    raise gone(address)


def gone(address: Address) -> StaleHandleError:
    return StaleHandleError(
        f"the pool of process {address.pid} is closed, or is not on this machine or in this container. "
        "Keep a pool open until its tensors are received; to send or store values, pickle tensor.clone()."
    )
