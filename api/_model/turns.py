"""What a Runner's flags ask for around each run: a lock, and copies of the outputs that it reuses."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tensorway._model.inputs import describe
from tensorway.core import _native
from tensorway.core.copy.reasons import Reason
from tensorway.core.errors import ModelError, ModelTimeoutError, type_name
from tensorway.core.models import locks
from tensorway.core.models.runtime import Runner, RunOptions
from tensorway.core.models.text import holds_objects

_REUSED = Reason("the output is one of the inputs, or memory that the runtime reuses", "output", asked=True)


class Turns:
    def __init__(self, runner: Runner) -> None:
        self._names = [each.name for each in runner.outputs]
        self._lock = None if runner.thread_safe else locks.lock()
        copied = partial(_run_and_copy, runner, self._names) if runner.reuses_outputs else runner.run
        self.run: Callable[[dict[Any, Any], RunOptions], Any] = self.guarded(copied)

    def guarded(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """The function, which may then use the runner from any thread."""
        lock = self._lock
        if lock is None:
            return function

        def in_turn(inputs: object, options: object) -> Any:
            if lock._is_owned():  # to wait would never end, and to go on would spoil the first call
                raise ModelError("the model was called from within its own call, as by a signal handler")
            with lock:
                return function(inputs, options)

        return in_turn

    def by_name(self, results: Any) -> Mapping[str, Any]:
        return _by_name(results, self._names)


def _by_name(results: Any, names: list[str]) -> Mapping[str, Any]:
    if isinstance(results, Mapping):
        return results
    if not isinstance(results, list | tuple) or len(results) != len(names):
        raise ModelError(
            f"the runtime returned a {type_name(results)} that is neither a mapping nor a list of the "
            f"{len(names)} outputs that it declares"
        )
    return dict(zip(names, results, strict=True))


def _run_and_copy(runner: Runner, names: list[str], inputs: dict[Any, Any], options: RunOptions) -> Any:
    reused, results = runner.reuses_outputs, dict(_by_name(runner.run(inputs, options), names))
    for name, value in results.items():
        is_wanted = options.outputs is None or name in options.outputs
        if is_wanted and (reused is True or name in (reused or ())) and value is not options.into.get(name):
            results[name] = _native.map_tensors(_copy, value)
    return results


def _copy(leaf: Any) -> Any:
    return leaf.copy() if holds_objects(leaf) else _native.hand_off(leaf, "tensorway", why=_REUSED)


def failure(error: Exception, feeds: dict[Any, Any], timeout: float | None = None) -> ModelError:
    if timeout and isinstance(error, TimeoutError):
        return ModelTimeoutError(f"the model was stopped after {timeout:g} s on ({describe(feeds)})")
    return ModelError(f"the model failed on ({describe(feeds)}): {type(error).__name__}: {error}")
