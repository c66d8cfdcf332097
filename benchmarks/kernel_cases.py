"""The work that benchmarks/kernel.py times, and each peer's best spellings of it. All give new memory."""

from dataclasses import dataclass
from functools import partial

import cv2
import ml_dtypes
import numpy as np
import torch

import tensorway as tw

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MODULES = {"np": np, "torch": torch, "cv2": cv2, "tw": tw, "ml_dtypes": ml_dtypes}


@dataclass
class Case:
    ours: str
    peers: dict
    names: dict
    source_bytes: int


def case(a, ours, peers, **names):
    """`a` is the input in NumPy, and `t` the same in PyTorch."""
    return Case(ours, peers, MODULES | {"a": a, "t": tw.convert(a, "torch")} | names, a.nbytes)


def check(case):
    """Every peer must do the same work."""

    def values(code):
        result = eval(code, case.names)
        result = result.int_repr() if getattr(result, "is_quantized", False) else result
        return tw.convert(result, "numpy").reshape(-1)

    ours = values(case.ours)
    for name, code in case.peers.items():
        theirs = values(code)
        assert theirs.dtype == ours.dtype, name
        # Some quantize by multiplying with the inverse, which moves a tie.
        slack = 1 if ours.dtype == np.int8 else 1e-5
        assert np.abs(ours.astype(np.float32) - theirs.astype(np.float32)).max() <= slack, name


def floats(shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def normalize(shape, composed=True):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    gain = (1 / 255 / np.array(STD)).astype(np.float32)[:, None, None]
    bias = (-np.array(MEAN) / STD).astype(np.float32)[:, None, None]
    planes = (3, *shape[:2])

    def numpy_way():
        out = np.multiply(image.transpose(2, 0, 1), gain, order="C")
        out += bias
        return out

    def opencv_way():
        out = np.empty(planes, np.float32)
        for plane, source, a, b in zip(out, cv2.split(image), gains, biases, strict=True):
            cv2.addWeighted(source, a, source, 0, b, plane, cv2.CV_32F)
        return out

    gains, biases = gain.ravel().tolist(), bias.ravel().tolist()
    blob = cv2.dnn.Image2BlobParams()
    blob.scalefactor, blob.mean, blob.size = gains, [255 * each for each in MEAN], shape[1::-1]
    peers = {
        "NumPy": "numpy_way()",
        "PyTorch": "t.permute(2, 0, 1).float(memory_format=torch.contiguous_format).mul_(g).add_(b)",
        "OpenCV dnn": "cv2.dnn.blobFromImageWithParams(a, blob)",
        "OpenCV": "opencv_way()",
    }
    if not composed:
        del peers["OpenCV"]
    names = {"numpy_way": numpy_way, "opencv_way": opencv_way, "blob": blob, "MEAN": MEAN, "STD": STD}
    tensors = {"g": torch.from_numpy(gain), "b": torch.from_numpy(bias)}
    return case(image, "tw.normalize(a, MEAN, STD, scale=1 / 255)", peers, **names, **tensors)


def permutation(layout, shape):
    before, after = layout.split("->")
    order = tuple(map(before.index, after))
    peers = {
        "NumPy": f"a.transpose({order}).copy()",
        "PyTorch": f"t.permute({order}).contiguous()",
        "OpenCV": "cv2.transpose(a)" if len(shape) == 2 else f"cv2.transposeND(a, {order})",
    }
    return case(floats(shape), f"tw.convert(a, 'numpy', layout={layout!r})", peers)


def cast(source, target, size):
    kind = tw.dtype(target).numpy
    numpy_name = "NumPy" if {source, target} <= {"float16", "float32"} else "ml_dtypes"
    peers = {numpy_name: "a.astype(kind)", "PyTorch": "t.to(torch_kind)"}
    names = {"kind": kind, "torch_kind": getattr(torch, target)}
    return case(floats(size, tw.dtype(source).numpy), f"tw.cast(a, {target!r})", peers, **names)


def quantize(size):
    a = floats(size)
    peers = {
        "NumPy": "np.clip(np.rint(a / np.float32(0.03)) + 3, -128, 127).astype(np.int8)",
        "PyTorch": "torch.quantize_per_tensor(t, 0.03, 3, torch.qint8)",
        "OpenCV": "cv2.addWeighted(row, 1 / 0.03, row, 0, 3, None, cv2.CV_8S)",
    }
    names = {"x": tw.as_tensor(a), "quant": tw.Quant(0.03, 3), "row": a.reshape(1, -1)}
    return case(a, "x.astype('int8', quant=quant)", peers, **names)


def dequantize(size):
    x = tw.as_tensor(floats(size)).astype("int8", quant=tw.Quant(0.03, 3))
    q = torch._make_per_tensor_quantized_tensor(x.torch(), 0.03, 3)
    peers = {
        "NumPy": "np.subtract(a, 3, dtype=np.float32).__imul__(0.03)",
        "PyTorch": "q.dequantize()",
        "OpenCV": "cv2.addWeighted(row, 0.03, row, 0, -0.09, None, cv2.CV_32F)",
    }
    return case(x.numpy(), "x.astype('float32')", peers, x=x, q=q, row=x.numpy().reshape(1, -1))


def packing(name, unpacks, shape):
    x = tw.as_tensor(floats(shape, np.float16))
    if name == "NC1HWC0":
        split, order = (shape[0], shape[1] // 16, 16, *shape[2:]), (0, 1, 3, 4, 2)
    else:
        split, order = (shape[0], -(-shape[1] // 16), 16), (1, 0, 2)
    if unpacks:
        x, name = x.to_format(name), "ND"
        split, order = tuple(split[axis] for axis in order), tuple(np.argsort(order).tolist())
    a = x.numpy()
    peers = {
        "NumPy": f"a.reshape({split}).transpose({order}).copy()",
        "PyTorch": f"t.view({split}).permute({order}).clone(memory_format=torch.contiguous_format)",
    }
    return case(a, f"x.to_format({name!r})", peers, x=x)


LARGE = 1 << 24
# † leaves out the peer that is composed by hand from OpenCV's split and addWeighted.
# Name, target, maker, a large size, and one of 64 elements or the nearest that the work allows.
CASES = [
    ("normalize 640×640", 0.33, normalize, (640, 640, 3), (3, 7, 3)),
    ("normalize 1080p", 0.33, normalize, (1080, 1920, 3), (3, 7, 3)),
    ("normalize 640×640 †", 0.33, partial(normalize, composed=False), (640, 640, 3), (3, 7, 3)),
    ("normalize 1080p †", 0.33, partial(normalize, composed=False), (1080, 1920, 3), (3, 7, 3)),
    ("transpose 4096²", 0.6, partial(permutation, "HW->WH"), (4096, 4096), (8, 8)),
    ("NCHW → NHWC", 0.5, partial(permutation, "NCHW->NHWC"), (8, 64, 112, 112), (1, 4, 4, 4)),
    ("NHWC → NCHW", 0.5, partial(permutation, "NHWC->NCHW"), (8, 112, 112, 64), (1, 4, 4, 4)),
    ("float32 → float16", 1.1, partial(cast, "float32", "float16"), LARGE, 64),
    ("float16 → float32", 1.1, partial(cast, "float16", "float32"), LARGE, 64),
    ("float32 → bfloat16", 1.1, partial(cast, "float32", "bfloat16"), LARGE, 64),
    ("bfloat16 → float32", 1.1, partial(cast, "bfloat16", "float32"), LARGE, 64),
    ("float32 → float8_e4m3fn", 0.6, partial(cast, "float32", "float8_e4m3fn"), LARGE, 64),
    ("float32 → float8_e5m2", 0.6, partial(cast, "float32", "float8_e5m2"), LARGE, 64),
    ("quantize to int8", 1.0, quantize, LARGE, 64),
    ("dequantize int8", 1.0, dequantize, LARGE, 64),
    ("pack NC1HWC0", 0.5, partial(packing, "NC1HWC0", False), (8, 64, 112, 112), (1, 16, 2, 2)),
    ("unpack NC1HWC0", 0.5, partial(packing, "NC1HWC0", True), (8, 64, 112, 112), (1, 16, 2, 2)),
    ("pack FRACTAL_NZ", 0.5, partial(packing, "FRACTAL_NZ", False), (4096, 4096), (16, 16)),
    ("unpack FRACTAL_NZ", 0.5, partial(packing, "FRACTAL_NZ", True), (4096, 4096), (16, 16)),
]
