"""What a Runner's flags ask for around each run: a lock, and copies of the outputs that it reuses."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tensorway._model.inputs import describe
from tensorway.core import _native
from tensorway.core.backends.base import BaseBackend
from tensorway.core.copy.reasons import Reason
from tensorway.core.devices import streams
from tensorway.core.errors import ModelError, ModelTimeoutError, type_name
from tensorway.core.locks import fork_safe_lock
from tensorway.core.models.runtime import Runner, RunOptions, copy_of
from tensorway.core.models.trees import map_tensors, tensors_in

_REUSED = Reason("the output is one of the inputs, or memory that the runtime reuses", "output", asked=True)


class Turns:
    def __init__(self, runner: Runner, backend: BaseBackend[Any]) -> None:
        self._names = [each.name for each in runner.outputs]
        self._lock = None if runner.thread_safe else fork_safe_lock()
        copied: Any = partial(_run_and_copy, runner, self._names) if runner.reuses_outputs else runner.run
        if not runner.device.on_host:
            copied = partial(_run_on_device, copied, runner, backend)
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
    results = _by_name(runner.run(inputs, options), names)
    wanted = {
        name: value
        for name, value in results.items()
        if (options.outputs is None or name in options.outputs) and value is not options.into.get(name)
    }
    return {**results, **kept(runner, wanted)}


def kept(runner: Runner, results: Mapping[Any, Any]) -> dict[Any, Any]:
    """The results, with copies of those whose memory the runner reuses."""
    reused = runner.reuses_outputs
    return {
        name: map_tensors(_copy, value, False, runner.takes_pytrees)
        if reused is True or name in (reused or ())
        else value
        for name, value in results.items()
    }


_copy = partial(copy_of, reason=_REUSED)


def _run_on_device(
    run: Callable[..., Any], runner: Runner, backend: BaseBackend[Any], inputs: object, options: RunOptions
) -> Any:
    """The device may still be reading the inputs, so another framework's stream must not write them yet."""
    given = tensors_in(inputs)
    results = run(inputs, options)
    if stream := backend.stream(runner.device):
        for each in filter(backend.owns, given):
            streams.give_back(_native.describe(each)[0], stream)
    return results


def failure(error: Exception, feeds: dict[Any, Any], timeout: float | None = None) -> ModelError:
    if timeout and isinstance(error, TimeoutError):
        return ModelTimeoutError(f"the model was stopped after {timeout:g} s on ({describe(feeds)})")
    return ModelError(f"the model failed on ({describe(feeds)}): {type(error).__name__}: {error}")
