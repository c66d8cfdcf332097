"""PyTorch computes in full precision while it is compared, and a model in 16 bits is called one."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import tensorway as tw

from support import models

WEIGHT, ROWS = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)

# In a process of its own, as these settings are global.
SETTINGS = """
import torch, tensorway as tw
b = torch.backends

def operations():
    parts = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv, b.mkldnn.rnn
    return [each.fp32_precision for each in parts]

def older():
    for read in ("b.cudnn.allow_tf32", "b.cuda.matmul.allow_tf32", "torch.get_float32_matmul_precision()"):
        try:
            yield eval(read)
        except RuntimeError:
            yield None

def state():
    return operations(), list(older()), b.fp32_precision, b.cudnn.fp32_precision, b.mha.get_fastpath_enabled()

class Watcher(torch.nn.Module):
    def forward(self, x):
        seen.append(state())
        return x.reshape(2)

for setting in (
    "b.fp32_precision = 'ieee'",
    "b.fp32_precision = 'none'; assert b.cudnn.allow_tf32",
    "torch.set_float32_matmul_precision('medium')",
    "b.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('highest'); b.cuda.matmul.fp32_precision = 'none'",
    "b.fp32_precision = 'tf32'",
):
    exec(setting)
    before, seen = state(), []
    assert tw.compare(Watcher(), Watcher(), torch.ones(2), layers=True).ok
    try:
        tw.compare(Watcher(), Watcher(), torch.ones(3))
    except tw.ModelError:
        pass
    assert len(seen) == 5 and state() == before, (setting, before, state())
    for each in seen:
        assert set(each[0]) <= {"none", "ieee"} and each[1][1:] == [False, "highest"], (setting, each)
        assert each[1][0] is False or before[1][0] is None, "a model can no longer read allow_tf32"
b.fp32_precision = "ieee"
assert b.cuda.matmul.fp32_precision == "ieee", "it no longer follows its parent"
"""


def test_tf32_is_off_during_a_comparison_and_as_it_was_afterwards():
    done = subprocess.run([sys.executable, "-c", SETTINGS], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def product(half=False, gain=1):
    weight = onnx.numpy_helper.from_array((WEIGHT * gain).astype("f2" if half else "f4"), "w")
    element = onnx.TensorProto.FLOAT16 if half else models.FLOAT
    nodes = [
        models.node("Cast", ["x"], ["narrow"], to=element),
        models.node("MatMul", ["narrow", "w"], ["result"]),
        models.node("Cast", ["result"], ["y"], to=models.FLOAT),
    ]
    return models.model(nodes, [models.tensor("x", [32, 32])], [models.tensor("y", [32, 32])], [weight])


class Product(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight = torch.tensor(WEIGHT).to(dtype)

    def forward(self, x):
        return (x.to(self.weight.dtype) @ self.weight).float()


@pytest.mark.parametrize(
    ("half", "words"),
    [
        (product(half=True), "computes in float16"),
        (Product(torch.float16), "seems to compute in float16"),
        (Product(torch.bfloat16), "seems to compute in bfloat16"),
    ],
    ids=["onnx", "module", "bfloat16"],
)
def test_a_model_in_half_precision_is_named_with_a_tolerance_that_passes(half, words):
    for role, sides in (("candidate", (product(), half)), ("reference", (half, product()))):
        report = tw.compare(*sides, ROWS)
        (note,) = report.notes
        assert not report.ok
        assert f"The {role} {words}" in note
        rtol, atol = map(float, re.search(r"rtol=(\S+), atol=(\S+), and its values pass", note).groups())
        assert tw.compare(*sides, ROWS, rtol, atol).ok
        assert atol < 0.1 * np.std(ROWS @ WEIGHT)


def test_half_precision_does_not_excuse_a_fault():
    assert "does not cover 'y'" in tw.compare(product(), product(True, 1.2), ROWS).notes[0]
    assert not tw.compare(product(), product(False, 1.001), ROWS).notes
    assert not tw.compare(product(gain=1.2), Product(torch.float16), ROWS).notes
