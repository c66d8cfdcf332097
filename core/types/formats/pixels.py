"""Pixel formats for `TensorInfo.create_image`: a number of channels and a dtype."""

from tensorway.core.errors import ArgumentError
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType

_SAMPLES = {
    f"{dtype.name[0].upper().replace('I', 'S')}{dtype.bits}": dtype
    for dtype in dtypes.ALL
    if dtype in dtypes.NUMPY_OWN and dtype in dtypes.INTEGERS | dtypes.FLOATS
}
_ORDERS = ("RGB", "BGR", "RGBA", "BGRA")

_FORMATS = {name: (1, dtype) for name, dtype in _SAMPLES.items()} | {
    order + suffix: (len(order), dtype)
    for order in _ORDERS
    for name, dtype in _SAMPLES.items()
    for suffix in (name, name.removeprefix("U"))
}


def channels_and_dtype(pixel_format: object) -> tuple[int, DType]:
    if not isinstance(pixel_format, str) or pixel_format.upper() not in _FORMATS:
        raise ArgumentError(
            f"unknown pixel format {pixel_format!r}. One channel is one of {', '.join(_SAMPLES)}. For more, "
            f"put one of {', '.join(_ORDERS)} in front, as in 'RGB8' or 'RGBAf32'. For YUV, use create_yuv."
        )
    return _FORMATS[pixel_format.upper()]
