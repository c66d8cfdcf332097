"""tw.convert beside each framework's own spellings, in all six directions."""

from statistics import geometric_mean

import numpy as np
import torch
import tvm_ffi
from onnxruntime import OrtValue
from timing import nanoseconds, print_machine, table
from torch.utils.dlpack import to_dlpack

import tensorway as tw

VARIABLES = {"numpy": "a", "torch": "t", "ort": "o"}
FROM_DLPACK = {"numpy": "np.from_dlpack", "torch": "torch.from_dlpack", "ort": "OrtValue.from_dlpack"}
# Every public spelling that we know of. from_dlpack competes for the title too.
UNCHECKED = {
    ("numpy", "torch"): ["torch.from_numpy(a)"],
    ("torch", "numpy"): ["t.numpy()"],
    ("numpy", "ort"): [
        "OrtValue.ortvalue_from_numpy(a)",
        "OrtValue.ortvalue_from_numpy_with_onnx_type(a, 1)",
    ],
    ("ort", "numpy"): ["o.numpy()"],
    ("torch", "ort"): [
        "OrtValue.from_dlpack(to_dlpack(t))",
        "OrtValue.from_dlpack(t.numpy())",
        "OrtValue.ortvalue_from_numpy(t.numpy())",
    ],
    ("ort", "torch"): ["torch.from_numpy(o.numpy())", "torch.from_dlpack(o.__dlpack__())"],
}


def values(shape):
    return {
        "a": np.ones(shape, np.float32),
        "t": torch.ones(shape),
        "o": OrtValue.ortvalue_from_shape_and_type(shape, np.float32),
    }


def main():
    print_machine()
    large = {f"large_{name}": value for name, value in values((4096, 4096)).items()}
    modules = {"np": np, "torch": torch, "tw": tw, "tvm_ffi": tvm_ffi}
    names = {"OrtValue": OrtValue, "to_dlpack": to_dlpack, **modules, **values((2, 3)), **large}

    rows, ratios = [], []
    for (source, target), unchecked in UNCHECKED.items():
        x = VARIABLES[source]
        ours, ours_large = f"tw.convert({x}, {target!r})", f"tw.convert(large_{x}, {target!r})"
        dlpack = f"{FROM_DLPACK[target]}({x})"
        time = nanoseconds([ours, ours_large, dlpack, *unchecked], names)
        fastest = min([dlpack, *unchecked], key=time.get)
        ratios.append([time[ours] / time[dlpack], time[ours] / time[fastest], time[ours_large] / time[ours]])
        shown = [f"{ratio:.2f}×" for ratio in ratios[-1]]
        rows.append([f"{source} → {target}", f"{time[ours]:.0f}", *shown, f"`{fastest}`"])
    means = [f"**{geometric_mean(column):.2f}×**" for column in zip(*ratios, strict=True)]
    header = ["direction", "ns", "over `from_dlpack`", "over the fastest", "64 MiB over 24 B", "the fastest"]
    table(header, [*rows, ["geometric mean", "", *means, ""]])

    # The first hand-off of a PyTorch storage also pins it. Making the tensor is timed too, and taken off.
    rows, fresh = [], "torch.empty(6)"
    for target in ("numpy", "ort"):
        codes = [f"tw.convert(t, {target!r})", f"{FROM_DLPACK[target]}(t)", *UNCHECKED["torch", target]]
        time = nanoseconds([f"t = {fresh}; {code}" for code in ("pass", *codes)], names)
        base, ours, dlpack, *unchecked = time.values()
        ratios = [f"{(ours - base) / (peer - base):.2f}×" for peer in (dlpack, min(unchecked))]
        rows.append([f"a new torch tensor → {target}", f"{ours - base:.0f}", *ratios])
    table(header[:4], rows)

    rows = []
    for source, x in VARIABLES.items():
        ours, theirs = f"tw.as_tensor({x})", f"tvm_ffi.from_dlpack({x})"
        time = nanoseconds([ours, theirs], names)
        rows.append([source, f"{time[ours]:.0f}", f"{time[theirs]:.0f}", f"{time[ours] / time[theirs]:.2f}×"])
    table(["source", "`tw.as_tensor`, ns", "`tvm_ffi.from_dlpack`, ns", "ratio"], rows)


if __name__ == "__main__":
    main()
