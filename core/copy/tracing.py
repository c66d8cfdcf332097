"""Watching and forbidding copies. Every copy that tensorway makes is announced here first."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import TypeVar

from tensorway.core import _native, pickling
from tensorway.core.copy.reasons import Reason, size_in_words
from tensorway.core.errors import CopyRequiredError

T = TypeVar("T")
_OVERLAP = Reason("the source overlaps the destination", "overlap", asked=True)


@pickling.record
@dataclass(frozen=True, slots=True)
class Copy:
    """One copy that `trace_copies` saw, and the line that caused it."""

    reason: str
    nbytes: int
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: copied {size_in_words(self.nbytes)}: {self.reason}"


@dataclass(slots=True)
class _Scope:
    forbids: bool
    copies: list[Copy] = field(default_factory=list)
    # A task started in a block inherits its scopes, and may outlive it.
    open: bool = True


_SCOPES: ContextVar[tuple[_Scope, ...]] = _native.copy_scopes
"""While it is empty, the planner does not word its reasons or call this module."""


@contextmanager
def _entered(scope: _Scope) -> Iterator[None]:
    _SCOPES.set((*_SCOPES.get(), scope))
    try:
        yield
    finally:
        scope.open = False
        _SCOPES.set(tuple(each for each in _SCOPES.get() if each.open))


@contextmanager
def no_copies() -> Iterator[None]:
    """Makes an implicit copy raise CopyRequiredError, in this thread or asyncio task.

    Work that was asked for stays allowed: a cast, a layout, another device, copy=True.
    """
    with _entered(_Scope(forbids=True)):
        yield


@contextmanager
def trace_copies() -> Iterator[list[Copy]]:
    """Gives a list that collects every copy made in this thread or asyncio task."""
    scope = _Scope(forbids=False)
    with _entered(scope):
        yield scope.copies


def apart(function: Callable[..., T], *arguments: object) -> tuple[T, list[Copy]]:
    """Its result and its copies, which no block of the caller's sees: the caller accounts for them."""
    scope = _Scope(forbids=False)
    context = copy_context()  # so there is nothing to restore, which an interrupt could cut short
    context.run(_SCOPES.set, (scope,))
    return context.run(function, *arguments), scope.copies


def check(
    target: str, reasons: Sequence[Reason], nbytes: int, never: bool = False, may_promise: bool = False
) -> None:
    """Raises if no_copies() forbids this copy, or if `never` does, which stands for copy=False."""
    size = size_in_words(nbytes)
    if never:
        advice = f"Pass copy=None to allow one copy of {size}."
    elif any(scope.open and scope.forbids for scope in _SCOPES.get()) and not any(r.asked for r in reasons):
        advice = f"no_copies() forbids the copy of {size}; ask for it with copy=True, or leave the block."
    else:
        return
    if may_promise and [reason.kind for reason in reasons] == ["read_only"]:
        advice += " If nothing will write to the result, will_not_write=True shares it."
    raise CopyRequiredError(f"cannot share with {target}: {'; '.join(reasons)}. {advice}")


def record(reasons: Sequence[Reason], nbytes: int) -> None:
    tracing = [scope for scope in _SCOPES.get() if scope.open and not scope.forbids]
    if not tracing or not reasons:
        return
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "tensorway":
        frame = frame.f_back
    copy = Copy("; ".join(reasons), nbytes, frame.f_code.co_filename, frame.f_lineno)
    for scope in tracing:
        scope.copies.append(copy)


def record_overlap(nbytes: int) -> None:
    record([_OVERLAP], nbytes)
