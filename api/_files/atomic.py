"""Makes files appear whole or not at all."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorway.core.errors import FileError, TensorwayError, gist


@contextmanager
def staged(path: Path, *, alone: bool = True) -> Iterator[Path]:
    """Gives a path to write to, in a hidden folder. If the block succeeds, its files move into place.

    alone: nothing is written beside the file, so a symbolic link to it can be followed.
    """
    target = Path(os.path.realpath(path)) if alone else path
    try:
        check_writable(target)
        # On the same file system, so that a rename is all that is left to do.
        folder = tempfile.mkdtemp(prefix=".tensorway-", dir=target.parent)
        new, old = Path(folder, "new"), Path(folder, "old")
        try:
            new.mkdir()
            old.mkdir()
            yield new / target.name
            # The named file goes last, as it is what refers to the others.
            files = sorted(new.iterdir(), key=lambda file: file.name == target.name)
            for file in files:
                _prepare(file, target.with_name(file.name))
            _move(files, target.parent, old)
        finally:
            # If even putting the old files back failed, this folder has the only copies.
            if not (os.path.exists(new / target.name) and os.listdir(old)):
                shutil.rmtree(folder, ignore_errors=True)
    except TensorwayError:
        raise
    except Exception as error:
        # PyTorch 2.13 reports a full disk as a RuntimeError about offsets, raised over the OSError.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise FileError(f"cannot write {str(path)!r}: {gist(cause)}") from error


def check_writable(path: Path) -> None:
    if not os.path.isdir(path.parent):
        problem = f"there is no folder {str(path.parent)!r}"
    elif os.path.exists(path) and not os.path.isfile(path):
        problem = "it is a folder" if os.path.isdir(path) else "it is not a regular file"
    elif os.path.exists(path) and not os.access(path, os.W_OK):
        problem = "it is read-only"
    else:
        return
    raise FileError(f"cannot write {str(path)!r}: {problem}")


def _prepare(file: Path, target: Path) -> None:
    check_writable(target)
    if not target.exists():
        # safetensors 0.8 makes its files private. Our folder's mode shows what the umask allows.
        file.chmod(stat.S_IMODE(file.parent.stat().st_mode) & 0o666)
        return
    with open(file, "r+b") as written:  # or a power cut could lose both the old and the new
        os.fsync(written.fileno())
    shutil.copymode(target, file)


def _move(files: list[Path], folder: Path, old: Path) -> None:
    """Renames each file into the folder. Until the last has gone, what they replace can come back."""
    *companions, last = files
    try:
        for file in companions:
            if os.path.lexists(folder / file.name):
                os.replace(folder / file.name, old / file.name)
            os.replace(file, folder / file.name)
        os.replace(last, folder / last.name)
    except BaseException:
        for file in companions if last.exists() else ():
            if os.path.lexists(old / file.name):
                os.replace(old / file.name, folder / file.name)
            elif not file.exists():
                os.remove(folder / file.name)
        raise
