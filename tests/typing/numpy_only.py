"""The same, where no framework but NumPy is installed. `.ci/run` checks it there too."""

from typing import Any, assert_type

import numpy as np

import tensorway as tw

Array = np.ndarray[Any, Any]


def hand_offs(array: np.ndarray[tuple[int], np.dtype[np.uint8]], ours: tw.Tensor) -> None:
    assert_type(tw.convert(ours, "numpy"), Array)
    assert_type(tw.convert(array, "tensorway"), tw.Tensor)
    assert_type(tw.convert(array, like=ours), tw.Tensor)
    assert_type(tw.cast(array, "float16"), Array)
    assert_type(tw.cast(ours, "float16"), tw.Tensor)
    assert_type(tw.normalize(array, 0, 1), Array)
    assert_type(tw.backend_of(array), tw.Backend[Any] | None)
    tw.convert(array, "numpy", copy="yes")  # type: ignore[call-overload]
