"""OpenVINO beside ONNX Runtime: compare, the command line, and a real model."""

import numpy as np
import onnx
import openvino as ov
import pytest
from onnx import numpy_helper

import tensorway as tw

from support import models
from support.command import as_json, refusal
from support.models import node, tensor

ROWS = np.random.default_rng(0).standard_normal((4, 32), np.float32)


def two_layers(fault=1.0):
    first, second = np.random.default_rng(1).standard_normal((2, 32, 32), np.float32) / 6
    weights = [numpy_helper.from_array(first, "v"), numpy_helper.from_array(second * fault, "w")]
    nodes = [
        node("MatMul", ["x", "v"], ["hidden"]),
        node("Relu", ["hidden"], ["active"]),
        node("MatMul", ["active", "w"], ["logits"]),
        node("Tanh", ["logits"], ["y"]),
    ]
    return models.model(nodes, [tensor("x", ["n", 32])], [tensor("y", ["n", 32])], weights)


@pytest.mark.parametrize("external", [False, True])
def test_layers_are_compared_across_runtimes_and_a_fault_is_named(external):
    reference = tw.Model(two_layers())
    for fault, culprit in ((1.0, None), (1.01, "logits")):
        onnx.save(two_layers(fault), f"{fault}.onnx", save_as_external_data=external)
        report = tw.compare(reference, tw.Model(f"{fault}.onnx", runtime="openvino"), ROWS, layers=True)
        assert [each.name for each in report.layers] == ["hidden", "active", "logits", "y"]
        assert (report.first_divergence and report.first_divergence.name) == culprit


def test_ir_is_compared_by_its_outputs_alone():
    ov.save_model(ov.Core().read_model(two_layers().SerializeToString()), "m.xml", compress_to_fp16=False)
    assert tw.compare(two_layers(), "m.xml", ROWS).ok
    with pytest.raises(tw.UnsupportedError, match="layers"):
        tw.compare(two_layers(), "m.xml", ROWS, layers=True)


def test_the_command_line_runs_onnx_and_ir_on_openvino():
    onnx.save(models.unary("Neg"), "m.onnx")
    ov.save_model(ov.Core().read_model("m.onnx"), "m.xml")
    np.save("x.npy", np.array([1, 2], np.float32))
    for arguments in (["m.onnx", "x.npy", "--runtime", "openvino"], ["m.xml", "x.npy"]):
        result = as_json("run", *arguments)
        assert (result["runtime"], result["outputs"][0]["mean"]) == ("openvino", -1.5)


def test_the_command_line_names_missing_weights_in_one_line(tmp_path):
    ov.save_model(ov.Core().read_model(two_layers().SerializeToString()), "m.xml")
    (tmp_path / "m.bin").unlink()
    assert "m.bin" in refusal("run", "m.xml")


@pytest.fixture(scope="module")
def minilm():
    from huggingface_hub import hf_hub_download

    ids = np.random.default_rng(0).integers(1000, 30000, (2, 24))
    mask = (np.arange(24) < np.array([[24], [9]])).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), inputs


@pytest.mark.download
@pytest.mark.parametrize("kind", ["onnx", "ir"])
def test_minilm_agrees_with_onnx_runtime(minilm, kind):
    import onnxruntime

    path, inputs = minilm
    (wanted,) = onnxruntime.InferenceSession(path).run(None, inputs)
    if kind == "ir":
        ov.save_model(ov.Core().read_model(path), path := "minilm.xml", compress_to_fp16=False)
    model = tw.Model(path, runtime="openvino")
    with tw.no_copies():
        found = model(inputs).last_hidden_state
    np.testing.assert_allclose(found, wanted, atol=5e-5)


@pytest.mark.download
def test_no_layer_of_minilm_diverges_from_onnx_runtime(minilm):
    path, inputs = minilm
    report = tw.compare(path, tw.Model(path, runtime="openvino"), inputs, layers=True)
    assert report.ok
    assert report.first_divergence is None
    assert len(report.layers) > 100
