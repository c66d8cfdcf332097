"""Checks an install that has no extras."""

from importlib.util import find_spec

import numpy as np

import tensorway as tw

assert not find_spec("torch")
assert not find_spec("onnxruntime")

array = np.arange(6.0)
tw.as_tensor(array).reshape((2, 3)).numpy()[1, 0] = 300
assert tw.cast(array, "int8").tolist() == [0, 1, 2, 127, 4, 5]

for target in ("torch", "ort"):
    message = ""
    try:
        tw.convert(array, target)
    except tw.MissingFrameworkError as error:
        message = str(error)
    assert f"tensorway[{target}]" in message
print("The NumPy-only install works.")
