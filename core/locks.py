"""Locks that neither Ctrl-C nor a fork leaves held."""

from __future__ import annotations

import _thread
import os
from functools import partial
from itertools import takewhile
from operator import methodcaller
from typing import Any
from weakref import WeakSet


class RLock(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 may run a signal's handler between a built-in `__enter__` and its block.

    If the handler raises, nothing releases the lock. It runs none after an `__enter__` that is in Python.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        # A handler may run after any call of a built-in function, but not after `in`.
        return True in iter(self.acquire, False)


class _Hold(partial[None]):
    """Releases a lock when it is dropped. No Python runs for that, so no signal's handler can prevent it."""

    __del__ = partial.__call__


_LOCKS: WeakSet[Any] = WeakSet()
_FORKING = RLock()
_HELD: list[_Hold] = []


def fork_safe_lock() -> Any:
    """An RLock. A fork waits until no other thread holds it, so that what it guards is whole in the child."""
    made = RLock()
    with _FORKING:
        _LOCKS.add(made)
    return made


def _hold(locks: list[Any], timeout: float) -> Any:
    """Takes them in order, and returns the first that stays busy. Each is taken and noted without Python."""
    taken = takewhile(methodcaller("acquire", timeout=timeout), locks)
    _HELD.extend(map(partial(_Hold, RLock.release), taken))
    return next((each for each in locks if not each._is_owned()), None)


def _hold_all() -> None:
    # Python only prints what a fork's hook raises, and forks anyway. So Ctrl-C must not end the wait.
    interrupt = None
    while True:
        try:
            _hold([_FORKING], -1)
            if not (busy := _hold(list(_LOCKS), 0.05)):
                break
            _HELD.clear()  # a thread may hold one lock and want another, so none is kept for long
            with busy:
                pass
        except (MemoryError, RecursionError):  # these would come again
            raise
        except BaseException as error:
            interrupt = error
    if interrupt:
        raise interrupt


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_all, after_in_parent=_HELD.clear, after_in_child=_HELD.clear)
