"""TensorInfo: a description of a tensor that owns no memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from typing import Any

from tensorway.core import dtypes, packing, pickling, pixels, shapes, yuv
from tensorway.core import meaning as meanings
from tensorway.core import quant as quants
from tensorway.core._native import Layout, Trait, View
from tensorway.core.dtypes import DType, DTypeLike
from tensorway.core.errors import ArgumentError, type_name
from tensorway.core.meaning import PLAIN, Meaning
from tensorway.core.quant import Quant
from tensorway.core.regions import Form
from tensorway.core.shapes import Shape, ShapeLike, integer, integers

FORMATS = ("ND", *packing.FORMATS, *yuv.SUBSAMPLING)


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
    _meaning: Meaning | None
    _layout: Layout = field(compare=False)

    def __init__(self, other: TensorInfo) -> None:
        if not isinstance(other, TensorInfo):
            raise ArgumentError(
                f"TensorInfo() copies another TensorInfo, not a {type_name(other)}. "
                "Use TensorInfo.create_nd(shape, dtype)."
            )
        _fill(self, other.storage_shape, other.dtype, other.stride, other._meaning)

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
            raise ArgumentError(f"row_alignment is 1 or more, not {alignment}")
        pixel = channels * dtype.bits // 8
        pitch = -(-shape[2] * pixel // alignment) * alignment
        return create(shape, dtype, (shape[1] * pitch, pitch, pixel, dtype.bits // 8), "NHWC")

    @staticmethod
    def create_yuv(n: int, width: int, height: int, format: str, *, pitch: int | None = None) -> TensorInfo:
        """Frames of "YUV420SP" ("NV12"), "YUV422SP" or "YUV444SP". `pitch` is the bytes in a row of Y."""
        dense = create((n, 3, height, width), dtypes.uint8, format=_format(format, tuple(yuv.SUBSAMPLING)))
        if pitch is None:
            return dense
        pitch = integer(pitch, "pitch")
        return dense.replace(stride=(dense.storage_shape[1] * pitch, pitch, 1))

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
        name = _format(format, ("ND", *packing.FORMATS))
        return create(shape, dtype, None, layout, name, quant, expand_dims, c0)

    @staticmethod
    def merge_yuv(y_info: TensorInfo, uv_info: TensorInfo) -> TensorInfo:
        """The frames that split into a Y of [N, H, W] and a UV of [N, H/sv, W/sh, 2]."""
        y, uv = checked(y_info), checked(uv_info)
        if y.rank == 3 and y.stride and y.dtype is uv.dtype and y.format == uv.format == "ND":
            (n, height, width), (frame, pitch, item) = y.shape, y.stride
            for name, (down, across) in yuv.SUBSAMPLING.items():
                if uv.shape == (n, height / down, width / across, 2):
                    form = yuv.frames(name, (n, 3, height, width), y.dtype, y.stride)
                    wanted = form.chroma_steps(y.stride)[1]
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
    def _form(self) -> Form | None:
        return (self._meaning or PLAIN).form

    @property
    def layout(self) -> str | None:
        """One letter for each axis of `shape`."""
        return (self._meaning or PLAIN).layout

    @property
    def format(self) -> str:
        """ "ND" for plain strided memory."""
        return self._form.name if self._form else "ND"

    @property
    def quant(self) -> Quant | None:
        return (self._meaning or PLAIN).quant

    @property
    def expand_dims(self) -> str | None:
        """A mask with a 1 for each unit axis that is inserted before packing."""
        return (self._meaning or PLAIN).expand_dims

    @property
    def c0(self) -> int | None:
        """A packed format's block length."""
        return self._form.c0 if isinstance(self._form, packing.Packing) else None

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
        return self._form.storage_shape if self._form else self.shape

    @property
    def storage_size(self) -> int:
        """The number of elements in `storage_shape`."""
        return prod(self.storage_shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the values take, gaps and padding left out."""
        return -(-self._form.samples * self.dtype.bits // 8) if self._form else self._layout.nbytes

    @property
    def mem_size(self) -> int:
        """The bytes to allocate, trailing padding included."""
        span = self._layout.high - self._layout.low
        if not span or not self.stride:
            return span
        return max(span, *(n * abs(step) for n, step in zip(self.storage_shape, self.stride, strict=True)))

    @property
    def is_contiguous(self) -> bool:
        """Whether the storage is in row-major order without gaps."""
        pitched = isinstance(self._form, yuv.Frames) and self._form.samples != self.storage_size
        return not pitched and not self._layout.traits & Trait.NOT_DENSE

    def dim(self, label: str) -> int:
        """The length of the axis with that letter."""
        if not isinstance(label, str) or label.upper() not in tuple(self.layout or ""):
            raise ArgumentError(f"there is no axis {label!r}: the layout is {self.layout}")
        return self.shape[(self.layout or "").index(label.upper())]

    def astype(self, dtype: DTypeLike) -> TensorInfo:
        """Dense memory for the same values in that dtype. Quantization stays only if the dtype does."""
        new = dtypes.dtype(dtype)
        meaning = self._meaning and meanings.retyped(self._meaning, self.dtype, new)
        return described(
            meaning.form.storage_shape if meaning and meaning.form else self.shape, new, None, meaning
        )

    def ascontiguous(self) -> TensorInfo:
        return self.astype(self.dtype)

    def as_formular(self) -> TensorInfo:
        """The same bytes in the fewest axes: unit axes are dropped, and dense neighbours fused.

        A quantized axis stays apart. A packed or YUV info gives that of its storage.
        """
        old = self._meaning or PLAIN
        apart = old.quant.axis if old.quant else None
        if old.form:
            if apart is not None:
                meanings.require_strided(old, "as_formular with a quantized axis")
            old = Meaning(quant=old.quant)
        shape, stride = shapes.fewest_axes(self.storage_shape, self.stride, apart)
        return described(shape, self.dtype, stride, meanings.reshaped(old, self.storage_shape, shape))

    def clone(self) -> TensorInfo:
        return TensorInfo(self)

    def is_match(self, other: TensorInfo) -> bool:
        """Whether `copy_to` works between the two: the same shape, dtype and format, with any strides.

        Where both have labels, or both are quantized, those must agree too.
        """
        return mismatch(self, checked(other)) is None

    def replace(self, **fields: Any) -> TensorInfo:
        """An info with other shape, dtype, stride, layout, format, quant, expand_dims or c0.

        Padded strides are kept where they still apply. Dense memory stays dense.
        """
        old = fields_of(self)
        if unknown := fields.keys() - old.keys():
            raise ArgumentError(f"an info has no field {min(unknown)!r}. The fields are: {', '.join(old)}.")
        if self.c0 == packing.default_c0(self.dtype) or fields.get("format", self.format) != self.format:
            old["c0"] = None
        unpadded: dict[str, Any] = old | {"stride": None} | fields
        dense = create(**unpadded)
        if "stride" in fields or self == self.ascontiguous():
            return dense
        if (len(dense.storage_shape), dense.dtype.bits) == (len(self.storage_shape), self.dtype.bits):
            padded = create(**old | fields)
            if overlaps(self) or not overlaps(padded):
                return padded
        if self.is_contiguous:
            return dense
        raise ArgumentError(f"the strides of {self} do not apply to {dense}. Pass stride= too.")

    def __repr__(self) -> str:
        return f"TensorInfo({', '.join(notes(self))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce("TensorInfo", **stored_fields(self))


def _fill(
    info: TensorInfo, storage: Shape, dtype: DType, stride: Shape | None, meaning: Meaning | None
) -> None:
    layout = Layout(storage, dtype, stride)
    object.__setattr__(info, "shape", meaning.form.shape if meaning and meaning.form else storage)
    object.__setattr__(info, "dtype", dtype)
    object.__setattr__(info, "stride", layout.stride)
    object.__setattr__(info, "_meaning", meaning)
    object.__setattr__(info, "_layout", layout)


def described(storage: Shape, dtype: DType, stride: Shape | None, meaning: Meaning | None) -> TensorInfo:
    """From parts that are known to agree."""
    info = object.__new__(TensorInfo)
    _fill(info, storage, dtype, stride, meaning)
    return info


def info_of(view: View) -> TensorInfo:
    """Of a plain View, whose shape is its storage's. One in an encoding is described as if dense."""
    stride = None if view.dtype.bits < 8 else view.stride
    return view._info or described(view.shape, view.dtype, stride, view._meaning)


def _format(name: object, known: tuple[str, ...]) -> str:
    found = yuv.ALIASES.get(name.upper(), name.upper()) if isinstance(name, str) else None
    if found is None or found not in known:
        raise ArgumentError(f"the format is one of {', '.join(known)}, not {name!r}")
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
) -> TensorInfo:
    """Every info that a user describes is checked here."""
    lengths, kind, name = integers(shape, "shape"), dtypes.dtype(dtype), _format(format, FORMATS)
    steps = None if stride is None else integers(stride, "stride") or None
    mask = meanings.checked_mask(expand_dims, lengths)
    labels = meanings.checked_layout(layout, len(lengths), mask)
    quant = None if quant is None else quants.fitted(quant, lengths, kind)
    form: Form | None = None
    if name != "ND":
        Layout(lengths, kind, None)  # checks the logical shape
    if name in packing.FORMATS:
        block = packing.default_c0(kind) if c0 is None else integer(c0, "c0")
        form, labels = packing.pack(name, lengths, labels, mask, block)
    elif c0 is not None:
        raise ArgumentError(f"c0 is for packed formats, not for {name}")
    elif name in yuv.SUBSAMPLING:
        if quant or mask or labels not in (None, "NCHW"):
            raise ArgumentError(f"{name} frames are NCHW, with no quantization and no expand_dims")
        form, labels = yuv.frames(name, lengths, kind, steps), "NCHW"
    storage = integers(form.storage_shape, "storage shape") if form else lengths
    return described(storage, kind, steps, meanings.meaning(labels or None, quant, form, mask))


def checked(info: object) -> TensorInfo:
    if not isinstance(info, TensorInfo):
        raise ArgumentError(f"expected a TensorInfo, got a {type_name(info)}")
    return info


def overlaps(info: TensorInfo) -> bool:
    """False only if no two elements share a byte."""
    return shapes.may_overlap(info.storage_shape, info.stride, info.dtype)


def fields_of(info: TensorInfo) -> dict[str, Any]:
    """The arguments of `create`."""
    names = ("shape", "dtype", "stride", "layout", "format", "quant", "expand_dims", "c0")
    return {name: getattr(info, name) for name in names}


def stored_fields(info: TensorInfo) -> dict[str, Any]:
    fields = fields_of(info) | {"dtype": info.dtype.name}
    return {name: value for name, value in fields.items() if value not in (None, "ND")}


def mismatch(a: TensorInfo, b: TensorInfo) -> str | None:
    """What keeps one's stored elements from being copied to the other."""
    for name in ("shape", "dtype", "format", "c0"):
        if getattr(a, name) != getattr(b, name):
            return name
    if shapes.labels_conflict(a.layout, b.layout) or (a.c0 and a._form != b._form):
        return "layout"
    if a.quant and b.quant and (a.quant.axis, a.quant._tables) != (b.quant.axis, b.quant._tables):
        return "quantization"
    return None


def notes(info: TensorInfo) -> list[str]:
    """The parts of a repr."""
    parts = [f"shape={info.shape}", f"dtype={info.dtype}"]
    if info._meaning or not info.is_contiguous:
        quant = info.quant
        shown = {
            "stride": None if info.is_contiguous else info.stride,
            "layout": info.layout,
            "format": info._form and info.format,
            "c0": None if info.c0 == packing.default_c0(info.dtype) else info.c0,
            "expand_dims": info.expand_dims,
            "quant": quant
            and (f"axis {quant.axis}" if quant.axis is not None else (quant.scale, quant.zero_point)),
        }
        parts += [f"{name}={value}" for name, value in shown.items() if value is not None]
    return parts
