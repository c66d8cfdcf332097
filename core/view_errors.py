from tensorway.core.errors import TensorwayError


class OutOfRangeError(TensorwayError, IndexError, ValueError):
    """An index, a region or an info would reach outside its tensor or its memory."""


class ClosedError(TensorwayError, ValueError, RuntimeError):
    """A tensor was used after close()."""
