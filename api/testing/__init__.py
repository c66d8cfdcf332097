"""The conformance suites of backends and runtimes, ours and plugins. They need no test runner."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from tensorway._model import Model
from tensorway.core.backends import plugins, registry
from tensorway.core.backends.base import BaseBackend
from tensorway.core.errors import ArgumentError
from tensorway.core.models import runtimes
from tensorway.core.models.runtime import Runtime
from tensorway.core.types.device import Device, DeviceLike
from tensorway.testing import _runtime_checks
from tensorway.testing._checks import CHECKS as _CHECKS
from tensorway.testing._subject import Subject

__all__ = ["CHECKS", "RUNTIME_CHECKS", "check_backend", "check_runtime"]

CHECKS = tuple(_CHECKS)
"""The name of each check of a backend."""
RUNTIME_CHECKS = tuple(_runtime_checks.CHECKS)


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
    names = _chosen(checks, CHECKS)
    with ExitStack() as stack:
        if isinstance(backend, str | BaseBackend):
            found = registry.backend(backend) if isinstance(backend, str) else backend
        else:
            found = plugin = plugins.wrap(backend, "the backend", set())
            stack.enter_context(plugins.trying(plugin))
        where = None if device is None else Device(device)
        _run_all(found.name, names, lambda name: _CHECKS[name](Subject(found, where, make, read)))


def check_runtime(
    runtime: str | Runtime | type[Runtime],
    source: object,
    cases: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]],
    checks: str | Iterable[str] | None = None,
    *,
    tolerance: float = 1e-5,
    **settings: Any,
) -> None:
    """Raises an AssertionError that lists each check which the runtime fails.

    runtime: its name, or a plugin's object or class, which need not be installed.
    source: a small model that it runs.
    cases: two or more pairs of inputs and the right outputs, as NumPy arrays by name. Give two of one shape
        with different values, and other shapes if the model takes them.
    checks: one or more of RUNTIME_CHECKS; by default all.
    tolerance: both relative and absolute, for floats.
    settings: for Model, such as device, options and trusted.
    """
    names = _chosen(checks, RUNTIME_CHECKS)
    try:
        arrays = [tuple({n: np.asarray(v) for n, v in side.items()} for side in case) for case in cases]
        pairs = [(inputs, outputs) for inputs, outputs in arrays if inputs and outputs]
    except (TypeError, ValueError, AttributeError):
        pairs = []
    if len({tuple(each.tobytes() for each in outputs.values()) for _, outputs in pairs}) < 2:
        raise ArgumentError(
            "cases must be two or more pairs of dicts, (inputs, outputs), whose outputs differ"
        )
    found = runtimes.runtime(runtime() if isinstance(runtime, type) else runtime)
    load = partial(Model, runtime=found, returns="numpy", **settings)
    trial = _runtime_checks.Trial(load, source, pairs, tolerance)
    _run_all(found.name, names, lambda name: _runtime_checks.CHECKS[name](trial))


def _chosen(checks: str | Iterable[str] | None, known: Sequence[str]) -> Sequence[str]:
    names = known if checks is None else [checks] if isinstance(checks, str) else list(checks)
    if not names or not set(names) <= set(known):
        raise ArgumentError(f"checks is one or more of: {', '.join(known)}. Got {checks!r}.")
    return names


def _run_all(subject: str, names: Sequence[str], check: Callable[[str], None]) -> None:
    failures: dict[str, Exception] = {}
    for name in names:
        try:
            check(name)
        except Exception as error:
            failures[name] = error
    if failures:
        lines = "".join(f"\n  {name}: {_in_words(error)}" for name, error in failures.items())
        raise AssertionError(f"{subject} fails {len(failures)} of {len(names)} checks:{lines}") from next(
            iter(failures.values())
        )


def _in_words(error: Exception) -> str:
    cause = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
    return ": ".join([*getattr(error, "__notes__", ()), cause])
