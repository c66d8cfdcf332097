"""Batcher: concurrent requests share model calls, and each caller gets its own answer."""

from __future__ import annotations

import asyncio
import math
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Self

from tensorway._model import Model
from tensorway.core.errors import ArgumentError, ClosedError, type_name
from tensorway.core.types.outputs import Outputs
from tensorway.core.types.shapes import integer
from tensorway.serving._arguments import seconds
from tensorway.serving._batching import checks
from tensorway.serving._batching.joint_runs import Call
from tensorway.serving._batching.padding import Padding, require_batch_axis
from tensorway.serving._batching.queueing import BatcherStats, Queue, Request, clock
from tensorway.serving._batching.worker import Worker, expire


class Batcher:
    """Joins concurrent requests along axis 0, and gives each caller what `model(inputs)` would have.

    max_batch: the most rows in one run. A request with more runs alone.
    max_wait: the most seconds that a request waits for others while the model is idle.
    max_queue: the most requests that wait. One more raises QueueFullError.
    pad: the inputs whose dynamic axes may be padded, each with its padding. Others must agree in shape.
    trim: outputs that are padded as the first input of `pad` is, though the model does not declare so; or a
        dict that gives each such output's input.
    check: whether to run some requests alone too, to see that batching does not change their answers.

    It is thread-safe, and serves any number of event loops. The model runs on a thread of its own.
    """

    def __init__(
        self,
        model: Model,
        *,
        max_batch: int = 32,
        max_wait: float = 0.002,
        max_queue: int = 1024,
        pad: Mapping[str, Any] | None = None,
        trim: str | Iterable[str] | Mapping[str, str] | None = None,
        check: bool = True,
    ) -> None:
        if not isinstance(model, Model):
            raise ArgumentError(f"a Batcher takes a tensorway.Model, not a {type_name(model)}")
        max_batch, max_queue = integer(max_batch, "max_batch"), integer(max_queue, "max_queue")
        if min(max_batch, max_queue) < 1:
            raise ArgumentError(f"max_batch and max_queue must be 1 or more, not {max_batch} and {max_queue}")
        self._queue = Queue(max_batch, max_queue)
        self._max_wait = seconds(max_wait, "max_wait")
        if max_batch > 1:
            require_batch_axis(model)
        self._model, self._padding = model, Padding(model, pad, trim)
        if max_batch > 1 and check:
            checks.probe(model, self._padding)
        self._worker = Worker(model, self._padding, self._queue, check)
        weakref.finalize(self, self._queue.close).atexit = False

    def submit(
        self, inputs: object, *, outputs: str | Iterable[str] | None = None, timeout: float | None = None
    ) -> Future[Outputs]:
        """Queues a request. It raises at once if the inputs do not fit the model, or the queue is full.

        inputs: a mapping by name, or the only input. Leave the tensors unchanged until the answer comes.
        outputs: the names to return; by default all.
        timeout: the seconds within which it must start to run, or else fail with RequestExpiredError.
        """
        future: Future[Outputs] = Future()
        self._accept(future, inputs, outputs, timeout)
        return future

    async def __call__(
        self, inputs: object, *, outputs: str | Iterable[str] | None = None, timeout: float | None = None
    ) -> Outputs:
        """`submit`, to await. Cancelling the task drops the request."""
        future: asyncio.Future[Outputs] = asyncio.get_running_loop().create_future()
        self._accept(future, inputs, outputs, timeout)
        return await future

    def _accept(
        self,
        future: Future[Any] | asyncio.Future[Any],
        inputs: object,
        outputs: object,
        timeout: float | None,
    ) -> None:
        if not self._worker.is_running():
            forked = "a fork leaves the batcher's thread behind. Make the Batcher in this process."
            raise ClosedError("the batcher is closed" if self.closed else forked)
        patience, wait = math.inf, self._max_wait
        if timeout is not None:
            patience = seconds(timeout, "timeout")
            wait = min(wait, patience / 2)  # it must not expire by waiting for company
        call, now = Call(self._model, self._padding, inputs, outputs), clock()
        if expired := self._queue.put(Request(call, future, now, now + patience, now + wait)):
            expire(expired)

    @property
    def stats(self) -> BatcherStats:
        """A copy of the counters."""
        return self._queue.snapshot()

    @property
    def closed(self) -> bool:
        return self._queue.closed

    def close(self) -> None:
        """Takes no more requests, and waits for those that it has accepted."""
        self._worker.finish()

    async def aclose(self) -> None:
        """`close`, without blocking the event loop."""
        self._queue.close()
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Batcher{', closed,' * self.closed} for {self._model!r}>"
