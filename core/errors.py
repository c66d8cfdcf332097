"""Every error is a TensorwayError and also the built-in that a caller would expect."""

from typing import Any


class TensorwayError(Exception):
    """The base of every error that tensorway raises."""


class ArgumentError(TensorwayError, ValueError, TypeError):
    """An argument is malformed: a shape, a layout, a target's name."""


class UnsupportedError(TensorwayError, TypeError, ValueError):
    """A dtype, value or cast has no faithful form in the place it was asked for."""


class CopyRequiredError(TensorwayError, BufferError, ValueError):
    """Sharing is not possible, and copy=False or no_copies() forbids the copy."""


class ExchangeError(TensorwayError, BufferError, ValueError):
    """A DLPack capsule or a buffer is spent or malformed, or cannot be given as asked."""


class OutOfRangeError(TensorwayError, IndexError, ValueError):
    """An index, a region or an info would reach outside its tensor or its memory."""


class ClosedError(TensorwayError, ValueError, RuntimeError):
    """A tensor was used after close()."""


class DeviceError(TensorwayError, RuntimeError, ValueError):
    """A device is unknown, absent, or out of the reach of the framework or operation."""


class OutOfMemoryError(TensorwayError, MemoryError):
    """An allocation cannot be met."""


class MissingFrameworkError(TensorwayError, ModuleNotFoundError):
    """A framework is not installed. The message names the extra that brings it."""


class PluginError(TensorwayError, RuntimeError, ImportError):
    """A third party's backend cannot be loaded, or broke the protocol. The message names its package."""


class ModelError(TensorwayError, RuntimeError, ValueError):
    """A model cannot be loaded, or failed while it ran."""


class ModelNotFoundError(ModelError, FileNotFoundError):
    """There is no model file at the path."""


class ModelTimeoutError(ModelError, TimeoutError):
    """A call was stopped because its timeout had passed."""


class ExportError(ModelError):
    """A model cannot be exported, or its export gives other results."""

    report: Any = None
    """The comparison that failed, if it came to one."""


class FileError(TensorwayError, OSError, ValueError):
    """A file cannot be read or written, or is not what its name says. The message names the cause."""


class NoSuchFileError(FileError, FileNotFoundError):
    """There is no file at the path."""


class InputError(TensorwayError, ValueError, TypeError):
    """The arguments of a model call do not fit the model. The message names the input."""


class NoSuchOutputError(TensorwayError, AttributeError, KeyError, IndexError, ValueError):
    """An output was asked for by a name or position that the model does not have."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put it in quotes


def located(error: TensorwayError, place: str) -> TensorwayError:
    """The same error, with the place where it arose in front of its message."""
    error.args = (f"{place}: {error}",)
    return error


def gist(error: BaseException) -> str:
    """The first line of another library's error, which may run to pages."""
    lines = str(getattr(error, "strerror", None) or error).strip().splitlines()
    return lines[0][:500] if lines else type(error).__name__


def type_name(value: object) -> str:
    kind = type(value)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
