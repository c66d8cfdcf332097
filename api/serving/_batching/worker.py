"""A Batcher's thread: it runs each batch, and gives each caller its answer."""

from __future__ import annotations

import asyncio
import atexit
import threading
import warnings
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tensorway.core.errors import gist
from tensorway.core.types.outputs import Outputs
from tensorway.serving._batching import checks
from tensorway.serving._batching.joint_runs import Call, RowsError, run_alone, run_together
from tensorway.serving._batching.padding import Padding
from tensorway.serving._batching.queueing import Queue, Request
from tensorway.serving._errors import RequestExpiredError

if TYPE_CHECKING:
    from tensorway._model import Model

Answer = Outputs | BaseException


class Worker:
    def __init__(self, model: Model, padding: Padding, queue: Queue, check: bool) -> None:
        self._model, self._padding, self._queue = model, padding, queue
        self._schedule = checks.Schedule() if check else None
        self._has_batched = False
        self._thread = threading.Thread(target=self._serve, name="tensorway-batcher", daemon=True)
        self._thread.start()
        atexit.register(self.finish)  # a run that shutdown cuts short may abort the process

    def is_running(self) -> bool:
        """False once it has finished, and in a forked child."""
        return self._thread.is_alive()

    def finish(self) -> None:
        if not self.is_running():  # after a fork, the queue's lock may be held for good
            self._queue.closed = True
            return
        self._queue.close()
        if threading.current_thread() is not self._thread:  # as in a Future's callback
            self._thread.join()

    def _serve(self) -> None:
        while self._serve_one():
            pass
        atexit.unregister(self.finish)

    def _serve_one(self) -> bool:
        if (taken := self._queue.take()) is None:
            return False
        batch, expired = taken
        expire(expired)
        if batch:
            answers = self._answers([each.call for each in batch])
            self._queue.ran(len(batch))
            deliver(zip(batch, answers, strict=True))
        return True

    def _answers(self, calls: list[Call]) -> list[Answer]:
        """A batch that fails is halved until the requests at fault are alone."""
        try:
            return [run_alone(self._model, calls[0])] if len(calls) == 1 else self._together(calls)
        except BaseException as error:  # even SystemExit from a model is its caller's to see
            if len(calls) == 1:
                self._queue.stats.failed += 1
                return [error]
            cause = f"a run of two requests fails, though each runs alone: {gist(error)}"
        half = len(calls) // 2
        answers = self._answers(calls[:half]) + self._answers(calls[half:])
        # A model that takes no batch at all would otherwise run each request twice, for ever.
        if len(calls) == 2 and not self._has_batched and all(type(each) is Outputs for each in answers):
            self._fall_back(cause, calls[0].lengths != calls[1].lengths)
        return answers

    def _together(self, calls: list[Call]) -> list[Answer]:
        queue, lengths = self._queue, calls[0].lengths
        is_padded = bool(lengths) and any(call.lengths != lengths for call in calls)
        if queue.max_batch > 1 and (queue.may_pad or not is_padded):
            try:
                answers = run_together(self._model, self._padding, calls)
                cause = self._check(calls, answers)
            except RowsError as error:
                cause = str(error)
            if cause is None:
                self._has_batched = True
                return list(answers)
            self._fall_back(cause, is_padded)
        return [answer for call in calls for answer in self._answers([call])]

    def _check(self, calls: list[Call], answers: list[Outputs]) -> str | None:
        if self._schedule is None or not (kinds := self._schedule.due(calls)):
            return None
        if (cause := checks.changed(self._model, calls, answers)) is None:
            self._schedule.count(kinds)
        return cause

    def _fall_back(self, cause: str, is_padded: bool) -> None:
        if is_padded:
            self._queue.may_pad = False
            outcome = "only requests of one shape are batched from now on. Check pad= and trim=."
        else:
            self._queue.max_batch = 1
            outcome = "each request runs alone from now on."
        change = "padding" if is_padded else "batching"
        self._queue.stats.fallback = f"{change} changes this model's answers ({cause}), so {outcome}"
        with suppress(RuntimeWarning):  # a filter may make it an error, which no caller could catch here
            warnings.warn(self._queue.stats.fallback, RuntimeWarning, stacklevel=1)


def expire(requests: list[Request]) -> None:
    if requests:
        waited = "the request did not start within its timeout of {:.3g} s"
        deliver((each, RequestExpiredError(waited.format(each.deadline - each.arrived))) for each in requests)


def deliver(answers: Iterable[tuple[Request, Answer]]) -> None:
    """Each event loop is woken once, however many of its tasks are answered."""
    by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Any, Answer]]] = {}
    for request, answer in answers:
        if isinstance(future := request.future, Future):
            # Its callbacks run here, and one that calls sys.exit must not leave the others unanswered.
            with suppress(SystemExit, asyncio.CancelledError, InvalidStateError):
                _settle([(future, answer)])
        else:
            by_loop.setdefault(future.get_loop(), []).append((future, answer))
    for loop, settled in by_loop.items():
        with suppress(RuntimeError):  # the loop is closed, so nobody waits
            loop.call_soon_threadsafe(_settle, settled)


def _settle(answers: list[tuple[Any, Answer]]) -> None:
    for future, answer in answers:
        if future.done():
            continue
        if isinstance(answer, BaseException):
            future.set_exception(answer)
        else:
            future.set_result(answer)
