"""tw.convert between NumPy and JAX, OpenVINO and Arrow, beside the fastest of each one's own spellings."""

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from timing import nanoseconds, print_machine, table

import tensorway as tw

CASES = {
    "numpy → jax": ("a", "jax", ["jnp.asarray(a)", "jnp.from_dlpack(a)"]),
    "jax → numpy": ("j", "numpy", ["np.asarray(j)", "np.from_dlpack(j)"]),
    "numpy → openvino": ("a", "openvino", ["Tensor(a, shared_memory=True)"]),
    "openvino → numpy": ("o", "numpy", ["o.data"]),
    "numpy → arrow, rank 1": ("flat", "arrow", ["pa.array(flat)"]),
    "arrow → numpy, rank 1": ("column", "numpy", ["column.to_numpy()"]),
    "numpy → arrow, rank 2": ("a", "arrow", ["pa.FixedShapeTensorArray.from_numpy_ndarray(a)"]),
    "arrow → numpy, rank 2": ("rows", "numpy", ["rows.to_numpy_ndarray()"]),
}


def main():
    print_machine()
    a = tw.zeros((16, 16)).numpy()  # aligned, so that JAX can share it
    tensor = type(tw.convert(a, "openvino"))  # tensorway imports OpenVINO with its telemetry off
    names = {"tw": tw, "np": np, "jnp": jnp, "pa": pa, "Tensor": tensor, "a": a, "flat": a.ravel()}
    names |= {"j": jnp.ones((16, 16)), "o": tensor(a), "column": pa.array(a.ravel())}
    names["rows"] = pa.FixedShapeTensorArray.from_numpy_ndarray(a)
    rows = []
    for label, (value, target, peers) in CASES.items():
        ours = f"tw.convert({value}, {target!r})"
        time = nanoseconds([ours, *peers], names)
        fastest = min(peers, key=time.get)
        rows.append([label, f"{time[ours] / 1000:.1f}", f"{time[ours] / time[fastest]:.2f}×", f"`{fastest}`"])
    table(["direction", "µs", "over the fastest", "the fastest"], rows)


if __name__ == "__main__":
    main()
