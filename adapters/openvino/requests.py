"""Lends each call a request that no other call is using.

In OpenVINO 2026.5, making a request reads descriptors that a run on a dynamic shape frees, under no lock, so
the two must never meet.
"""

from collections.abc import Callable
from contextlib import nullcontext
from queue import SimpleQueue
from typing import Any
from weakref import WeakValueDictionary

from openvino import _pyopenvino

from tensorway.plugins import fork_safe_lock

Job = Callable[[Any, Any, Any], tuple[Any, bool]]
"""Takes a request, inputs and options. Gives a result, and whether it is clear of the request's memory."""

# The Python subclasses add a dispatcher that casts and copies inputs silently, and doubles a small call.
_new_request = _pyopenvino.CompiledModel.create_infer_request


class Requests:
    """A request serves another call if it was left clear, and otherwise a new one is made."""

    is_fixed = False
    """Whether each request must be left clear, as no other can be made."""

    def __init__(self, compiled: Any, in_turns: bool = False) -> None:
        """in_turns: for dynamic shapes on one stream, where OpenVINO runs one call at a time anyway."""
        self._compiled = compiled
        self._idle: list[Any] = []
        self._turn = fork_safe_lock() if in_turns else nullcontext()  # a signal handler may take it again

    def lend(self, job: Job, inputs: object = None, options: object = None) -> Any:
        with self._turn:
            try:
                request = self._idle.pop()
            except IndexError:
                request = _new_request(self._compiled)
            result, is_clear = job(request, inputs, options)
            if is_clear:
                self._idle.append(request)
            return result


class _Fixed(Requests):
    """For several streams: all requests are made before the first run, so no call waits for a slower one."""

    is_fixed = True

    def __init__(self, compiled: Any, streams: int) -> None:
        super().__init__(compiled)
        self._queue: SimpleQueue[Any] = SimpleQueue()
        for _ in range(streams + 1):  # the spare one serves a call from a signal handler
            self._queue.put(_new_request(compiled))
        self._waiting = iter(self._queue.get, None)

    def lend(self, job: Job, inputs: object = None, options: object = None) -> Any:
        # Ctrl-C can arrive between a call and the storing of its result, but not so with a loop's variable.
        for request in self._waiting:
            try:
                return job(request, inputs, options)[0]
            finally:
                self._queue.put(request)


_BY_MODEL: WeakValueDictionary[int, Requests] = WeakValueDictionary()
_FILING = fork_safe_lock()


def requests_of(compiled: Any, dynamic: bool) -> Requests:
    """The same for every Model on this CompiledModel, since their runs share its graph."""
    if not dynamic:
        return Requests(compiled)
    streams = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
    with _FILING:
        found = _BY_MODEL.get(id(compiled))
        if found is None:
            found = _BY_MODEL[id(compiled)] = (
                _Fixed(compiled, streams) if streams > 1 else Requests(compiled, in_turns=True)
            )
        return found
