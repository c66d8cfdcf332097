"""Proves the plugin, once it is installed: python examples/plugin/check.py"""

import json
import sys
import tempfile
from pathlib import Path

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

with tempfile.TemporaryDirectory() as folder:
    weights, bias = np.float32([[1, 0], [0, 1], [2, 2]]), np.float32([10, 20])
    path = Path(folder, "dense.minibuf")
    path.write_text(json.dumps({"weights": weights.tolist(), "bias": bias.tolist()}))
    print(tw.Model(path))
    cases = [({"x": x}, {"y": x @ weights + bias}) for x in (array, -array, array[:1])]
    tw.testing.check_runtime("minibuf", path, cases)
print(f"minibuf's runtime passes all {len(tw.testing.RUNTIME_CHECKS)} checks.")
print(f"minibuf passes all {len(tw.testing.CHECKS)} checks.")
