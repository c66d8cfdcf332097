"""Locks that a forked child never finds held by a thread that it lacks."""

from __future__ import annotations

import os
import threading
from typing import Any
from weakref import WeakSet

_LOCKS: WeakSet[Any] = WeakSet()
_FORKING = threading.RLock()
_HELD: list[Any] = []


def fork_safe_lock() -> Any:
    """An RLock. A fork waits until no other thread holds it, so that what it guards is whole in the child."""
    made = threading.RLock()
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
