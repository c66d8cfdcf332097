"""Locks that neither Ctrl-C nor a fork leaves held."""

from __future__ import annotations

import _thread
import os
from typing import Any
from weakref import WeakSet


class RLock(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 may run a signal's handler between a built-in `__enter__` and its block.

    If the handler raises, nothing releases the lock. It runs none after an `__enter__` that is in Python.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        # A handler may run after any call of a built-in function, but not after `in`.
        return True in iter(self.acquire, False)


_LOCKS: WeakSet[Any] = WeakSet()
_FORKING = RLock()
_HELD: list[Any] = []


def fork_safe_lock() -> Any:
    """An RLock. A fork waits until no other thread holds it, so that what it guards is whole in the child."""
    made = RLock()
    with _FORKING:
        _LOCKS.add(made)
    return made


def _hold_all() -> None:
    # A thread may hold one lock and want another, so none is kept while waiting for long.
    while True:
        _FORKING.acquire()
        _HELD.append(_FORKING)
        for each in list(_LOCKS):
            if not each.acquire(timeout=0.05):
                break
            _HELD.append(each)
        else:
            return
        _release_all()
        with each:
            pass


def _release_all() -> None:
    held = _HELD[::-1]
    _HELD.clear()
    for each in held:
        each.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)
