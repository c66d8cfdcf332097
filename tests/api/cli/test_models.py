"""Whatever Model opens, every command opens."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import tensorway as tw
from tensorway._cli import tensorway

from support import models, tflite

INT8 = ("int8", (0.5, 3))


def output(*arguments, code=0):
    result = CliRunner().invoke(tensorway, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


def as_json(*arguments):
    return json.loads(output(*arguments, "--json"))


class Negate(torch.nn.Module):
    def forward(self, x):
        return -x


def write(name):
    if name.endswith(".ort"):
        tw.Model(models.unary("Neg"), options={"optimized_model_filepath": name})
    elif name.endswith(".pt"):
        with warnings.catch_warnings(action="ignore"):
            torch.jit.script(Negate()).save(name)
    else:
        Path(name).write_bytes(
            tflite.unary("NEG").bytes() if "tflite" in name else models.unary("Neg").SerializeToString()
        )


@pytest.mark.parametrize("name", ["m.ort", "m.pt", "m.tflite", "m.onnx.1", "m.pb", "m.bin"])
def test_each_kind_of_file_is_inspected_run_and_compared(name):
    write(name), write("reference.onnx"), np.save("x.npy", np.float32([1, 2]))
    assert [each["name"] for each in as_json("inspect", name, "--trusted")["inputs"]] == ["x"]
    assert as_json("run", name, "x.npy", "--trusted")["outputs"][0]["min"] == -2
    assert as_json("compare", "reference.onnx", name, "x.npy", "--trusted")["ok"]


def test_torchscript_needs_trust_in_each_command():
    write("m.pt")
    for arguments in (["inspect", "m.pt"], ["run", "m.pt"], ["compare", "m.pt", "m.pt"]):
        with pytest.raises(tw.ModelError, match="--trusted"):
            output(*arguments)


def test_one_file_is_compared_on_two_runtimes():
    write("m.onnx"), np.savez("in.npz", x=np.float32([1]), offsets=np.ones(1))
    report = as_json("compare", "m.onnx", "m.onnx", "in.npz", "--runtime-b", "openvino", "--ignore-extra")
    assert (report["ok"], report["candidate"]) == (True, "m.onnx on openvino")
    with pytest.raises(tw.ArgumentError, match="OpenVINO does not take"):
        output(
            "compare", "m.onnx", "m.onnx", "--runtime-b", "openvino", "--option-b", "intra_op_num_threads=1"
        )


def test_a_signature_is_an_option():
    made = tflite.unary("ABS", signature="size", made=tflite.unary("NEG", signature="flip"))
    Path("m.tflite").write_bytes(made.bytes())
    assert "float32" in output("inspect", "m.tflite", "--option", "signature=size")
    assert (
        as_json("run", "m.tflite", "--option", "signature=size", "--option", "num_threads=1")["outputs"][0][
            "min"
        ]
        > 0
    )
    output(
        "compare",
        "m.tflite",
        "m.tflite",
        "--option-a",
        "signature=size",
        "--option-b",
        "signature=flip",
        code=1,
    )


def test_a_quantized_model_shows_its_scales_and_is_compared_with_a_float_one():
    Path("m.tflite").write_bytes(tflite.unary("DEQUANTIZE", source=INT8).bytes())
    Path("same.onnx").write_bytes(models.unary("Identity").SerializeToString())
    assert as_json("inspect", "m.tflite")["inputs"][0]["quant"] == {
        "scale": 0.5,
        "zero_point": 3,
        "axis": None,
    }
    assert "int8 (scale 0.5, zero point 3)" in output("inspect", "m.tflite")
    assert as_json("run", "m.tflite")["outputs"][0]["dtype"] == "float32"
    for pair in (["m.tflite", "same.onnx"], ["same.onnx", "m.tflite"]):
        assert as_json("compare", *pair, "--cast-inputs", "--atol", "0.25")["ok"]
