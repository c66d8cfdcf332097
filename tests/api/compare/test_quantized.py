"""Each form that ONNX Runtime's quantizer writes is paired whole, and acting on its ranking works."""

import copy
import json
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

import tensorway as tw

from support import models
from support.networks import Block

# reduce_range keeps the products from saturating on CPUs without VNNI.
UNSIGNED = {"activation_type": QuantType.QUInt8, "reduce_range": True}
FORMS = {
    "qdq": {"reduce_range": True},
    "qdq-channels": {"per_channel": True, **UNSIGNED},
    "qdq-symmetric": {
        "reduce_range": True,
        "extra_options": {"ActivationSymmetric": True, "AddQDQPairToWeight": True},
    },
    "qoperator": {"quant_format": QuantFormat.QOperator, **UNSIGNED},
    "qoperator-channels": {"quant_format": QuantFormat.QOperator, "per_channel": True, **UNSIGNED},
    "dynamic": None,
}
MAIN_FORMS = ["qdq", "qoperator", "dynamic"]
WEIGHTED = ["stem.0", "block.conv1", "block.conv2", "mix", "head"]
PRODUCTS = ("Conv", "MatMul", "Gemm")
IMAGES = torch.randn(16, 3, 8, 8, generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    """A convolution with its batch norm and activation, a residual block, a MatMul and a Gemm."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.block, self.mix, self.head = Block(), nn.Linear(16, 16), nn.Linear(64, 64)

    def forward(self, image):
        return self.head(self.mix(self.block(self.stem(image)).flatten(2)).tanh().flatten(1))


@cache
def net():
    torch.manual_seed(0)
    made = Net().eval()
    for part in made.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.running_mean.normal_(0, 0.1)
            part.running_var.uniform_(0.2, 1)
    return made


@cache
def export(dynamo=True):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net(), (IMAGES,), "export.onnx", input_names=["image"], dynamo=dynamo)
    return onnx.load("export.onnx")


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"image": IMAGES.numpy()}])

    def get_next(self):
        return next(self.batches, None)


def quantize(model, form, exclude=(), **more):
    onnx.save(model, "float.onnx")
    if FORMS[form] is None:
        quantization.quantize_dynamic(
            "float.onnx", "int.onnx", weight_type=QuantType.QUInt8, nodes_to_exclude=list(exclude)
        )
    else:
        options = FORMS[form] | more
        quantization.quantize_static(
            "float.onnx", "int.onnx", Reader(), nodes_to_exclude=list(exclude), **options
        )
    return onnx.load("int.onnx")


@cache
def quantized(form, dynamo=True):
    return quantize(export(dynamo), form)


def product_of(model, path):
    return [node for node in model.graph.node if node.op_type in PRODUCTS][WEIGHTED.index(path)]


def edited(model, name, change):
    model = copy.deepcopy(model)
    (tensor,) = (each for each in model.graph.initializer if each.name == name)
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor).copy()), name))
    return model


def error(report):
    return next(iter(report.outputs.values())).error


@cache
def reports(form, dynamo=True):
    """Against the float graph, and against the module."""
    return [
        tw.compare(each, quantized(form, dynamo), IMAGES, layers=True) for each in (export(dynamo), net())
    ]


@pytest.mark.parametrize(("form", "dynamo"), [*((f, True) for f in FORMS), *((f, False) for f in MAIN_FORMS)])
def test_every_product_is_paired_with_its_module_and_its_weight(form, dynamo):
    for report in reports(form, dynamo):
        assert max(each.error for each in report.layers) < 0.15
        layers = [each for each in report.layers if each.module in WEIGHTED and each.weights]
        assert list(dict.fromkeys(each.module for each in layers)) == WEIGHTED
        for path in WEIGHTED:
            layer = next(each for each in layers if each.module == path)
            assert 1e-3 < layer.weight_error < 0.05
            assert 0 < layer.effect < 0.1
            assert any(name.startswith(product_of(export(dynamo), path).name) for name in layer.nodes)
        assert not report.unmatched


def test_a_program_is_paired_too():
    program = torch.export.export(net(), (IMAGES,))
    ours, theirs = tw.compare(program, quantized("qdq"), IMAGES, layers=True), reports("qdq")[1]
    for path in WEIGHTED:
        a, b = (next(each for each in report.layers if each.name == path) for report in (ours, theirs))
        assert (a.effect, a.weight_error) == pytest.approx((b.effect, b.weight_error), rel=0.01)


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_a_dropped_activation_is_one_layer_with_its_convolution(form):
    convolution, relu = export().graph.node[:2]
    first = reports(form)[0].layers[0]
    assert (first.name, first.fused, first.onnx_name) == (
        convolution.output[0],
        (*relu.output,),
        *relu.output,
    )
    first = reports(form)[1].layers[0]
    assert (first.name, first.fused) == ("stem.0", ("stem.1", "stem.2"))


def test_a_weights_error_is_that_of_rounding_it():
    (weight,) = (
        numpy_helper.to_array(each) for each in export().graph.initializer if each.name == "stem.0.weight"
    )
    step, full = np.abs(weight).max() / 127, quantize(export(), "qdq", reduce_range=False)
    wanted = np.linalg.norm(np.round(weight / step) * step - weight) / np.linalg.norm(weight)
    for reference in (export(), net()):
        first = tw.compare(reference, full, IMAGES, layers=True).layers[0]
        assert first.weights == {"stem.0.weight": pytest.approx(wanted, rel=1e-3)}


def test_layers_are_read_from_the_kernels_that_really_run():
    """Without VNNI, the integer kernels saturate on full-range weights, and the error is ten times larger."""
    report = tw.compare(export(), quantize(export(), "qdq", reduce_range=False), IMAGES, layers=True)
    assert report.layers[-1].error == pytest.approx(error(report), rel=1e-3)
    assert np.linalg.norm([each.effect for each in report.layers]) == pytest.approx(error(report), rel=0.3)
    assert not report.notes


def with_bad_scale(form, path):
    weight = product_of(export(), path).input[1]
    names = (each.name for each in quantized(form).graph.initializer)
    name = next(each for each in names if each in (f"{weight}_scale", f"{weight}_Transposed_scale"))
    return edited(quantized(form), name, lambda scale: np.asarray(scale * np.float32(0.6)))


@pytest.mark.parametrize("path", ["stem.0", "block.conv2", "mix", "head"])
@pytest.mark.parametrize("form", MAIN_FORMS)
def test_a_bad_scale_ranks_first_from_either_side(form, path):
    faulty = with_bad_scale(form, path)
    for sides in ((export(), faulty), (faulty, export()), (net(), faulty)):
        worst, second = tw.compare(*sides, IMAGES, layers=True).ranking[:2]
        assert (worst.module, round(worst.weight_error, 1)) == (path, 0.4)
        assert worst.effect > 2 * second.effect


def test_an_error_that_never_reaches_the_output_ranks_below_one_that_does():
    def graph(*nodes):
        numbers = {"coarse": 2.0, "fine": 0.05, "faint": 1e-3}
        weights = [numpy_helper.from_array(np.float32(value), name) for name, value in numbers.items()]
        weights.append(numpy_helper.from_array(np.int8(0), "zero"))
        nodes = [models.node(operator, inputs.split(), [name], name=name) for name, operator, inputs in nodes]
        return models.model(nodes, [models.tensor("x", [999])], [models.tensor("y", [999])], weights)

    def rounded(name, step):
        return (
            (f"{name}.q", "QuantizeLinear", f"{name} {step} zero"),
            (f"{name}.dq", "DequantizeLinear", f"{name}.q {step} zero"),
        )

    start = ("a", "Sin", "x"), ("b", "Cos", "x")
    exact = graph(*start, ("c", "Mul", "a faint"), ("y", "Add", "c b"))
    lossy = graph(
        *start,
        *rounded("a", "coarse"),
        *rounded("b", "fine"),
        ("c", "Mul", "a.dq faint"),
        ("y", "Add", "c b.dq"),
    )
    x = np.linspace(-3, 3, 999, dtype=np.float32)
    b, a = tw.compare(exact, lossy, x, layers=True).ranking
    assert (b.name, a.name) == ("b", "a")
    assert a.error > 10 * b.error
    size = np.linalg.norm(np.sin(x) / 1000 + np.cos(x))
    assert a.effect == pytest.approx(np.linalg.norm(np.sin(x) / 1000) / size, rel=1e-3)
    assert b.effect == pytest.approx(
        np.linalg.norm(np.round(np.cos(x) * 20) / 20 - np.cos(x)) / size, rel=1e-3
    )


def test_a_numbered_name_from_another_export_is_not_paired():
    def graph(*nodes):
        step = [numpy_helper.from_array(np.float32(0.01), "step")]
        nodes = [*nodes, models.node("Neg", nodes[-1].output, ["y"])]
        return models.model(nodes, [models.tensor("x", [9])], [models.tensor("y", [9])], step)

    exact = graph(models.node("Neg", ["x"], ["val_1"]), models.node("Abs", ["val_1"], ["size"]))
    lossy = graph(
        models.node("Abs", ["x"], ["val_1"]),
        models.node("QuantizeLinear", ["val_1", "step"], ["q"]),
        models.node("DequantizeLinear", ["q", "step"], ["dq"]),
    )
    report = tw.compare(exact, lossy, layers=True)
    assert ([each.name for each in report.layers], list(report.unmatched)) == (["y"], ["val_1", "size"])


def floats_as_loaded(model):
    """The weights that float products still take once ONNX Runtime has optimized the model."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "loaded.onnx"
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    graph = onnx.load("loaded.onnx").graph
    taken = {
        name for node in graph.node if node.op_type.removeprefix("Fused") in PRODUCTS for name in node.input
    }
    return [numpy_helper.to_array(each) for each in graph.initializer if each.name in taken]


@pytest.mark.parametrize("path", WEIGHTED)
@pytest.mark.parametrize("form", MAIN_FORMS)
def test_a_layer_whose_nodes_are_excluded_really_runs_in_float(form, path):
    name = product_of(export(), path).input[1]
    (weight,) = (numpy_helper.to_array(each) for each in export().graph.initializer if each.name == name)

    def is_float(model):
        return any(
            np.array_equal(each, weight) or np.array_equal(each, weight.T) for each in floats_as_loaded(model)
        )

    assert not is_float(quantized(form))
    layers = (next(e for e in each.layers if e.module == path and e.weights) for each in reports(form))
    for nodes in {each.nodes for each in layers}:
        assert is_float(quantize(export(), form, nodes))


def test_the_convolution_alone_would_not_have_been_enough():
    node = product_of(export(), "block.conv1")
    assert not floats_as_loaded(quantize(export(), "qdq", [node.name], activation_type=QuantType.QUInt8))


@pytest.mark.parametrize("path", ["block.conv1", "mix"])
def test_excluding_the_top_layer_mends_a_range_that_clips(path):
    made = product_of(export(), path).output[0]
    value = next((n.output[0] for n in export().graph.node if n.op_type == "Relu" and made in n.input), made)
    narrow = {"extra_options": {"TensorQuantOverrides": {value: [{"rmax": np.float32(0.1)}]}}}
    report = tw.compare(export(), quantize(export(), "qdq", **narrow), IMAGES, layers=True)
    assert report.ranking[0].module == path
    mended = quantize(export(), "qdq", report.ranking[0].nodes, **narrow)
    assert error(tw.compare(export(), mended, IMAGES)) < error(report) / 3


@pytest.mark.parametrize("symmetric", [True, False])
def test_weights_in_four_bit_blocks(symmetric):
    weight = np.random.default_rng(0).standard_normal((40, 6), np.float32)
    exact = models.model(
        [models.node("MatMul", ["x", "fc.weight"], ["y"], name="product")],
        [models.tensor("x", [40, 40])],
        [models.tensor("y", [40, 6])],
        [numpy_helper.from_array(weight, "fc.weight")],
    )
    quantizer = MatMulNBitsQuantizer(copy.deepcopy(exact), block_size=16, is_symmetric=symmetric)
    quantizer.process()
    report = tw.compare(exact, quantizer.model.model, np.eye(40, dtype=np.float32), layers=True)
    (layer,) = report.ranking
    assert (layer.module, layer.nodes) == ("fc", ("product",))
    assert layer.weight_error == pytest.approx(error(report), rel=1e-3)  # the output is the weight


def test_weights_in_a_second_file_and_a_model_on_openvino():
    for name, model in (("a", export()), ("b", quantized("qdq"))):
        onnx.save(
            copy.deepcopy(model),
            f"{name}.onnx",
            save_as_external_data=True,
            location=f"{name}.data",
            size_threshold=100,
        )
    wanted = reports("qdq")[0].ranking
    for reference in ("a.onnx", tw.Model("a.onnx", runtime="openvino")):
        ranking = tw.compare(reference, "b.onnx", IMAGES, layers=True).ranking
        assert [(each.name, each.weights) for each in ranking[:3]] == [
            (e.name, e.weights) for e in wanted[:3]
        ]


def test_replacing_a_result_leaves_the_weights_that_it_views():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.linspace(-1, 1, 99))

        def forward(self):
            return self.weight[:]

    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = Table()

        def forward(self, x):
            return x + self.table()

    nodes = [
        models.node("DequantizeLinear", ["stored", "step"], ["real"]),
        models.node("Identity", ["real"], ["row"], name="/table/Identity"),
        models.node("Add", ["x", "row"], ["y"], name="/Add"),
    ]
    stored = {"stored": np.round(np.linspace(-4, 4, 99)).astype(np.int8), "step": np.float32(0.25)}
    weights = [numpy_helper.from_array(value, name) for name, value in stored.items()]
    lossy, module = (
        models.model(nodes, [models.tensor("x", [99])], [models.tensor("y", [99])], weights),
        Shifted(),
    )
    report = tw.compare(module, lossy, torch.ones(99), layers=True)
    assert (report.ranking[0].name, report.ranking[0].effect) == (
        "table",
        pytest.approx(error(report), rel=1e-4),
    )
    assert torch.equal(module.table.weight, torch.linspace(-1, 1, 99))


def test_the_table_the_page_and_the_json_name_the_module():
    report = tw.compare(export(), with_bad_scale("qdq", "block.conv2"), IMAGES, layers=True)
    worst = report.ranking[0]
    assert worst.name != worst.module
    assert [worst.name, "block.conv2"] in [line.split()[:2] for line in str(report).splitlines()]
    report.save("r.html")
    page = Path("r.html").read_text("utf-8")
    assert page.count("<td>block.conv2</td>") == 2
    assert f"<td>{', '.join(worst.nodes)}</td>" in page
    report.save("r.json")
    saved = json.loads(Path("r.json").read_text())
    (layer,) = (each for each in saved["layers"] if each["name"] == saved["ranking"][0])
    assert (layer["module"], layer["nodes"], layer["weights"]) == (
        "block.conv2",
        [*worst.nodes],
        worst.weights,
    )
