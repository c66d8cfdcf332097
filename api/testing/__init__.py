"""The conformance suite that every backend passes, ours and a plugin's. It needs no test runner."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from tensorway.core.backends import plugins, registry
from tensorway.core.backends.base import BaseBackend
from tensorway.core.errors import ArgumentError
from tensorway.core.types.device import Device, DeviceLike
from tensorway.testing._checks import CHECKS as _CHECKS
from tensorway.testing._subject import Subject

__all__ = ["CHECKS", "check_backend"]

CHECKS = tuple(_CHECKS)
"""The name of each check."""


def check_backend(
    backend: object,
    checks: str | Iterable[str] | None = None,
    *,
    device: DeviceLike = None,
    make: Callable[[Any], object] | None = None,
    read: Callable[[Any], object] | None = None,
) -> None:
    """Raises an AssertionError that lists each check which the backend fails.

    backend: its name, or a plugin's object or class, which need not be installed.
    checks: one or more of CHECKS; by default all.
    device: where its values are made; by default the CPU, or else its first device.
    make: gives a value for a NumPy array by the framework's own means, with the array's strides if it can.
        Without it, `to_tensor` sees only what `from_tensor` made.
    read: gives a value's elements by the framework's own means, as an array or nested lists. Without it, a
        fault in `from_tensor` that `to_tensor` undoes is not seen.
    """
    names = CHECKS if checks is None else [checks] if isinstance(checks, str) else list(checks)
    if not names or not set(names) <= set(CHECKS):
        raise ArgumentError(f"checks is one or more of: {', '.join(CHECKS)}. Got {checks!r}.")
    failures: dict[str, Exception] = {}
    with ExitStack() as stack:
        if isinstance(backend, str | BaseBackend):
            found = registry.backend(backend) if isinstance(backend, str) else backend
        else:
            found = plugin = plugins.wrap(backend, "the backend", set())
            stack.enter_context(plugins.trying(plugin))
        for name in names:
            try:
                _CHECKS[name](Subject(found, None if device is None else Device(device), make, read))
            except Exception as error:
                failures[name] = error
    if failures:
        lines = "".join(f"\n  {name}: {_in_words(error)}" for name, error in failures.items())
        raise AssertionError(f"{found.name} fails {len(failures)} of {len(names)} checks:{lines}") from next(
            iter(failures.values())
        )


def _in_words(error: Exception) -> str:
    cause = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
    return ": ".join([*getattr(error, "__notes__", ()), cause])
