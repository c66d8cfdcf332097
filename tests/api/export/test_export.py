import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import tensorway as tw

from support.networks import image, network


def signature(path):
    session = onnxruntime.InferenceSession(path)
    return {each.name: each.shape for each in session.get_inputs() + session.get_outputs()}


def test_an_export_runs_alone_at_other_sizes_and_spares_the_module(capfd, recwarn):
    module = network().train()
    axes = {"pixels": {0: "batch", -1: "width"}}
    report = tw.export_onnx(
        module, image(1), "é 1.ONNX", input_names=["pixels"], output_names=["y"], dynamic_axes=axes
    )
    assert report.ok
    assert report.notes == ("Also checked at batch=3.", "Also checked at width=12 and 5.")
    assert (capfd.readouterr(), recwarn.list) == (("", ""), [])
    assert os.listdir() == ["é 1.ONNX"]
    assert signature("é 1.ONNX") == {"pixels": ["batch", 3, 6, "width"], "y": ["batch", 8]}
    assert module.training
    x = torch.randn(5, 3, 6, 9)
    (found,) = onnxruntime.InferenceSession("é 1.ONNX").run(None, {"pixels": x.numpy()})
    np.testing.assert_allclose(found, network()(x).detach(), atol=1e-5)


class Nested(nn.Module):
    def forward(self, x, power, extra, *, flag=False, shift=None, **rest):
        y = x**power + extra["scale"][0] - shift + rest["more"]
        return {"x": y, "nothing": None, "pair": (torch.cat([y, y]), -y if flag else y + 1)}


def test_nested_values_get_dotted_names_and_other_arguments_are_constants():
    same = np.ones((2, 3), np.float32)
    inputs = {
        "more": same,
        "shift": same,
        "flag": True,
        "x": torch.rand(2, 3),
        "power": 2,
        "extra": {"scale": [same]},
    }
    tw.export_onnx(Nested(), inputs, "m.onnx", dynamic_axes={0: "n"}, opset=21)
    names = ["x", "extra.scale.0", "shift", "more", "x_out", "pair.0", "pair.1"]
    assert signature("m.onnx") == {name: ["n", 3] for name in names} | {"pair.0": ["2*n", 3]}
    assert onnx.load("m.onnx").opset_import[0].version == 21
    assert tw.compare(Nested(), "m.onnx", inputs).ok


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def test_an_input_may_be_returned_written_to_or_left_unused():
    module = Function(lambda a, b, unused: (a, b.relu_()))
    inputs = (torch.ones(2), -torch.ones(2), torch.ones(1))
    assert tw.export_onnx(module, inputs, "m.onnx").ok
    assert inputs[1].tolist() == [-1, -1]
    assert tw.compare(module, "m.onnx", inputs).ok


def test_an_output_may_have_the_name_of_a_value_inside():
    assert tw.export_onnx(Function(lambda x: {"relu": x.relu().tanh()}), torch.ones(2), "m.onnx").ok
    assert list(signature("m.onnx")) == ["input_0", "relu"]


def test_two_names_for_axes_that_must_match_are_refused():
    axes = {"input_0": {0: "n"}, "input_1": {0: "m"}}
    with pytest.raises(tw.ModelError, match="'n' and 'm' to be equal"):
        tw.export_onnx(Function(torch.add), (torch.ones(2), torch.ones(2)), "m.onnx", dynamic_axes=axes)


def test_a_large_models_data_file_arrives_with_it(monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    module = nn.Sequential(nn.Linear(64, 64))
    tw.export_onnx(module, torch.ones(1, 64), "m.onnx")
    assert sorted(os.listdir()) == ["m.onnx", "m.onnx.data"]
    assert [each.ok for each in tw.compare(module, "m.onnx", layers=True).layers] == [True]


BRANCHES = Function(lambda x: x * 2 if x.shape[0] < 6 else x * 3)


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (BRANCHES, "differs from the module at n=8"),
        (Function(lambda x: x + 1 if x.sum() > 0 else x), "PyTorch cannot export.*data-dependent"),
        (Function(lambda x: x / len(x.tolist())), "cannot export|at n=8"),
        (Function(lambda x: x + torch.ones(4, 3)), "cannot export|cannot check 'n'"),
        (Function(lambda x: (x, "label")), "'output_1' is not"),
    ],
)
def test_a_failed_export_or_check_leaves_the_old_file(module, words):
    Path("m.onnx").write_text("old")
    with pytest.raises(tw.ModelError, match=words):
        tw.export_onnx(module, torch.ones(4, 3), "m.onnx", dynamic_axes={0: "n"})
    assert os.listdir() == ["m.onnx"]
    assert Path("m.onnx").read_text() == "old"


def test_the_lengths_to_check_can_be_chosen():
    report = tw.export_onnx(
        BRANCHES, torch.ones(4, 3), "m.onnx", dynamic_axes={0: "n"}, check_lengths={"n": [2, 5]}
    )
    assert report.notes == ("The export holds only up to n=5.", "Also checked at n=2 and 5.")


def test_a_failed_check_names_the_layer():
    two_faced = Function(lambda x: x * (1.1 if torch.onnx.is_in_onnx_export() else 1.2))
    with pytest.raises(tw.ModelError, match="First divergence: 1") as caught:
        tw.export_onnx(nn.Sequential(nn.Tanh(), two_faced, nn.Tanh()), torch.ones(2), "m.onnx")
    assert caught.value.report.first_divergence.name == "1"
    assert os.listdir() == []


def test_a_program_is_checked_along_its_own_dynamic_axes():
    program = torch.export.export(network(), (image(),), dynamic_shapes=({0: torch.export.Dim("n")},))
    (note,) = tw.export_onnx(program, image(), "m.onnx").notes
    assert note.endswith("=4 and 1.")


@pytest.mark.parametrize(
    ("path", "keywords", "words"),
    [
        ("m.pt", {}, r"ends in \.onnx"),
        ("nowhere/m.onnx", {}, "no folder"),
        ("m.onnx", {"input_names": ["a", "b"]}, "one distinct name"),
        ("m.onnx", {"output_names": ["input"]}, "both an input and an output"),
        ("m.onnx", {"dynamic_axes": {"x": {0: "n"}}}, "of 'input'"),
        ("m.onnx", {"dynamic_axes": {2: "n"}}, "no axis 2"),
        ("m.onnx", {"dynamic_axes": {0: "n", 1: "n"}}, "one length"),
        ("m.onnx", {"check_lengths": {"n": [3]}}, "no dynamic dimension"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(path, keywords, words):
    with pytest.raises(tw.TensorwayError, match=words):
        tw.export_onnx(nn.ReLU(), torch.ones(2, 3), path, **keywords)
    assert os.listdir() == []


def test_an_export_is_checked_beyond_a_length_at_which_the_module_branches(tmp_path):
    class Windowed(nn.Module):
        def forward(self, x):
            return (x[:, -64:] if x.shape[1] > 64 else x).mean(1)

    arguments = Windowed(), torch.randn(2, 16), tmp_path / "m.onnx"
    with pytest.raises(tw.ExportError, match="at tokens=65"):
        tw.export_onnx(*arguments, dynamic_axes={1: "tokens"})
    report = tw.export_onnx(*arguments, dynamic_axes={1: "tokens"}, check_lengths={"tokens": [64]})
    assert "The export holds only up to tokens=64." in report.notes


def test_a_padded_transformer_encoder_is_no_false_alarm(tmp_path):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    inputs = {
        "src": torch.randn(2, 5, 8),
        "src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]]),
    }
    assert tw.export_onnx(encoder, inputs, tmp_path / "m.onnx").ok
    assert torch.backends.mha.get_fastpath_enabled()


def test_nan_alone_verifies_nothing(tmp_path):
    with pytest.raises(tw.ExportError, match="all NaN"):
        tw.export_onnx(nn.Linear(2, 2), torch.full((1, 2), torch.nan), tmp_path / "m.onnx")


def test_an_unmatched_layer_before_a_divergence_is_named_as_a_suspect(tmp_path):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.step, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

        def forward(self, x):
            return self.head(self.step(self.step(x)))

    module, x = Twice(), torch.ones(2, 4)
    tw.export_onnx(module, x, tmp_path / "m.onnx")
    module.step.weight.data += 0.3
    report = tw.compare(module, tmp_path / "m.onnx", x, layers=True)
    assert report.first_divergence.suspects == ("step#2", "step")
    assert "or an unmatched layer before it" in str(report)
