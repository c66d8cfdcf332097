"""`__cuda_array_interface__`, version 3, in both directions."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tensorway.core import _native
from tensorway.core._native import Trait, View
from tensorway.core.copy.reasons import reasons_for
from tensorway.core.devices import drivers, streams
from tensorway.core.devices.drivers import Stream
from tensorway.core.errors import ExchangeError, TensorwayError, type_name
from tensorway.core.types import device, dtypes
from tensorway.core.types.device import Device

NAME = "__cuda_array_interface__"

# The consumer may be PyTorch, which cannot take the first, or a kernel, which faults on the others.
_UNSAFE = Trait.NEGATIVE_STRIDE | Trait.FRACTIONAL_STRIDE | Trait.UNALIGNED | Trait.SCATTERED


class _NotOffered(ExchangeError, AttributeError):
    """Consumers probe for the interface with hasattr."""


def export(view: View) -> dict[str, Any]:
    if view.device.kind not in ("cuda", "cuda_managed"):
        raise AttributeError(f"a tensor on {view.device} has no {NAME}")
    problems: list[str] = [*reasons_for(view, _UNSAFE)]
    if view.dtype not in dtypes.NUMPY_OWN:
        problems.append(f"it has no type string for {view.dtype}")
    if problems:
        raise _NotOffered(f"cannot give a {NAME}: {'; '.join(problems)}. Use tensorway.convert.")
    stream = streams.ready(view)
    streams.lend_unordered(view)
    return {
        "version": 3,
        "shape": view.shape,
        "typestr": view.dtype.numpy.str,
        "data": (view.address if view.size else 0, view.readonly),
        "strides": view.stride if _native.traits(view) & Trait.NOT_DENSE else None,
        "stream": stream and stream.handle,
    }


def borrow(value: Any) -> View:
    try:
        interface = getattr(value, NAME)
        if interface.get("mask") is not None:
            raise ValueError("it is masked, and the mask would be lost")
        element, (address, readonly) = np.dtype(interface["typestr"]), interface["data"]
        shape, stride, handle = interface["shape"], interface.get("strides"), interface.get("stream")
        if handle is not None and operator.index(handle) < 1:
            raise ValueError(f"its stream is {handle}, which the interface forbids")
        dtype, encoding = dtypes.dtype(element), 0 if element.isnative else Trait.BYTE_SWAPPED
        where = Device("cuda")
        if address:  # the interface does not name the device
            where = drivers.require(where, f"read a {NAME}").device_of(address)
        view = _native.wrap(
            value, address, shape, dtype, stride, encoding, device.to_dlpack(where), bool(readonly)
        )
    except TensorwayError:
        raise
    except Exception as error:
        raise ExchangeError(f"cannot read the {NAME} of a {type_name(value)}: {error!r}") from error
    if handle is None:
        return streams.track_foreign(view, Stream(where))
    if where.on_host and view.size:  # pinned memory, which the host may read next
        drivers.require(where, f"read a {NAME}").wait(Stream(Device("cuda", where.index), handle))
    # The interface promises that the stream lives as long as the value, which the view holds.
    return streams.track(view, streams.of_consumer(where, handle))
