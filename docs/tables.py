"""Rewrites the generated tables in the docs from what the code does. Run it with `make docs`."""

import re
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import torch

import tensorway as tw

TARGETS = ["numpy", "torch", "ort"]
HOLDERS = [*TARGETS, "jax", "openvino", "arrow"]
BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def outcome(value, target):
    try:
        reasons = tw.explain(value, target).reasons
    except tw.UnsupportedError:
        return "refused"
    return f"copies: {', '.join(f'`{reason.kind}`' for reason in reasons)}" if reasons else "shares"


def handoffs():
    a, t, z = np.ones((4, 4), np.float32), torch.ones(4, 4), torch.ones(4, dtype=torch.complex64)
    cases = {
        "dense, with or without an offset": a[1:],
        "0-d": a[0, 0, ...],
        "empty": a[:0],
        "transposed, `a.T`": a.T,
        "gapped, `a[:, ::2]`": a[:, ::2],
        "reversed, `a[::-1]`": a[::-1],
        "broadcast, `t.expand(...)`": t[:1].expand(4, 4),
        "read-only": np.frombuffer(bytes(16), np.float32),
        "unaligned": np.zeros(17, np.uint8)[1:].view(np.float32),
        "big-endian": a.astype(">f4"),
        "a field of a structured array": np.zeros(4, "f4,u1")["f0"],
        "requires grad": torch.ones(4, requires_grad=True),
        "conjugate view, `z.conj()`": z.conj(),
        "negative view, `z.conj().imag`": z[:1].conj().imag,
        "int4 in NumPy": np.zeros(4, ml_dtypes.int4),
        "float4 in ONNX Runtime": tw.zeros(4, "float4_e2m1fn").ort(),
        "masked": np.ma.masked_array(a),
        "sparse": t.to_sparse(),
    }
    rows = [[name, *(outcome(value, target) for target in TARGETS)] for name, value in cases.items()]
    return table(["source", *(f"to `{target}`" for target in TARGETS)], rows)


def dtypes():
    every = sorted(
        (each for each in vars(tw).values() if isinstance(each, tw.DType)), key=lambda each: each.onnx
    )
    rows = []
    for dtype in every:
        with jax.enable_x64(True):
            has = ["no" if outcome(tw.zeros(2, dtype), target) == "refused" else "yes" for target in HOLDERS]
        rows.append([f"`{dtype}`", str(dtype.bits), str(dtype.onnx), *has])
    return table(["dtype", "bits", "ONNX number", *(f"`{target}`" for target in HOLDERS)], rows)


def regenerated(text):
    return BLOCK.sub(
        lambda match: match[1] + {"handoffs": handoffs, "dtypes": dtypes}[match[2]]() + match[3], text
    )


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(regenerated(page.read_text("utf-8")), "utf-8")
