"""The work that benchmarks/kernel.py times, and each peer's best spellings of it."""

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
class Spellings:
    ours: str
    peers: dict


@dataclass
class Case:
    new: Spellings
    """Expressions that give new memory."""
    into: Spellings
    """Expressions that write into `out`."""
    names: dict


def case(a, out, new, into, **names):
    """`a` is the input and `out` the caller's buffer, in NumPy. `t` and `o` are the same in PyTorch."""
    tensors = {"a": a, "out": out, "t": tw.convert(a, "torch"), "o": tw.convert(out, "torch", copy=False)}
    return Case(Spellings(*new), Spellings(*into), MODULES | tensors | {"x": tw.as_tensor(a)} | names)


def buffer(shape, dtype=np.float32):
    """An array 16 bytes past a cache line, where np.empty puts a large one unless it reuses freed memory."""
    memory = np.empty(np.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, (16 - memory.ctypes.data) % 64)


def check(case):
    """Every spelling must give the same values."""
    out = case.names["out"]

    def given(code):
        result = eval(code, case.names)
        result = result.int_repr() if getattr(result, "is_quantized", False) else result
        return tw.convert(result, "numpy").reshape(-1)

    def written(code):
        out.view(np.uint8).fill(0x55)
        eval(code, case.names)
        return out.reshape(-1)

    ours = given(case.new.ours)
    assert written(case.into.ours).tobytes() == ours.tobytes()
    # Some quantize by multiplying with the inverse, which moves a tie.
    slack = 1 if ours.dtype == np.int8 else 1e-5
    for values, spellings in ((given, case.new), (written, case.into)):
        for code in spellings.peers.values():
            theirs = values(code)
            assert theirs.dtype == ours.dtype, code
            assert np.abs(ours.astype(np.float32) - theirs.astype(np.float32)).max() <= slack, code


def floats(shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def normalize(shape, composed=True):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    gain = (1 / 255 / np.array(STD)).astype(np.float32)[:, None, None]
    bias = (-np.array(MEAN) / STD).astype(np.float32)[:, None, None]
    gains, biases = gain.ravel().tolist(), bias.ravel().tolist()
    planes = (3, *shape[:2])

    def numpy_way(out=None):
        out = np.multiply(image.transpose(2, 0, 1), gain, out, order="C")
        out += bias
        return out

    def opencv_way(out, channels=None):
        for plane, source, a, b in zip(out, cv2.split(image, channels), gains, biases, strict=True):
            cv2.addWeighted(source, a, source, 0, b, plane, cv2.CV_32F)
        return out

    blob = cv2.dnn.Image2BlobParams()
    blob.scalefactor, blob.mean, blob.size = gains, [255 * each for each in MEAN], shape[1::-1]
    new = {
        "NumPy": "numpy_way()",
        "PyTorch": "t.permute(2, 0, 1).float(memory_format=torch.contiguous_format).mul_(g).add_(b)",
        "OpenCV dnn": "cv2.dnn.blobFromImageWithParams(a, blob)",
        "OpenCV": f"opencv_way(np.empty({planes}, np.float32))",
    }
    into = {
        "NumPy": "numpy_way(out)",
        "PyTorch": "o.copy_(t.permute(2, 0, 1)).mul_(g).add_(b)",
        "OpenCV dnn": "cv2.dnn.blobFromImageWithParams(a, out[None], blob)",
        "OpenCV": "opencv_way(out, channels)",
    }
    if not composed:
        del new["OpenCV"], into["OpenCV"]
    names = {"numpy_way": numpy_way, "opencv_way": opencv_way, "blob": blob, "MEAN": MEAN, "STD": STD}
    names |= {"g": torch.from_numpy(gain), "b": torch.from_numpy(bias), "channels": cv2.split(image)}
    ours = "tw.normalize(a, MEAN, STD, scale=1 / 255{})"
    return case(image, buffer(planes), (ours.format(""), new), (ours.format(", out=out"), into), **names)


def permutation(layout, shape):
    before, after = layout.split("->")
    order = tuple(map(before.index, after))
    opencv = "cv2.transpose(a, {})" if len(shape) == 2 else f"cv2.transposeND(a, {order}, {{}})"
    new = {
        "NumPy": f"a.transpose({order}).copy()",
        "PyTorch": f"t.permute({order}).contiguous()",
        "OpenCV": opencv.format(None),
    }
    into = {
        "NumPy": f"np.copyto(out, a.transpose({order}))",
        "PyTorch": f"o.copy_(t.permute({order}))",
        "OpenCV": opencv.format("out"),
    }
    a = floats(shape)
    return case(
        a,
        buffer(a.transpose(order).shape),
        (f"tw.convert(a, 'numpy', layout={layout!r})", new),
        (f"tw.as_tensor(a.transpose({order})).copy_to(out)", into),
    )


def cast(source, target, size):
    kind = tw.dtype(target).numpy
    numpy_name = "NumPy" if {source, target} <= {"float16", "float32"} else "ml_dtypes"
    return case(
        floats(size, tw.dtype(source).numpy),
        buffer(size, kind),
        (f"tw.cast(a, {target!r})", {numpy_name: "a.astype(out.dtype)", "PyTorch": "t.to(o.dtype)"}),
        ("x.cast_to(out)", {numpy_name: "np.copyto(out, a, 'unsafe')", "PyTorch": "o.copy_(t)"}),
    )


def quantize(size):
    a, out, quant = floats(size), buffer(size, np.int8), tw.Quant(0.03, 3)
    new = {
        "NumPy": "np.clip(np.rint(a / np.float32(0.03)) + 3, -128, 127).astype(np.int8)",
        "PyTorch": "torch.quantize_per_tensor(t, 0.03, 3, torch.qint8)",
        "OpenCV": "cv2.addWeighted(a[None], 1 / 0.03, a[None], 0, 3, None, cv2.CV_8S)",
    }
    into = {
        "NumPy": "np.clip(np.rint(a / np.float32(0.03)) + 3, -128, 127, out, casting='unsafe')",
        "PyTorch": "q.copy_(t)",
        "OpenCV": "cv2.addWeighted(a[None], 1 / 0.03, a[None], 0, 3, out[None], cv2.CV_8S)",
    }
    q = torch.quantize_per_tensor(torch.zeros(1), 0.03, 3, torch.qint8)
    q.set_(torch.from_numpy(out).untyped_storage(), 0, out.shape, (1,))
    y = tw.as_tensor(out)
    names = {"quant": quant, "q": q, "y": y.view(y.info.replace(quant=quant))}
    return case(a, out, ("x.astype('int8', quant=quant)", new), ("x.cast_to(y)", into), **names)


def dequantize(size):
    x = tw.as_tensor(floats(size)).astype("int8", quant=tw.Quant(0.03, 3))
    q = torch._make_per_tensor_quantized_tensor(x.torch(), 0.03, 3)
    new = {
        "NumPy": "np.subtract(a, 3, dtype=np.float32).__imul__(0.03)",
        "PyTorch": "q.dequantize()",
        "OpenCV": "cv2.addWeighted(a[None], 0.03, a[None], 0, -0.09, None, cv2.CV_32F)",
    }
    into = {
        "NumPy": "np.subtract(a, 3, out, dtype=np.float32).__imul__(0.03)",
        "PyTorch": "o.copy_(t).sub_(3).mul_(0.03)",
        "OpenCV": "cv2.addWeighted(a[None], 0.03, a[None], 0, -0.09, out[None], cv2.CV_32F)",
    }
    return case(x.numpy(), buffer(size), ("x.astype('float32')", new), ("x.cast_to(out)", into), x=x, q=q)


def packing(name, unpacks, shape):
    x = tw.as_tensor(floats(shape, np.float16))
    if name == "NC1HWC0":
        split, order = (shape[0], shape[1] // 16, 16, *shape[2:]), (0, 1, 3, 4, 2)
    else:
        split, order = (shape[0], -(-shape[1] // 16), 16), (1, 0, 2)
    if unpacks:
        x, name = x.to_format(name), "ND"
        split, order = tuple(split[axis] for axis in order), tuple(np.argsort(order).tolist())
    new = {
        "NumPy": f"a.reshape({split}).transpose({order}).copy()",
        "PyTorch": f"t.view({split}).permute({order}).clone(memory_format=torch.contiguous_format)",
    }
    into = {
        "NumPy": f"np.copyto(out, a.reshape({split}).transpose({order}))",
        "PyTorch": f"o.copy_(t.view({split}).permute({order}))",
    }
    out = buffer([split[axis] for axis in order], np.float16)
    y = tw.Tensor.wrap(out.ctypes.data, x.to_format(name).info, owner=out)
    return case(x.numpy(), out, (f"x.to_format({name!r})", new), ("x.cast_to(y)", into), x=x, y=y)


LARGE = 1 << 24
# † leaves out the peer that is composed by hand from OpenCV's split and addWeighted.
# Name, the targets for new memory and into a buffer, and the function that makes the case.
CASES = [
    ("normalize 640×640", 0.33, 0.33, partial(normalize, (640, 640, 3))),
    ("normalize 1080p", 0.33, 0.33, partial(normalize, (1080, 1920, 3))),
    ("normalize 640×640 †", 0.33, 0.33, partial(normalize, (640, 640, 3), composed=False)),
    ("normalize 1080p †", 0.33, 0.33, partial(normalize, (1080, 1920, 3), composed=False)),
    ("transpose 4096²", 0.6, 0.6, partial(permutation, "HW->WH", (4096, 4096))),
    ("NCHW → NHWC", 0.5, 0.5, partial(permutation, "NCHW->NHWC", (8, 64, 112, 112))),
    ("NHWC → NCHW", 0.5, 0.5, partial(permutation, "NHWC->NCHW", (8, 112, 112, 64))),
    ("float32 → float16", 1.1, 1.0, partial(cast, "float32", "float16", LARGE)),
    ("float16 → float32", 1.1, None, partial(cast, "float16", "float32", LARGE)),
    ("float32 → bfloat16", 1.1, None, partial(cast, "float32", "bfloat16", LARGE)),
    ("bfloat16 → float32", 1.1, None, partial(cast, "bfloat16", "float32", LARGE)),
    ("float32 → float8_e4m3fn", 0.6, None, partial(cast, "float32", "float8_e4m3fn", LARGE)),
    ("float32 → float8_e5m2", 0.6, None, partial(cast, "float32", "float8_e5m2", LARGE)),
    ("quantize to int8", 1.0, 0.9, partial(quantize, LARGE)),
    ("dequantize int8", 1.0, None, partial(dequantize, LARGE)),
    ("pack NC1HWC0", 0.5, None, partial(packing, "NC1HWC0", False, (8, 64, 112, 112))),
    ("unpack NC1HWC0", 0.5, None, partial(packing, "NC1HWC0", True, (8, 64, 112, 112))),
    ("pack FRACTAL_NZ", 0.5, None, partial(packing, "FRACTAL_NZ", False, (4096, 4096))),
    ("unpack FRACTAL_NZ", 0.5, None, partial(packing, "FRACTAL_NZ", True, (4096, 4096))),
]
