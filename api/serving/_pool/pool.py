"""SharedPool: tensors in reused shared memory, which pickle as small handles."""

from __future__ import annotations

import math
import numbers
import os
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from tensorway.core import _native, pickling
from tensorway.core._native import View
from tensorway.core.copy.reasons import called, size_in_words
from tensorway.core.devices.moves import ALIGNMENT
from tensorway.core.errors import ArgumentError, ClosedError
from tensorway.core.exchange import containers
from tensorway.core.tensors import memory, writes
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types.dtypes import DTypeLike
from tensorway.core.types.info import TensorInfo, create, info_of
from tensorway.core.types.shapes import ShapeLike, integer
from tensorway.serving import _pickling
from tensorway.serving._arguments import seconds
from tensorway.serving._errors import PoolFullError
from tensorway.serving._pool import segment as _segment
from tensorway.serving._pool.segment import Segment, Slot
from tensorway.serving._pool.shared_file import Address

if TYPE_CHECKING:
    from tensorway.core.types.natives import TensorLike

_Key = TypeVar("_Key")


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class SharedPool:
    """Shared memory for tensors that go to other processes on this machine.

    Its tensors, and views of them, pickle as small handles, which open on the same memory. A slot is
    reused once no process has a view of it and no handle of it waits to be opened. The pool itself can
    be sent to a worker, which may then put tensors too. It is thread-safe.

    nbytes: the room for tensors, all reserved now. Each takes a multiple of 64 bytes.
    timeout: the seconds that `put` and `empty` wait for room.
    handle_ttl: the age at which an unopened handle is taken for lost, if a wait for room would fail.
    directory: the mount that gives the memory.
    """

    def __init__(
        self,
        nbytes: int,
        *,
        timeout: float = 10.0,
        handle_ttl: float = 60.0,
        directory: str | os.PathLike[str] = "/dev/shm",
    ) -> None:
        if (nbytes := integer(nbytes, "pool's size", limit=2**62)) < 1:
            raise ArgumentError(f"a pool has 1 byte or more, not {nbytes}")
        if not isinstance(directory, str | os.PathLike):
            raise ArgumentError(f"directory must be a path, not {directory!r}")
        waits = seconds(timeout, "timeout"), seconds(handle_ttl, "handle_ttl")
        self._start(_segment.create(_aligned(nbytes), os.fspath(directory), waits[0]), *waits, os.getpid())

    def _start(self, segment: Segment, timeout: float, handle_ttl: float, owner: int | None) -> None:
        self._segment: Segment | None = segment
        self._nbytes, self._timeout, self._handle_ttl, self._owner = (
            segment.nbytes,
            timeout,
            handle_ttl,
            owner,
        )

    def _open_segment(self) -> Segment:
        segment = self._segment
        if segment is None or not segment.is_open:
            raise ClosedError("the pool is closed, or the process that made it has ended")
        return segment

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def available(self) -> int:
        """The bytes that no view and no unopened handle keeps, in any process."""
        return sum(self._open_segment().usage()[0])

    @property
    def closed(self) -> bool:
        segment = self._segment
        return segment is None or not segment.is_open

    @overload
    def put(
        self, x: TensorLike | bytes | bytearray | memoryview, *, timeout: float | None = None
    ) -> Tensor: ...
    @overload
    def put(self, x: Mapping[_Key, TensorLike], *, timeout: float | None = None) -> dict[_Key, Tensor]: ...
    @overload
    def put(self, x: object, *, timeout: float | None = None) -> Any: ...
    def put(self, x: object, *, timeout: float | None = None) -> Any:
        """A dense Tensor in the pool with x's values, copied once. It maps over containers of tensors.

        Raises PoolFullError if there is no room within `timeout`, which defaults to the pool's.
        """
        put = partial(self._put, deadline=self._deadline(timeout))
        if _native.is_container(x) and containers.tensors_in(x):
            return _native.map_tensors(put, x)
        return put(x)

    def _put(self, x: object, deadline: float) -> Tensor:
        source = _native.read(x)
        view = self._allocate(info_of(source).ascontiguous(), deadline)
        writes.copy_to(source, view, called("SharedPool.put"))
        return _native.to_tensor(view)

    def empty(
        self, info: TensorInfo | ShapeLike, dtype: DTypeLike = None, *, timeout: float | None = None
    ) -> Tensor:
        """A Tensor in the pool to write in place, from an info or from a shape and a dtype.

        Until it is written, it holds whatever the slot held before.
        """
        if not isinstance(info, TensorInfo):
            if not isinstance(info, Iterable | numbers.Integral) or _native.is_tensor(info):
                raise ArgumentError(
                    "empty takes a TensorInfo or a shape. For a tensor x, pass as_tensor(x).info."
                )
            info = create(info, "float32" if dtype is None else dtype)
        elif dtype is not None:
            raise ArgumentError("an info has its own dtype. Pass info.astype(dtype), or a shape and a dtype.")
        return _native.to_tensor(self._allocate(info, self._deadline(timeout)))

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self._timeout if timeout is None else seconds(timeout, "timeout"))

    def _allocate(self, info: TensorInfo, deadline: float) -> View:
        size = info.mem_size
        if not size:
            self._open_segment()
            return memory.allocate(info)
        raw = self._wait_for(_aligned(size), deadline)
        # Nobody will write gaps, padding or spare bits, so an earlier message must not show there.
        if size != info.nbytes:
            _native.to_ndarray(raw)[:] = 0
        elif info.dtype.bits < 8:
            _native.to_ndarray(raw)[size - 1] = 0
        return memory.place(raw, info, -info._strided.low)

    def _wait_for(self, size: int, deadline: float) -> View:
        start, waits = time.monotonic(), None
        while True:
            segment = self._open_segment()
            if size > self._nbytes:
                raise PoolFullError(f"the tensor needs {size} bytes, and the whole pool has {self._nbytes}")
            if lease := segment.take(size, deadline):
                return lease.bytes()
            now = time.monotonic()
            # An old handle may only be deep in a queue, so it is given up last of all.
            if now >= min(deadline, start + self._handle_ttl) and math.isfinite(self._handle_ttl):
                segment.expire(self._handle_ttl, deadline)
                if lease := segment.take(size, deadline):
                    return lease.bytes()
            if now >= deadline:
                free, unopened = self._open_segment().usage(deadline)
                raise PoolFullError(
                    f"no room for {size_in_words(size)} after {now - start:.2g} s: of the pool's "
                    f"{size_in_words(self._nbytes)}, {size_in_words(sum(free))} are free, at most "
                    f"{size_in_words(max(free, default=0))} in one piece, and {unopened} handles are "
                    "unopened. Drop tensors that are done with, or use a larger pool or timeout."
                )
            waits = waits or _segment.pauses()
            time.sleep(min(next(waits), deadline - now))

    def close(self) -> None:
        """Ends the pool: unopened handles go stale, and open tensors stay valid.

        In any process but the one that made the pool, it ends only this object's use of it.
        """
        segment, self._segment = self._segment, None
        if segment and self._owner == os.getpid():
            segment.close()

    def __enter__(self) -> Self:
        self._open_segment()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        address = tuple(self._open_segment().address)
        return _pickling.reduce(
            "SharedPool", address=address, timeout=self._timeout, handle_ttl=self._handle_ttl
        )

    def __repr__(self) -> str:
        return f"SharedPool({self._nbytes}{', closed' * self.closed})"


@pickling.restorer("SharedPool")
def _join(address: tuple[Any, ...], timeout: float, handle_ttl: float) -> SharedPool:
    pool = SharedPool.__new__(SharedPool)
    pool._start(_segment.attach(Address(*address)), timeout, handle_ttl, None)
    return pool


@pickling.restorer("SharedTensor")
def _open_handle(
    pool: tuple[Any, ...],
    slot: tuple[int, int, int],
    ticket: tuple[int, int],
    offset: int,
    readonly: bool,
    **fields: Any,
) -> Tensor:
    lease = _segment.attach(Address(*pool)).redeem(Slot(*slot), *ticket)
    return _native.to_tensor(memory.place(lease.bytes(readonly), create(**fields), offset))
