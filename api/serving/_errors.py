"""The errors of serving. Each is a TensorwayError and also the built-in that a caller would expect."""

from tensorway.core.errors import TensorwayError


class PoolFullError(TensorwayError, TimeoutError, MemoryError):
    """A SharedPool had no room within the timeout, or is too small for the tensor."""


class SharedMemoryError(TensorwayError, OSError):
    """The system cannot give the shared memory that a SharedPool needs."""


class StaleHandleError(TensorwayError, ReferenceError, ValueError):
    """A pickled handle names a slot or a pool that is gone."""


class ProtocolError(TensorwayError, ValueError):
    """A message breaks the Open Inference Protocol."""


class MessageTooLargeError(ProtocolError):
    """A message is past one of its Limits."""


class RemoteError(TensorwayError, RuntimeError):
    """The server answered with the protocol's error reply."""


class QueueFullError(TensorwayError, RuntimeError):
    """A Batcher already holds `max_queue` requests."""


class RequestExpiredError(TensorwayError, TimeoutError):
    """A request's timeout passed while it waited in a Batcher's queue."""
