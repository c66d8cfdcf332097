"""Checks that a wheel with the cuda extra has all that it takes to compile the GPU's kernel."""

import tensorway as tw
from tensorway.adapters.cuda.compiler import Variant, compiled

assert compiled(Variant(tw.uint8.onnx, tw.float32.onnx, 0, 1, 0, 0, 3, 4), 90).startswith(b"\x7fELF")
print("The kernel compiles.")
