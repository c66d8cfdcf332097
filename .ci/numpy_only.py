"""Checks an install that has no extras."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import tensorway as tw

assert not find_spec("torch")
assert not find_spec("onnxruntime")
assert not find_spec("cuda")
assert "Redistributions in binary form" in (Path(tw.__file__).parent / "core/NOTICES.txt").read_text()

array = np.arange(6.0)
tw.as_tensor(array).reshape((2, 3)).numpy()[1, 0] = 300
assert tw.cast(array, "int8").tolist() == [0, 1, 2, 127, 4, 5]

for target in ("torch", "ort", "jax", "cupy", "openvino", "arrow"):
    message = ""
    try:
        tw.convert(array, target)
    except tw.MissingFrameworkError as error:
        message = str(error)
    assert f"tensorway[{target}]" in message

np.save("x.npy", array)
command = [Path(sys.executable).with_name("tensorway"), "convert", "x.npy"]
subprocess.run([*command, "x.npz", "--dtype", "float16"], check=True)
assert np.load("x.npz")["x"].dtype == np.float16
assert tw.compare("x.npy", "x.npz", check_dtype=False).ok
assert (
    "tensorway[safetensors]"
    in subprocess.run([*command, "x.safetensors"], capture_output=True, text=True).stderr
)
print("The NumPy-only install works.")
