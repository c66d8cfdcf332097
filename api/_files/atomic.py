"""Makes a file, or a set of files, appear whole or not at all.

A save works in .tensorway-KEY/RANDOM/ beside its place, where KEY stands for the file's name. It writes
into new/. A set then renames new/ to ready/, moves the files that it replaces to old/, and moves its own
into place. The file that refers to the others leaves first and arrives last, so it never stands beside
another version's files. While it is away, moving the rest of ready/ into place completes the new version.
"""

from __future__ import annotations

import os
import signal
import stat
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorway._files import system
from tensorway.core.errors import FileError, TensorwayError, gist

_MOST_LINKS = 40
_SWAP_SECONDS = 0.5
_OPEN_LOCKS: dict[int, int] = {}
"""The descriptor of each running save's lock, and the thread that opened it."""


@contextmanager
def staged(
    path: Path,
    *,
    alone: bool = True,
    family: Sequence[str] = (),
    replaces: Callable[[], Iterable[str]] = tuple,
) -> Iterator[Path]:
    """Gives a path to write to, in a hidden folder. If the block succeeds, its files move into place.

    alone: nothing is written beside the file, so a symbolic link to it can be followed.
    family: the names that the file has in each of its forms. Saves of one family take turns.
    replaces: gives the files of an earlier save that must go too, with those that refer to others first.
    """
    try:
        target = Path(os.path.realpath(path)) if alone and not _is_cache_link(path) else path
        family = family if target.name in family else (target.name,)
        check_writable(target)
        with _workplace(target.parent, family) as folder:
            yield folder / "new" / target.name
            files = sorted((folder / "new").iterdir(), key=lambda file: file.name == target.name)
            names = [file.name for file in files]

            def earlier() -> list[str]:
                known = dict.fromkeys([target.name, *replaces(), *names])
                return [name for name in known if os.path.lexists(target.with_name(name))]

            old = earlier()
            for name in old:
                check_writable(target.with_name(name))
            for file in files:
                _prepare(file, [target.with_name(name) for name in (file.name, *old[:1])])
            if {*old, *names} != {target.name} or not system.replace_at_once(files[0], target):
                with _uninterrupted():  # a signal's handler may have saved since `old` was listed
                    _swap(folder, target.parent, earlier(), names)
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
    elif os.path.exists(path) and not os.access(path, os.W_OK) and not _is_cache_link(path):
        problem = "it is read-only"
    else:
        return
    raise FileError(f"cannot write {str(path)!r}: {problem}")


def check_finished(folder: Path, concerns: Callable[[str], bool]) -> None:
    """Raises if a set with such a name in it is half moved into the folder."""
    for ready in folder.glob(".tensorway-*/*/ready"):
        waiting = _names_in(ready)
        if waiting and any(map(concerns, [*waiting, *_names_in(ready.with_name("old"))])):
            raise FileError(
                f"a save is replacing it, or was killed while it did. If none is running, move the files in "
                f"{str(ready)!r} into {str(folder)!r}, which completes the new version."
            )


def comes_back(path: Path) -> bool:
    """Waits for a file that is missing between two renames of a save, as one that is open is on Windows."""
    deadline = time.monotonic() + _SWAP_SECONDS
    while True:
        try:
            check_finished(path.parent, path.name.__eq__)
            return path.exists()
        except FileError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.005)


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _is_cache_link(path: Path) -> bool:
    """Whether its links lead to a Hugging Face cache's blob, which several revisions may share."""
    for _ in range(_MOST_LINKS):
        if not os.path.islink(path):
            break
        if "blobs" in (link := path.readlink()).parts[-3:-1]:
            return True
        path = path.parent / link
    return False


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Puts off Ctrl-C, and the handlers that may raise or save, until the block has ended."""
    caught: list[int] = []
    on_main = threading.current_thread() is threading.main_thread()
    # Python's own handlers only. SIG_DFL may stand for one that a C library set, which we could not put back.
    handlers = {each: signal.getsignal(each) for each in system.STOP_SIGNALS if on_main}
    handlers = {each: handler for each, handler in handlers.items() if callable(handler)}
    try:
        for each in handlers:
            signal.signal(each, lambda number, _: caught.append(number))
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        for number in caught:
            signal.raise_signal(number)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def _is_nested(lock: Path) -> bool:
    """Whether this thread has the turn already, as when a signal's handler saves during a save."""
    for descriptor, thread in _OPEN_LOCKS.copy().items():
        if thread == threading.get_ident() and _is_at(descriptor, lock):
            system.lock(descriptor)  # the interrupted save may still be waiting for it
            return _is_at(descriptor, lock)
    return False


@contextmanager
def _workplace(parent: Path, family: Sequence[str]) -> Iterator[Path]:
    """A folder for one save, on the file system of its place, once earlier saves of the family are over."""
    shared = parent / f".tensorway-{zlib.crc32(os.fsencode(family[0].lower())):08x}"
    folder, lock = shared / os.urandom(6).hex(), shared / "lock"
    descriptor, is_locked, is_ours, is_nested = None, False, False, _is_nested(lock)
    try:
        while not (is_ours or is_nested):
            with suppress(FileExistsError):
                shared.mkdir(system.WORKPLACE_MODE)
            # The save before this one removes the folder and the lock as it ends.
            with suppress(FileNotFoundError):
                if system.is_planted(shared) or (not os.access(shared, os.W_OK) and shared.exists()):
                    raise PermissionError(
                        f"{str(shared)!r} is in the way. Another user's save may have left it."
                    )
                if descriptor is not None:
                    stale, descriptor = descriptor, None
                    _OPEN_LOCKS.pop(stale, None)
                    system.close_lock(stale, False, None)
                descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o600)
                _OPEN_LOCKS[descriptor] = threading.get_ident()
                is_locked = system.lock(descriptor)
                is_ours = _is_at(descriptor, lock)
        for name in _names_in(shared) if is_locked else ():
            if name != lock.name:
                _clear_away(shared / name, parent, family)
        (folder / "new").mkdir(parents=True)
        yield folder
    finally:
        with _uninterrupted():
            # If even undoing a swap failed, this folder has the only copies.
            if not _names_in(folder / "ready"):
                system.remove_workplace(folder, parent)
            if descriptor is not None:
                _OPEN_LOCKS.pop(descriptor, None)
                system.close_lock(descriptor, is_locked, lock if is_ours else None)
            with suppress(OSError):
                shared.rmdir()


def _clear_away(folder: Path, parent: Path, family: Sequence[str]) -> None:
    """Removes what a killed save left, after completing its set if that is half moved."""
    names = sorted(_names_in(folder / "ready"), key=lambda name: name in family)
    if names and not os.path.lexists(parent / names[-1]):
        for name in names:
            os.replace(folder / "ready" / name, parent / name)
    if os.path.isdir(folder / "ready"):
        os.rename(folder / "ready", folder / "new")  # a part of a set must never pass for ready
    system.remove_workplace(folder, parent)


def _prepare(file: Path, predecessors: Sequence[Path]) -> None:
    """Gives the file the owner and the mode of the first predecessor that exists."""
    old = next((each for each in predecessors if each.exists()), None)
    if old is None or _is_cache_link(old):
        # Some libraries make their files private. Our folder's mode shows what the umask allows.
        file.chmod(stat.S_IMODE(file.parent.stat().st_mode) & 0o666)
        return
    before = old.stat()
    with open(file, "r+b") as written:  # or a power cut could lose both the old and the new
        os.fsync(written.fileno())
    file.chmod(stat.S_IMODE(before.st_mode))
    system.copy_owner(before, file)


def _swap(folder: Path, parent: Path, old: Sequence[str], new: Sequence[str]) -> None:
    ready = folder / "ready"
    (folder / "old").mkdir()
    moves = [(folder / "new", ready)]
    moves += [(parent / name, folder / "old" / name) for name in old]
    moves += [(ready / name, parent / name) for name in new]
    done = []
    try:
        for source, destination in moves:
            os.replace(source, destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            os.replace(destination, source)
        raise
