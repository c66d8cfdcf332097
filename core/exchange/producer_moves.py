"""Moves that a DLPack producer makes itself, where no driver or framework can."""

from __future__ import annotations

from typing import Any

from tensorway.core import _native
from tensorway.core._native import Mode, StridedShape, Trait, Transform, View
from tensorway.core.devices import streams
from tensorway.core.devices.drivers import Stream
from tensorway.core.errors import DeviceError, ExchangeError, TensorwayError, gist, type_name
from tensorway.core.types.device import CPU, Device, to_dlpack


def moved_by(producer: Any, where: Device, copy: bool | None) -> View:
    """The producer's data on that device, to which it moves the data itself."""
    refusal = f"a {type_name(producer)} cannot move itself to the device {where}"
    try:
        capsule = producer.__dlpack__(stream=None, max_version=(1, 1), dl_device=to_dlpack(where), copy=copy)
    except TensorwayError:
        raise
    except Exception as error:
        raise DeviceError(f"{refusal} ({gist(error)}), and no driver or framework in use can") from error
    view = _native.from_capsule(capsule, None if copy else producer)
    if view.device != where:
        raise DeviceError(f"{refusal}: it gave a tensor on {view.device}")
    return streams.track_foreign(view, Stream(where))


def download(producer: Any, exported: View, view: View) -> View:
    """The host's counterpart of a view of what the producer exported. It can only copy all of that."""
    host = moved_by(producer, CPU, copy=True)
    if (host.shape, host.dtype) != (exported.shape, exported.dtype):
        raise ExchangeError(f"the {type_name(producer)} has changed its shape or dtype since it was exported")
    place = (view.address, _native.storage_shape(view), view.dtype, view.stride)
    if place == (exported.address, exported.shape, exported.dtype, exported.stride):
        return _native.as_strided(host, host.shape, host.dtype, host.stride, _encoding(host))
    layout = StridedShape(exported.shape, exported.dtype, exported.stride, _encoding(exported))
    (start, end), (first, last) = _native.span(exported), _native.span(view)
    has_gaps = layout.may_overlap or end - start != exported.nbytes
    if view.size and (has_gaps or first < start or last > end):
        raise DeviceError(
            f"only its {type_name(producer)} can fetch the tensor from the device {view.device}, and that "
            "leaves out memory which this view may reach. Move the whole tensor, and then take the view."
        )
    if (host.stride, _encoding(host)) != (exported.stride, _encoding(exported)):
        mirror = _native.allocate(layout)
        Transform(Mode.STORAGE).run_on_host(host, mirror)
        host = mirror
    offset = view.address - exported.address if view.size else 0
    return _native.as_strided(host, place[1], view.dtype, view.stride, _encoding(view), offset)


def _encoding(view: View) -> int:
    return _native.traits(view) & Trait.ENCODINGS
