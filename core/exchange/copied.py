"""What a backend gives for a value whose memory cannot be viewed as it lies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorway.core import _native
from tensorway.core._native import StridedShape, Trait, View
from tensorway.core.copy.reasons import Reason
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape

Fill = Callable[[np.ndarray[Any, Any]], object]


class Copied(NamedTuple):
    """A copy of a value, which tensorway reports like one of its own."""

    reason: Reason
    tensor: View
    fill: Fill | None = None
    """If given, the tensor holds nothing until this has written the elements. `explain` never calls it."""


def gathered(reason: Reason, shape: Shape, dtype: DType, fill: Fill, stride: Shape | None = None) -> Copied:
    """For elements that no strides describe, such as chunks or single bits. `fill` gets a dense array.

    stride: that of another order without gaps, which is quicker to fill. It is used if the target takes it.
    """
    encoding = Trait.UNPACKED if dtype.bits < 8 else 0
    return Copied(reason, _native.allocate(StridedShape(shape, dtype, stride, encoding)), fill)
