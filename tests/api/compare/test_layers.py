"""A planted fault is named, and an honest export raises no alarm."""

import os
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import tensorway as tw

from support import models
from support.networks import image, network, with_fault
from support.systems import WINDOWS, needs_links

WEIGHTED = [
    "stem",
    "blocks.0.conv1",
    "blocks.0.conv2",
    "blocks.1.conv1",
    "blocks.1.conv2",
    "neck.3",
    "pair",
    "shared",
]


@pytest.fixture(scope="module", params=["dynamo", "torchscript"])
def export(request, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("export") / "network.onnx")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network(), (image(),), path, dynamo=request.param == "dynamo")
    return path


def as_program(module):
    return torch.export.export(module, (image(),))


@pytest.mark.parametrize("form", [lambda module: module, as_program], ids=["module", "program"])
def test_fusion_reuse_and_writes_in_place_are_no_divergence(export, form):
    report = tw.compare(form(network()), export, image(), layers=True)
    assert report.ok
    assert report.first_divergence is None
    layers = {each.name: each for each in report.layers}
    assert {*WEIGHTED, "blocks.0.relu", "blocks.0.relu#2", "shared#2"} <= layers.keys()
    assert layers["blocks.1.conv2"].fused == ("blocks.1.bn2",)
    assert report.unmatched.keys() <= {"unused", "neck.0"}


@pytest.mark.parametrize("path", WEIGHTED)
def test_a_fault_is_named_by_its_module_from_either_side(export, path):
    faulty = with_fault(network(), path)
    for sides in ((faulty, export), (export, faulty), (network(), faulty)):
        report = tw.compare(*sides, image(), layers=True)
        assert report.first_divergence.name == path
        assert f"First divergence: {path}" in str(report)


@pytest.mark.parametrize("path", ["blocks.1.conv1", "neck.3"])
def test_a_fault_in_a_program_is_named_by_its_module(export, path):
    report = tw.compare(as_program(with_fault(network(), path)), export, layers=True)
    assert report.first_divergence.name == path


def test_a_fault_in_a_fused_batch_norm_names_both_modules(export):
    first = tw.compare(with_fault(network(), "blocks.0.bn2"), export, image(), layers=True).first_divergence
    assert (first.name, first.fused) == ("blocks.0.conv2", ("blocks.0.bn2",))


@pytest.mark.parametrize("size", [3.0, float("nan")])
@pytest.mark.parametrize("path", ["blocks.0.conv2", "pair", "shared"])
def test_a_gross_fault_is_named_too(export, path, size):
    assert (
        tw.compare(with_fault(network(), path, size), export, image(), layers=True).first_divergence.name
        == path
    )


def test_the_module_is_left_as_it_was_found_in_inference_mode_too(export):
    module = network().train()
    with torch.inference_mode():
        report = tw.compare(module, export, image(), layers=True)
    assert report.ok
    assert "blocks.0.relu#2" in [each.name for each in report.layers]
    assert all(
        part.training and not part._forward_hooks and not part._forward_pre_hooks for part in module.modules()
    )


def test_a_graph_that_names_no_modules_is_not_guessed_at(export):
    model = onnx.load(export)
    for node in model.graph.node:
        node.name = ""
        del node.metadata_props[:]
    report = tw.compare(with_fault(network(), "stem"), model, image(), layers=True)
    assert not report.ok
    assert (report.layers, report.first_divergence) == ((), None)
    assert "stem" in report.unmatched
    assert "No layer could be matched" in str(report)


def chain(*steps):
    """Each step is an operator, its result's name, and a number to take as its second input."""
    nodes, weights, last = [], [], "x"
    for operator, name, number in steps:
        nodes.append(models.node(operator, [last, f"{name}.w"], [name]))
        weights.append(onnx.numpy_helper.from_array(np.full(500, number, np.float32), f"{name}.w"))
        last = name
    return models.model(nodes, [models.tensor("x", ["n", 500])], [models.tensor(last, ["n", 500])], weights)


@pytest.mark.parametrize("opened", [os.fspath, onnxruntime.InferenceSession, tw.Model])
@needs_links
def test_two_onnx_models_part_at_a_value_and_the_ranking_finds_the_worst(opened):
    a = chain(("Mul", "a", 2), ("Mul", "b", 1), ("Mul", "c", 3), ("Mul", "d", 1), ("Mul", "y", 1))
    b = chain(("Mul", "a", 2), ("Mul", "b", 1.01), ("Mul", "other", 3), ("Mul", "d", 1.2), ("Mul", "y", 1))
    for folder in ("blobs", "deep"):  # as in a model hub's cache
        os.mkdir(folder)
    onnx.save(b, "deep/b.onnx", save_as_external_data=True, location="b.data")
    for number, name in enumerate(os.listdir("deep")):
        os.rename(f"deep/{name}", f"blobs/{number}")
        os.symlink(f"../blobs/{number}", f"deep/{name}")
    report = tw.compare(a, opened("deep/b.onnx"), layers=True)
    assert report.first_divergence.name == "b"
    assert [(each.name, round(each.growth, 3)) for each in report.ranking[:2]] == [("d", 0.202), ("b", 0.01)]
    assert report.unmatched == {"c": "only the reference has it", "other": "only the candidate has it"}


def test_a_name_that_means_two_things_is_no_divergence():
    a, b = chain(("Mul", "t", 2), ("Mul", "y", 3)), chain(("Mul", "t", 3), ("Mul", "y", 2))
    report = tw.compare(a, b, layers=True)
    assert report.ok
    assert list(report.unmatched) == ["t"]


def test_one_model_under_two_settings_keeps_each_and_its_saved_graph(export):
    plain = tw.Model(
        export, options={"graph_optimization_level": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL}
    )
    tuned = tw.Model(export, options={"optimized_model_filepath": "tuned.onnx"})
    report = tw.compare(plain, tuned, image(), layers=True)
    assert report.ok
    assert len(report.layers) == sum(node.op_type != "Constant" for node in onnx.load(export).graph.node)
    assert len(onnx.load("tuned.onnx", load_external_data=False).graph.output) == 1


def test_layers_know_their_module_and_their_nodes(export):
    first = next(node for node in onnx.load(export).graph.node if node.op_type == "Conv")
    for reference in (network(), export):
        layers = tw.compare(reference, export, image(), layers=True).layers
        assert (layers[0].module, layers[0].nodes, layers[0].effect) == ("stem", (first.name,), None)
        assert {*WEIGHTED, "blocks.0.relu"} <= {each.module for each in layers}


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    "opened", [tw.Model, onnxruntime.InferenceSession, lambda path: tw.Model(path, runtime="openvino")]
)
def test_a_model_whose_file_was_overwritten_is_not_compared_with_itself(opened, external):
    def save(number):
        for name in os.listdir():  # onnx adds to a data file that exists
            os.remove(name)
        model = chain(("Mul", "a", number), ("Mul", "y", 3))
        onnx.save(model, "m.onnx", save_as_external_data=external, location="m.data")

    save(2)
    loaded = opened("m.onnx")
    assert len(tw.compare(loaded, "m.onnx", layers=True).notes) == 1  # about the random inputs
    if WINDOWS and external and opened in (tw.Model, onnxruntime.InferenceSession):
        pytest.skip("Windows lets nothing overwrite the data that ONNX Runtime has mapped")
    if opened is onnxruntime.InferenceSession:  # which does not know when it read its file
        save(2.000001)
        assert "If it was overwritten" in str(tw.compare(loaded, "m.onnx", layers=True))
    save(5)
    assert not tw.compare(loaded, "m.onnx").ok
    with pytest.raises(tw.ModelError, match=r"the reference: .*m\.onnx.*no longer the model that was loaded"):
        tw.compare(loaded, "m.onnx", layers=True)
    os.remove("m.onnx")
    with pytest.raises(tw.ModelError, match=r"the candidate: .*no longer the model that was loaded"):
        tw.compare(chain(("Mul", "y", 6)), loaded, layers=True)


@pytest.mark.parametrize("runtime", ["ort", "openvino"])
def test_a_new_file_with_the_same_results_is_noticed_and_a_new_folder_is_no_matter(runtime):
    first = chain(("Mul", "a", 2), ("Mul", "y", 4))
    onnx.save(first, "m.onnx")
    os.utime("m.onnx", (1, 1))  # a file system's clock may not tick between two saves
    loaded = tw.Model("m.onnx", runtime)
    os.mkdir("other")
    os.chdir("other")
    assert [each.ok for each in tw.compare(loaded, first, layers=True).layers] == [True, True]
    onnx.save(chain(("Mul", "a", 4), ("Mul", "y", 2)), "../m.onnx")
    assert tw.compare(loaded, "../m.onnx").ok
    with pytest.raises(tw.ModelError, match="no longer the model that was loaded: it has changed"):
        tw.compare(loaded, "../m.onnx", layers=True)
