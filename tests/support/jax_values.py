"""Makes and reads JAX's arrays by JAX's own means."""

import jax
import jax.experimental
import numpy as np

TYPE = jax.Array
WIDE = ["int64", "uint64", "float64", "complex128"]
SUB_BYTE = ["int4", "uint4", "int2", "uint2", "float4_e2m1fn"]
DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32)),
    *("float16", "bfloat16", "float32", "complex64"),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
    *WIDE,
    *SUB_BYTE,
]

x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
"""A context manager that switches 64-bit mode for this thread. JAX 0.7.0 has the second spelling."""


def make(array):
    """A dense array on the CPU, on memory of its own. It keeps a 64-bit dtype in either mode."""
    with x64(True):
        value = jax.device_put(np.array(array, order="C"), jax.devices("cpu")[0])
        # device_put shares a NumPy array that happens to be aligned.
        return (value if array.dtype.name in SUB_BYTE else value.copy()).block_until_ready()


def read(value):
    return np.array(value)


def address(value):
    return value.unsafe_buffer_pointer()
