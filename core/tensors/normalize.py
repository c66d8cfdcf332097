"""Image normalization: cast, scale, shift and reorder in one pass. See native/convert/normalize.cpp."""

from __future__ import annotations

from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

import numpy as np

from tensorway.core import _native
from tensorway.core.copy.reasons import called
from tensorway.core.types.dtypes import DTypeLike
from tensorway.core.types.natives import IsTorch, Own, TensorLike, TorchTensor
from tensorway.core.types.shapes import flag

_WHY = called("normalize")
_Array = np.ndarray[Any, Any]
_Out = TypeVar("_Out", bound=TensorLike)


class _Options(TypedDict, total=False):
    scale: float
    layout: str
    dtype: DTypeLike
    reverse_channels: bool


@overload
def normalize(x: object, mean: object, std: object, *, out: _Out, **options: Unpack[_Options]) -> _Out: ...
@overload
def normalize(
    x: object, mean: object, std: object, *, returns: Literal["numpy"], **options: Unpack[_Options]
) -> _Array: ...
@overload
def normalize(
    x: object, mean: object, std: object, *, returns: Literal["torch"], **options: Unpack[_Options]
) -> TorchTensor: ...
@overload
def normalize(x: _Array, mean: object, std: object, **options: Unpack[_Options]) -> _Array: ...
@overload
def normalize(x: IsTorch, mean: object, std: object, **options: Unpack[_Options]) -> TorchTensor: ...
@overload
def normalize(x: Own, mean: object, std: object, **options: Unpack[_Options]) -> Own: ...
@overload
def normalize(
    x: object,
    mean: object,
    std: object,
    *,
    out: object = None,
    returns: str | None = None,
    **options: Unpack[_Options],
) -> Any: ...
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
    returns: str | None = None,
) -> Any:
    """(x * scale - mean) / std in one pass, as x's own kind of tensor, or written into `out`.

    mean, std: one number, or one for each channel, in the order of the result's channels.
    layout: the last axes of x and of the result; C is the channel. Axes in front are a batch.
    reverse_channels: as from BGR to RGB.
    out: any framework's tensor of the result's shape and of `dtype`, or a quantized Tensor.
    returns: the result's framework, if it is not to be that of x.
    """
    reverse = flag(reverse_channels, "reverse_channels")
    return _native.normalize(x, mean, std, scale, layout, dtype, reverse, out, returns, _WHY)
