"""Image normalization: cast, scale, shift and reorder in one pass. See native/convert/normalize.cpp."""

from __future__ import annotations

from typing import Any

from tensorway.core import _native
from tensorway.core.copy.reasons import called
from tensorway.core.types.dtypes import DTypeLike
from tensorway.core.types.shapes import flag

_WHY = called("normalize")


def normalize(
    x: object,
    mean: object,
    std: object,
    *,
    scale: float = 1.0,
    layout: str = "HWC->CHW",
    dtype: DTypeLike = "float32",
    reverse_channels: bool = False,
    out: object = None,
) -> Any:
    """(x * scale - mean) / std in one pass, as x's own kind of tensor, or written into `out`.

    mean, std: one number, or one for each channel, in the order of the result's channels.
    layout: the last axes of x and of the result; C is the channel. Axes in front are a batch.
    reverse_channels: as from BGR to RGB.
    out: any framework's tensor of the result's shape and of `dtype`, or a quantized Tensor.
    """
    reverse = flag(reverse_channels, "reverse_channels")
    return _native.normalize(x, mean, std, scale, layout, dtype, reverse, out, _WHY)
