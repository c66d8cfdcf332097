"""Frames from their planes, and planes from their frames."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

from tensorway.core import _native
from tensorway.core._native import StridedShape, Trait, View
from tensorway.core.errors import ArgumentError, TensorwayError, UnsupportedError, located, type_name
from tensorway.core.types import shapes
from tensorway.core.types.dtypes import DType
from tensorway.core.types.formats import yuv
from tensorway.core.types.info import TensorInfo, info_of
from tensorway.core.types.metadata import PLAIN, Metadata
from tensorway.core.types.shapes import Shape, ShapeLike, integers

_UNFIT = Trait.ENCODINGS | Trait.SCATTERED


@dataclass(frozen=True)
class _Planes:
    """Owns a frame whose planes are separate buffers. There may be no memory between them."""

    views: list[View]


def split(view: View) -> list[View]:
    form = (view._metadata or PLAIN).format
    if not isinstance(form, yuv.Frames) or view.stride is None:
        raise UnsupportedError(f"split_yuv needs YUV frames, not {info_of(view)}. See TensorInfo.create_yuv.")
    owner, planes = _native.owner(view), []
    for index, (offset, steps) in enumerate(form.plane_steps(view.stride)):
        shape = form.plane_shapes[index]
        base, offset = (owner.views[index], 0) if isinstance(owner, _Planes) else (view, offset)
        planes.append(_native.as_strided(base, shape, view.dtype, steps, offset=offset if view.size else 0))
        _native.set_metadata(planes[-1], Metadata("NHWC"[: len(shape)]))
    return planes


def join(buffers: Iterable[object], width: int, height: int, format: str, pitch: ShapeLike | None) -> View:
    dense = TensorInfo.create_yuv(1, width, height, format)
    assert isinstance(dense._format, yuv.Frames)
    wanted = dense._format.plane_shapes
    if not isinstance(buffers, Iterable) or _native.is_tensor(buffers):
        raise ArgumentError(f"planes must be a list of buffers, not a {type_name(buffers)}")
    buffers = list(buffers)
    pitches: list[int | None] = [None] * len(wanted) if pitch is None else [*integers(pitch, "pitch")]
    if not dense.size or len(buffers) != len(wanted) or len(pitches) != len(wanted):
        raise ArgumentError(
            f"{format} needs pixels, and {len(wanted)} planes with a pitch for each or for none. Got "
            f"{width}×{height}, {len(buffers)} planes and pitch={pitch}."
        )
    views = []
    for index, each in enumerate(zip(buffers, wanted, pitches, strict=True)):
        try:
            views.append(_rows(*each, dense.dtype))
        except TensorwayError as error:
            raise located(error, f"plane {index}") from error.__cause__
    start = min(each.address for each in views)
    info = TensorInfo.create_yuv(
        1,
        width,
        height,
        format,
        pitch=[(each.stride or ())[0] for each in views],
        offsets=[each.address - start for each in views],
    )
    owner, readonly = _Planes(views), any(each.readonly for each in views)
    frame = _native.wrap(owner, start, info.storage_shape, info.dtype, info.stride, readonly=readonly)
    if info.planes:  # no view but the planes' own may be made of it
        frame = _native.with_owner(frame, owner, size=0)
    _native.set_metadata(frame, info._metadata, info)
    return frame


def _rows(buffer: object, shape: Shape, pitch: int | None, dtype: DType) -> View:
    """One plane, as rows of samples. A flat buffer is whole rows, unless the pitch is given."""
    is_buffer = isinstance(buffer, bytes | bytearray) or _native.is_tensor(buffer)
    view, copied = _native.describe(buffer, keeps=True) if is_buffer else (None, None)
    if view is None or copied or not view.device.on_host or _native.traits(view) & _UNFIT or not view.stride:
        raise ArgumentError(f"a {type_name(buffer)} is not plain memory on the host")
    rows, item = shape[1], dtype.bits // 8
    if view.rank == 1:
        if _native.traits(view) & Trait.NOT_DENSE:
            raise ArgumentError("a flat plane must be contiguous")
        if pitch is None and view.nbytes % rows:
            raise ArgumentError(f"its {view.nbytes} bytes are not {rows} equal rows. Pass pitch=.")
        pitch = view.nbytes // rows if pitch is None else pitch
        if not prod(shape[2:]) * item <= pitch or yuv.plane_size(shape, pitch, item) > view.nbytes:
            raise ArgumentError(
                f"its {view.nbytes} bytes, at a pitch of {pitch}, do not hold {dtype}{list(shape[1:])}"
            )
    else:
        row = StridedShape(view.shape[1:], view.dtype)
        fits = view.dtype is dtype and view.shape[0] == rows and row.nbytes == prod(shape[2:]) * item
        if not fits or not shapes.same_strides(view.shape[1:], view.stride[1:], row.stride):
            raise ArgumentError(
                f"it is {info_of(view)}, but must be {dtype}{list(shape[1:])} with dense rows"
            )
        if pitch not in (None, view.stride[0]):
            raise ArgumentError(f"its rows lie {view.stride[0]} bytes apart, not {pitch}")
        pitch = view.stride[0] if rows > 1 else row.nbytes
    return _native.as_strided(view, (rows, prod(shape[2:])), dtype, (pitch, item))
