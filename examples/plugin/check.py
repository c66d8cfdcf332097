"""Proves the plugin, once it is installed: python examples/plugin/check.py"""

import sys

import numpy as np

import tensorway as tw

assert "minibuf" not in sys.modules
array = np.arange(6, dtype=np.float32).reshape(2, 3)
buffer = tw.convert(array, "minibuf")
array[0, 0] = 7
assert buffer.flat() == [7, 1, 2, 3, 4, 5]
assert tw.cast(buffer, "int8").flat() == [7, 1, 2, 3, 4, 5]
print(tw.explain(array.T, "minibuf"))

tw.testing.check_backend("minibuf", read=lambda value: np.reshape(value.flat(), value.shape))
print(f"minibuf passes all {len(tw.testing.CHECKS)} checks.")
