"""MiniLM and ResNet-50, exported and compared layer by layer."""

import io
import runpy
import shutil
from contextlib import redirect_stdout

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

import tensorway as tw

from support import ROOT
from support.networks import with_fault

pytestmark = pytest.mark.download

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
TEXTS = ["The telescope captured light from a galaxy near the dawn of time.", "It rains."]
FAULTS = {
    "minilm": [
        "embeddings.word_embeddings",
        "embeddings.LayerNorm",
        "encoder.layer.0.attention.self.query",
        "encoder.layer.1.attention.self.key",
        "encoder.layer.2.attention.self.value",
        "encoder.layer.2.attention.output.dense",
        "encoder.layer.3.intermediate.dense",
        "encoder.layer.4.output.dense",
        "encoder.layer.5.output.LayerNorm",
        "pooler.dense",
    ],
    "resnet": [
        "resnet.embedder.embedder.convolution",
        "resnet.encoder.stages.0.layers.0.shortcut.convolution",
        "resnet.encoder.stages.0.layers.2.layer.1.convolution",
        "resnet.encoder.stages.1.layers.0.layer.0.convolution",
        "resnet.encoder.stages.1.layers.3.layer.2.convolution",
        "resnet.encoder.stages.2.layers.0.shortcut.convolution",
        "resnet.encoder.stages.2.layers.4.layer.1.convolution",
        "resnet.encoder.stages.3.layers.0.layer.2.convolution",
        "resnet.encoder.stages.3.layers.2.layer.0.convolution",
        "classifier.1",
    ],
}


def minilm():
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(MINILM)(TEXTS, padding=True, return_tensors="pt")
    return AutoModel.from_pretrained(MINILM), tokens


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The folder in which the example ran, and what it printed. Its export serves MiniLM's other tests."""
    folder, export = tmp_path_factory.mktemp("example"), tw.export_onnx

    def export_and_keep(module, inputs, path, **settings):
        report = export(module, inputs, path, **settings)
        shutil.copy(path, "model.onnx")
        return report

    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        patch.chdir(folder)
        patch.setattr(tw, "export_onnx", export_and_keep)
        runpy.run_path(str(ROOT / "examples/find_divergence.py"), run_name="__main__")
    yield folder, printed.getvalue()
    (folder / "model.onnx").unlink()


@pytest.fixture(scope="module")
def exported_minilm(example):
    module, tokens = minilm()
    return module, example[0] / "model.onnx", tokens, FAULTS["minilm"]


@pytest.fixture(scope="module")
def exported_resnet(tmp_path_factory):
    from transformers import AutoModelForImageClassification

    module = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    pixels = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    tw.export_onnx(module, pixels, path, dynamic_axes={0: "batch"})
    yield module, path, pixels, FAULTS["resnet"]
    path.unlink()


@pytest.fixture(params=FAULTS)
def exported(request):
    return request.getfixturevalue(f"exported_{request.param}")


def test_every_layer_with_weights_is_compared_and_none_diverges(exported):
    module, path, inputs, _ = exported
    report = tw.compare(module, path, inputs, layers=True)
    assert report.ok
    assert not report.unmatched
    compared = {name for each in report.layers for name in (each.name, *each.fused)}
    assert {name.rpartition(".")[0] for name, _ in module.named_parameters()} <= compared


@pytest.mark.parametrize("which", range(10))
def test_a_fault_of_one_percent_is_named(exported, which):
    module, path, inputs, faults = exported
    report = tw.compare(with_fault(module, faults[which], 0.01), path, inputs, layers=True)
    assert report.first_divergence.name == faults[which]


def test_excluding_the_top_five_of_resnet_beats_excluding_its_first_five_convolutions(exported_resnet):
    images = np.random.default_rng(0).standard_normal((7, 3, 224, 224), np.float32)
    path = exported_resnet[1]
    exact = tw.Model(path, options={"intra_op_num_threads": 1})

    class Reader(quantization.CalibrationDataReader):
        batches = iter({"pixel_values": each[None]} for each in images[:4])

        def get_next(self):
            return next(self.batches, None)

    def quantized(exclude=()):
        quantization.quantize_static(
            path, "int8.onnx", Reader(), nodes_to_exclude=list(exclude), calibration_cache_path="ranges.json"
        )
        return "int8.onnx"

    report = tw.compare(exact, quantized(), images[4:5], layers=True)
    nodes = onnx.load(path, load_external_data=False).graph.node
    products = [each for each in nodes if each.op_type in ("Conv", "Gemm")]
    assert [each.name for each in report.layers if each.weights] == [each.output[0] for each in products]
    assert not report.unmatched
    assert all(each.module.endswith("convolution") for each in report.ranking[:5])
    ours, theirs = (
        tw.compare(exact, quantized(names), images[5:]).outputs["logits"].error
        for names in ([n for each in report.ranking[:5] for n in each.nodes], [e.name for e in products[:5]])
    )
    assert ours < theirs


def test_a_published_export_matches_its_module():
    module, tokens = minilm()
    path = hf_hub_download(MINILM_ONNX, "onnx/model.onnx")
    report = tw.compare(module, path, tokens, layers=True, outputs="last_hidden_state")
    assert report.ok
    assert list(report.unmatched) == ["pooler.dense", "pooler.activation"]


def test_the_ranking_of_a_quantized_model_starts_where_rounding_does_and_finds_a_bad_scale():
    exact, quantized = (
        hf_hub_download(MINILM_ONNX, f"onnx/{name}.onnx") for name in ("model", "model_quantized")
    )
    tokens = minilm()[1]
    report = tw.compare(exact, quantized, tokens, layers=True)
    assert report.first_divergence.name == "/embeddings/word_embeddings/Gather_output_0"
    assert len(report.ranking) > 10

    model = onnx.load(quantized)
    (scales,) = (
        n
        for n in model.graph.node
        if n.output[0].startswith("/encoder/layer.1/output/dense/MatMul_quant_scales")
    )
    (scale,) = (each for each in model.graph.initializer if each.name in scales.input)
    scale.CopyFrom(onnx.numpy_helper.from_array(3 * onnx.numpy_helper.to_array(scale), scale.name))
    assert (
        tw.compare(exact, model, tokens, layers=True)
        .ranking[0]
        .name.startswith("/encoder/layer.1/output/dense/")
    )


def test_the_example_finds_its_planted_fault(example):
    folder, printed = example
    assert "First divergence: encoder.layer.3.output.LayerNorm" in printed
    assert "<svg" in (folder / "divergence.html").read_text("utf-8")
