"""Values that NumPy can read: `__array_interface__`, the buffer protocol and `__array__`.

The first and the last may make new memory, as Pillow and h5py do. That is a copy, and is reported as one.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorway.core import _native
from tensorway.core._native import Trait, View
from tensorway.core.copy.reasons import Reason
from tensorway.core.errors import ExchangeError, TensorwayError, gist, type_name
from tensorway.core.exchange.copied import Copied


def is_masked(kind: type) -> bool:
    # numpy.ma loads on first use, and a fork during another thread's import would deadlock the child.
    return issubclass(kind, getattr(sys.modules.get("numpy.ma.core"), "MaskedArray", ()))


def from_memory(value: Any) -> View | Copied:
    """By its array interface, or else as a buffer."""
    try:
        interface = dict(getattr(value, "__array_interface__", ()))  # read once, as each read may copy
        if not interface:
            # The memoryview keeps a bytearray from resizing and an mmap from closing under us.
            return _native.from_ndarray(np.asarray(memoryview(value)))
        if interface.get("mask") is not None:
            raise ValueError("it is masked, and the mask would be lost")
        box = [interface.pop("data", None)]
        is_new = _native.is_new_memory(box)
        interface["data"] = value if box[0] is None else box[0]
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=value))
    except TensorwayError:
        raise
    except (TypeError, ValueError, BufferError, NotImplementedError) as error:
        raise ExchangeError(f"cannot read the memory of a {type_name(value)}: {error}") from error
    view = _native.from_ndarray(array)
    if not is_new:
        return view
    # Nothing else can see these bytes, so no second copy is needed to write to them.
    encoding = _native.traits(view) & Trait.ENCODINGS
    view = _native.wrap(array, view.address, view.shape, view.dtype, view.stride, encoding)
    return Copied(Reason(f"a {type_name(value)} gives its elements as new memory", "producer_copy"), view)


def from_array_method(value: Any) -> View | Copied:
    """It is shared only if it accepts copy=False, and keeps the memory that it gives."""
    try:
        try:
            box, promised = [value.__array__(copy=False)], True
        except (TypeError, ValueError, RuntimeError):  # it must copy, or is older than that keyword
            box, promised = [value.__array__()], False
    except MemoryError:
        raise
    except Exception as error:
        raise ExchangeError(f"a {type_name(value)} failed to give an array: {gist(error)}") from error
    if not isinstance(box[0], np.ndarray):
        raise ExchangeError(f"the __array__ of a {type_name(value)} gave a {type_name(box[0])}")
    shares = promised and not _native.is_new_memory(box)
    view, _ = _native.describe(box[0])
    if shares:
        return view
    return Copied(Reason(f"the __array__ of a {type_name(value)} may make new memory", "producer_copy"), view)
