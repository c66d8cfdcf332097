"""The ways in which each of the first three frameworks can lay a tensor out."""

import numpy as np
import torch

from support.frameworks import COMPLEX, np_dtype

SHAPE = (4, 6)


def read_only(array):
    array.flags.writeable = False
    return array


def placed(array, offset=0):
    """A copy that starts this many bytes after a multiple of 64."""
    raw = np.empty(array.nbytes + 128, np.uint8)
    result = np.ndarray(array.shape, array.dtype, raw, -raw.ctypes.data % 64 + offset)
    result[...] = array
    return result


def unaligned(array):
    result = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def field(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("tag", np.uint8)])
    records["value"] = array
    return records["value"]


def big_endian(array):
    parts = 2 if array.dtype.name in COMPLEX else 1
    swapped = array.view(f"u{array.itemsize // parts}").byteswap()
    return swapped.view(array.dtype.newbyteorder(">"))


# For each layout: how to make it from a dense value, and the targets that must get a copy.
NUMPY = {
    "dense": (lambda x: x, ""),
    "offset": (lambda x: x[1:], ""),
    "transposed": (lambda x: x.T, "ort"),
    "gapped": (lambda x: x[:, ::3], "ort"),
    "reversed": (lambda x: x[::-1], "torch ort"),
    "reversed unit axis": (lambda x: x[:1][::-1], ""),
    "broadcast": (lambda x: np.ndarray(SHAPE, x.dtype, x.view("u1"), strides=(0, x.itemsize)), "ort"),
    "0-d": (lambda x: x[1, 1, ...], ""),
    "empty": (lambda x: x[:0], ""),
    "empty reversed": (lambda x: x[::-1, ::-1][:0], ""),
    "read-only": (read_only, "torch ort"),
    "unaligned": (unaligned, "torch ort"),
    "big-endian": (big_endian, "numpy torch ort"),
    "field": (field, "torch ort"),
}
TORCH = {
    **{name: NUMPY[name] for name in ("dense", "offset", "transposed", "gapped", "empty")},
    "broadcast": (lambda x: x[:1].expand(4, -1), "ort"),
    "0-d": (lambda x: x[1, 1], ""),
    "grad": (lambda x: x.requires_grad_(), ""),
    "parameter": (torch.nn.Parameter, ""),
    "conjugate": (torch.conj, "numpy torch ort"),
    "negative": (torch._neg_view, "numpy torch ort"),
    "negative conjugate": (lambda x: torch._neg_view(x.conj()), "numpy torch ort"),
}
ORT = {name: (lambda x: x, "") for name in ("dense", "0-d", "empty")}
LAYOUTS = {"numpy": NUMPY, "torch": TORCH, "ort": ORT}
ORT_SHAPES = {"dense": SHAPE, "0-d": (), "empty": (0, 6)}

DIFFERENTIABLE = ["float16", "bfloat16", "float32", "float64", *COMPLEX]


def exists(layout, name):
    if layout in ("unaligned", "big-endian"):
        return np_dtype(name).itemsize > 1
    if layout in ("grad", "parameter"):
        return name in DIFFERENTIABLE
    if layout == "negative":
        return name in [*DIFFERENTIABLE, "uint8", "int8", "int16", "int32", "int64"]
    return "conjugate" not in layout or name in COMPLEX
