"""TensorInfo: a description of a tensor that owns no memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from typing import Any

from tensorway.core import _native, pickling
from tensorway.core._native import StridedShape, Trait, View
from tensorway.core.errors import ArgumentError, type_name
from tensorway.core.types import dtypes, shapes
from tensorway.core.types import quant as quants
from tensorway.core.types.dtypes import DType, DTypeLike
from tensorway.core.types.formats import pixels, tiled, yuv
from tensorway.core.types.formats.regions import Format
from tensorway.core.types.metadata import PLAIN, Metadata, checked_layout, checked_mask, make_metadata
from tensorway.core.types.quant import Quant
from tensorway.core.types.shapes import Shape, ShapeLike, integer, integers

FORMATS = ("ND", *tiled.FORMATS, *yuv.FORMATS)


@dataclass(frozen=True, init=False, repr=False, slots=True)
class TensorInfo:
    """Shape, dtype, strides, axis labels, format and quantization. Immutable and hashable.

    Make one with `create_nd`, `create_image`, `create_yuv` or `create_packed`.
    """

    shape: Shape
    """The logical shape, whatever the format."""
    dtype: DType
    stride: Shape | None
    """Bytes between neighbours on each axis of `storage_shape`; None for sub-byte dtypes."""
    _metadata: Metadata | None
    _strided: StridedShape = field(compare=False)

    def __init__(self, other: TensorInfo) -> None:
        if not isinstance(other, TensorInfo):
            raise ArgumentError(
                f"TensorInfo() copies another TensorInfo, not a {type_name(other)}. "
                "Use TensorInfo.create_nd(shape, dtype)."
            )
        _fill(self, other.storage_shape, other.dtype, other.stride, other._metadata)

    @staticmethod
    def create_nd(
        shape: ShapeLike,
        dtype: DTypeLike,
        stride: ShapeLike | None = None,
        *,
        layout: str | None = None,
        quant: Quant | None = None,
    ) -> TensorInfo:
        """An n-dimensional tensor. Strides count bytes; none, or an empty sequence, means dense."""
        return create(shape, dtype, stride, layout, quant=quant)

    @staticmethod
    def create_image(
        n: int, width: int, height: int, pixel_format: str, *, row_alignment: int = 1
    ) -> TensorInfo:
        """NHWC images, such as "RGB8", "BGRA8" or "F32", whose rows are padded to a multiple of bytes."""
        channels, dtype = pixels.channels_and_dtype(pixel_format)
        shape, alignment = (
            integers((n, height, width, channels), "size"),
            integer(row_alignment, "row_alignment"),
        )
        if alignment < 1:
            raise ArgumentError(f"row_alignment must be 1 or more, not {alignment}")
        pixel = channels * dtype.bits // 8
        pitch = -(-shape[2] * pixel // alignment) * alignment
        return create(shape, dtype, (shape[1] * pitch, pitch, pixel, dtype.bits // 8), "NHWC")

    @staticmethod
    def create_yuv(
        n: int,
        width: int,
        height: int,
        format: str,
        *,
        pitch: ShapeLike | None = None,
        offsets: ShapeLike | None = None,
    ) -> TensorInfo:
        """Frames of "NV12" ("YUV420SP"), "NV21", "I420", "P010", "YUV422SP" or "YUV444SP".

        pitch: the bytes from one row to the next, of Y or of each plane.
        offsets: the bytes from the start of a frame to each plane. By default they follow one another.
        """
        name = _format_name(format, (*yuv.FORMATS, *yuv.WIDE))
        kind = dtypes.uint16 if name in yuv.WIDE else dtypes.uint8
        dense = create((n, 3, height, width), kind, format=yuv.WIDE.get(name, name))
        form, item = dense._format, kind.bits // 8
        assert isinstance(form, yuv.Frames)
        row = dense.shape[3] * item
        given = (row,) if pitch is None else integers(pitch, "pitch")
        usual = form.usual_pitches(given[0] if given else row)
        pitches = usual if len(given) == 1 else given
        starts = None if offsets is None else integers(offsets, "list of offsets")
        if len(pitches) != len(usual) or (starts is not None and len(starts) != len(usual)):
            raise ArgumentError(f"{name} has {len(usual)} planes, but got pitch={pitch}, offsets={offsets}")
        planes = form.in_a_row(pitches) if starts is None else tuple(zip(starts, pitches, strict=True))
        if planes == form.in_a_row(usual) and (len(planes) == 2 or usual[0] == row):
            return dense.replace(stride=(dense.storage_shape[1] * usual[0], usual[0], item))
        ends = (
            start + step * shape[1] for (start, step), shape in zip(planes, form.plane_shapes, strict=True)
        )
        return create(dense.shape, kind, (max(ends), item), format=form.name, planes=planes)

    @staticmethod
    def create_packed(
        shape: ShapeLike,
        dtype: DTypeLike,
        format: str,
        *,
        layout: str | None = None,
        c0: int | None = None,
        expand_dims: str | None = None,
        quant: Quant | None = None,
    ) -> TensorInfo:
        """A tensor of that origin shape, stored as "NC1HWC0", "NDC1HWC0", "FRACTAL_NZ" or "FRACTAL_Z"."""
        name = _format_name(format, ("ND", *tiled.FORMATS))
        return create(shape, dtype, None, layout, name, quant, expand_dims, c0)

    @staticmethod
    def merge_yuv(y_info: TensorInfo, uv_info: TensorInfo) -> TensorInfo:
        """The frames that split into a Y of [N, H, W] and a UV of [N, H/sv, W/sh, 2]."""
        y, uv = checked(y_info), checked(uv_info)
        if y.rank == 3 and y.stride and y.dtype is uv.dtype and y.format == uv.format == "ND":
            (n, height, width), (frame, pitch, item) = y.shape, y.stride
            for name, (down, across, chroma) in yuv.FORMATS.items():
                if chroma == ("UV",) and uv.shape == (n, height / down, width / across, 2):
                    form = yuv.frames(name, (n, 3, height, width), y.dtype, y.stride)
                    wanted = form.plane_steps(y.stride)[1][1]
                    assert uv.stride is not None
                    if not shapes.same_strides(uv.shape[1:], uv.stride[1:], wanted[1:]):
                        raise ArgumentError(
                            f"with {y}, the UV strides must end in {wanted[1:]}, not as in {uv}"
                        )
                    # Planes that were described apart have frame strides of their own.
                    dense = form.storage_shape[1] * pitch
                    frame = frame if frame == uv.stride[0] and abs(frame) >= dense else dense
                    return create(form.shape, y.dtype, (frame, pitch, item), format=name)
        raise ArgumentError(
            f"{y} and {uv} are not the planes of YUV frames: Y is [N, H, W], and UV has Y's dtype and is "
            "[N, H/2, W/2, 2], [N, H, W/2, 2] or [N, H, W, 2]"
        )

    @property
    def _format(self) -> Format | None:
        return (self._metadata or PLAIN).format

    @property
    def layout(self) -> str | None:
        """One letter for each axis of `shape`."""
        return (self._metadata or PLAIN).layout

    @property
    def format(self) -> str:
        """ "ND" for plain strided memory."""
        return self._format.name if self._format else "ND"

    @property
    def quant(self) -> Quant | None:
        return (self._metadata or PLAIN).quant

    @property
    def expand_dims(self) -> str | None:
        """A mask with a 1 for each unit axis that is inserted before packing."""
        return (self._metadata or PLAIN).expand_dims

    @property
    def c0(self) -> int | None:
        """A packed format's block length."""
        return self._format.c0 if isinstance(self._format, tiled.Tiled) else None

    @property
    def planes(self) -> tuple[tuple[int, int], ...] | None:
        """The offset and the pitch of each plane, for YUV frames whose planes lie apart."""
        return self._format.planes if isinstance(self._format, yuv.Frames) else None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements in `shape`."""
        return prod(self.shape)

    @property
    def storage_shape(self) -> Shape:
        """The shape of the memory, which is what a hand-off shows."""
        return self._format.storage_shape if self._format else self.shape

    @property
    def storage_size(self) -> int:
        """The number of elements in `storage_shape`."""
        return prod(self.storage_shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the values take, gaps and padding left out."""
        return -(-self._format.samples * self.dtype.bits // 8) if self._format else self._strided.nbytes

    @property
    def mem_size(self) -> int:
        """The bytes to allocate, trailing padding included."""
        return self._strided.mem_size

    @property
    def is_contiguous(self) -> bool:
        """Whether the storage is in row-major order without gaps."""
        pitched = isinstance(self._format, yuv.Frames) and self._format.samples != self.storage_size
        return not pitched and not self.planes and not self._strided.traits & Trait.NOT_DENSE

    def dim(self, label: str) -> int:
        """The length of the axis with that letter."""
        if not isinstance(label, str) or label.upper() not in tuple(self.layout or ""):
            raise ArgumentError(f"there is no axis {label!r}: the layout is {self.layout}")
        return self.shape[(self.layout or "").index(label.upper())]

    def astype(self, dtype: DTypeLike) -> TensorInfo:
        """Dense memory for the same values in that dtype. Quantization stays only if the dtype does."""
        new = dtypes.dtype(dtype)
        metadata = self._metadata and self._metadata.retyped(self.dtype, new)
        return described(
            metadata.format.storage_shape if metadata and metadata.format else self.shape, new, None, metadata
        )

    def ascontiguous(self) -> TensorInfo:
        return self.astype(self.dtype)

    def as_formular(self) -> TensorInfo:
        """The same bytes in the fewest axes: unit axes are dropped, and dense neighbours fused.

        A quantized axis stays apart. A packed or YUV info gives that of its storage.
        """
        old = self._metadata or PLAIN
        apart = old.quant.axis if old.quant else None
        if old.format:
            if apart is not None:
                old.require_strided("as_formular with a quantized axis")
            old = Metadata(quant=old.quant)
        shape, stride = shapes.fewest_axes(self.storage_shape, self.stride, apart)
        return described(shape, self.dtype, stride, old.reshaped(self.storage_shape, shape))

    def clone(self) -> TensorInfo:
        return TensorInfo(self)

    def is_match(self, other: TensorInfo) -> bool:
        """Whether `copy_to` works between the two: the same shape, dtype and format, with any strides.

        Where both have labels, or both are quantized, those must agree too.
        """
        other = checked(other)
        return mismatch(self, other, self.shape, other.shape) is None

    def replace(self, **fields: Any) -> TensorInfo:
        """An info with other shape, dtype, stride, layout, format, quant, expand_dims, c0 or planes.

        Padded strides are kept where they still apply. Dense memory stays dense.
        """
        old = fields_of(self)
        if unknown := fields.keys() - old.keys():
            raise ArgumentError(f"an info has no field {min(unknown)!r}. The fields are: {', '.join(old)}.")
        if self.c0 == tiled.default_c0(self.dtype) or fields.get("format", self.format) != self.format:
            old["c0"] = None
        unpadded: dict[str, Any] = old | {"stride": None} | fields
        if self.planes and not fields.keys() & {"stride", "planes"}:
            return create(**old | fields)  # it raises if the planes no longer fit
        dense = create(**unpadded)
        if "stride" in fields or self == self.ascontiguous():
            return dense
        if (len(dense.storage_shape), dense.dtype.bits) == (len(self.storage_shape), self.dtype.bits):
            padded = create(**old | fields)
            if self._strided.may_overlap or not padded._strided.may_overlap:
                return padded
        if self.is_contiguous:
            return dense
        raise ArgumentError(f"the strides of {self} do not apply to {dense}. Pass stride= too.")

    def __repr__(self) -> str:
        return f"TensorInfo({', '.join(notes(self))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce("TensorInfo", **stored_fields(self))


def _fill(
    info: TensorInfo, storage: Shape, dtype: DType, stride: Shape | None, metadata: Metadata | None
) -> None:
    strided = StridedShape(storage, dtype, stride)
    object.__setattr__(info, "shape", metadata.format.shape if metadata and metadata.format else storage)
    object.__setattr__(info, "dtype", dtype)
    object.__setattr__(info, "stride", strided.stride)
    object.__setattr__(info, "_metadata", metadata)
    object.__setattr__(info, "_strided", strided)


def described(storage: Shape, dtype: DType, stride: Shape | None, metadata: Metadata | None) -> TensorInfo:
    """From parts that are known to agree."""
    info = object.__new__(TensorInfo)
    _fill(info, storage, dtype, stride, metadata)
    return info


def info_of(view: View) -> TensorInfo:
    """Of a plain View, whose shape is its storage's. One in an encoding is described as if dense."""
    stride = None if view.dtype.bits < 8 else view.stride
    return view._info or described(view.shape, view.dtype, stride, view._metadata)


def _format_name(name: object, known: tuple[str, ...]) -> str:
    found = yuv.ALIASES.get(name.upper(), name.upper()) if isinstance(name, str) else None
    if found is None or found not in known:
        raise ArgumentError(f"the format must be one of {', '.join(known)}, not {name!r}")
    return found


@pickling.restorer("TensorInfo")
def create(
    shape: ShapeLike,
    dtype: DTypeLike,
    stride: ShapeLike | None = None,
    layout: str | None = None,
    format: str = "ND",
    quant: Quant | None = None,
    expand_dims: str | None = None,
    c0: int | None = None,
    planes: yuv.Planes | None = None,
) -> TensorInfo:
    """Every info that a user describes is checked here."""
    lengths, kind, name = integers(shape, "shape"), dtypes.dtype(dtype), _format_name(format, FORMATS)
    steps = None if stride is None else integers(stride, "stride") or None
    mask = checked_mask(expand_dims, lengths)
    labels = checked_layout(layout, len(lengths), mask)
    quant = None if quant is None else quants.fitted(quant, lengths, kind)
    form: Format | None = None
    if name != "ND":
        StridedShape(lengths, kind, None)  # checks the logical shape
    if planes is not None and name not in yuv.FORMATS:
        raise ArgumentError(f"planes are for YUV frames, not for {name}")
    if name in tiled.FORMATS:
        block = tiled.default_c0(kind) if c0 is None else integer(c0, "c0")
        form, labels = tiled.tile(name, lengths, labels, mask, block)
    elif c0 is not None:
        raise ArgumentError(f"c0 is for packed formats, not for {name}")
    elif name in yuv.FORMATS:
        if quant or mask or labels not in (None, "NCHW"):
            raise ArgumentError(f"{name} frames are NCHW, with no quantization and no expand_dims")
        pairs = planes and tuple((integer(start, "offset"), integer(step, "pitch")) for start, step in planes)
        form, labels = yuv.frames(name, lengths, kind, steps, pairs), "NCHW"
    storage = integers(form.storage_shape, "storage shape") if form else lengths
    return described(storage, kind, steps, make_metadata(labels or None, quant, form, mask))


def checked(info: object) -> TensorInfo:
    if not isinstance(info, TensorInfo):
        raise ArgumentError(f"expected a TensorInfo, got a {type_name(info)}")
    return info


def fields_of(info: TensorInfo) -> dict[str, Any]:
    """The arguments of `create`."""
    names = ("shape", "dtype", "stride", "layout", "format", "quant", "expand_dims", "c0", "planes")
    return {name: getattr(info, name) for name in names}


def stored_fields(info: TensorInfo) -> dict[str, Any]:
    fields = fields_of(info) | {"dtype": info.dtype.name}
    return {name: value for name, value in fields.items() if value not in (None, "ND")}


def mismatch(a: TensorInfo | View, b: TensorInfo | View, a_shape: Shape, b_shape: Shape) -> str | None:
    """What keeps one's stored elements from being copied to the other. The shapes are the logical ones."""
    if a_shape != b_shape or a.dtype is not b.dtype:
        return "shape" if a_shape != b_shape else "dtype"
    (a_layout, a_quant, a_format, _), (b_layout, b_quant, b_format, _) = (
        a._metadata or PLAIN,
        b._metadata or PLAIN,
    )
    if (a_format and a_format.name) != (b_format and b_format.name):
        return "format"
    if isinstance(a_format, tiled.Tiled) and isinstance(b_format, tiled.Tiled) and a_format != b_format:
        return "c0" if a_format.c0 != b_format.c0 else "layout"
    if _native.labels_conflict(a_layout, b_layout):
        return "layout"
    if a_quant and b_quant and (a_quant.axis, a_quant._tables) != (b_quant.axis, b_quant._tables):
        return "quantization"
    return None


def notes(info: TensorInfo) -> list[str]:
    """The parts of a repr."""
    parts = [f"shape={info.shape}", f"dtype={info.dtype}"]
    if info._metadata or not info.is_contiguous:
        quant = info.quant
        shown = {
            "stride": None if info.is_contiguous else info.stride,
            "layout": info.layout,
            "format": info._format and info.format,
            "c0": None if info.c0 == tiled.default_c0(info.dtype) else info.c0,
            "planes": info.planes,
            "expand_dims": info.expand_dims,
            "quant": quant
            and (f"axis {quant.axis}" if quant.axis is not None else (quant.scale, quant.zero_point)),
        }
        parts += [f"{name}={value}" for name, value in shown.items() if value is not None]
    return parts
