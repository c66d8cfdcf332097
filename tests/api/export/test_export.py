import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import tensorway as tw

from support.command import refusal, tensorway
from support.exporting import as_json_here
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


def test_an_input_may_be_returned_written_to_or_unused_and_an_output_named_as_a_value_inside():
    module = Function(
        lambda a, b, unused: {"all": (a, b.relu_(), *[a + 1] * 2, torch.ones(2)), "relu": a.relu().tanh()}
    )
    inputs = (torch.ones(2), -torch.ones(2), torch.ones(1))
    assert tw.export_onnx(module, inputs, "m.onnx").ok
    assert inputs[1].tolist() == [-1, -1]
    assert list(signature("m.onnx"))[-1] == "relu"
    assert tw.compare(module, "m.onnx", inputs).ok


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

    wrong = nn.Sequential(nn.Linear(64, 64), Function(lambda x: x + torch.onnx.is_in_onnx_export()))
    with pytest.raises(tw.ExportError, match=r"m\.rejected\.onnx"):
        tw.export_onnx(wrong, torch.ones(1, 64), "m.onnx")
    assert tw.compare(module, "m.onnx").ok
    torch.testing.assert_close(
        tw.Model("m.rejected.onnx")(torch.ones(1, 64))[0], wrong(torch.ones(1, 64)) + 1
    )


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
    assert set(os.listdir()) <= {"m.onnx", "m.rejected.onnx"}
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
    assert os.listdir() == ["m.rejected.onnx"]
    assert str(caught.value).endswith("The rejected export is 'm.rejected.onnx'.")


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
        ("m.onnx", {"dynamic_axes": {0: "n", 1: "2*n"}}, "comes to 4 in the example"),
        ("m.onnx", {"dynamic_axes": {"input": "n"}}, "or a list such as"),
        ("m.onnx", {"dynamic_axes": {"output": [2]}}, "the output 'output' has shape"),
        ("m.onnx", {"other_examples": [torch.ones(2)]}, "another dtype, rank"),
        ("m.onnx", {"other_examples": torch.ones(2, 3)}, "a list of examples"),
        ("m.onnx", {"check": False, "atol": 1}, "check=False leaves out"),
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


def test_a_branch_on_a_sum_of_lengths_is_checked_too():
    module = Function(
        lambda a, b, both: a.sum() + b.sum() + both[:20].sum() * (2 if both.shape[0] > 20 else 1)
    )
    axes = {"input_0": {0: "a"}, "input_1": {0: "b"}, "input_2": {0: "a+b"}}
    with pytest.raises(tw.ExportError, match="at a=18"):
        tw.export_onnx(module, (torch.ones(2), torch.ones(3), torch.ones(5)), "m.onnx", dynamic_axes=axes)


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


class Memory:
    """A cache of a class that PyTorch does not know."""

    def __init__(self, *layers):
        self.layers, self.owner, self.steps = list(layers), self, 0


class Attend(nn.Module):
    def forward(self, x, mask, memory):
        memory.layers = [torch.cat([each, x], 1) for each in memory.layers]
        memory.steps += 1
        return {"y": (memory.layers[0] * mask).sum(1), "memory": memory}


def attending(batch, past, seq):
    memory = Memory(torch.rand(batch, past), torch.rand(batch, past))
    return {"x": torch.rand(batch, seq), "mask": torch.rand(batch, past + seq), "memory": memory}


def test_a_cache_of_any_class_is_exported_by_its_prefix_and_left_untouched():
    inputs = attending(2, 4, 3)
    layers, before = inputs["memory"].layers, [each.clone() for each in inputs["memory"].layers]
    axes = {0: "batch", "x": {1: "seq"}, "mask": {1: "past+seq"}, "memory": {1: "past"}}
    report = tw.export_onnx(Attend(), inputs, "m.onnx", dynamic_axes=axes, check_lengths={"batch": [2]})
    assert set(report.notes) == {
        "No other length of 'batch' was asked for, so none was tried.",
        "Also checked at seq=6 and 2.",
        "Also checked at past=8 and 3.",
    }
    assert (inputs["memory"].layers is layers, inputs["memory"].steps) == (True, 0)
    torch.testing.assert_close(layers, before)

    other = attending(3, 1, 5)
    for sides in ((Attend(), "m.onnx"), ("m.onnx", Attend())):
        compared = tw.compare(*sides, other, layers=True)
        assert (compared.ok, len(compared.outputs)) == (True, 3)
    y, memory = tw.Model("m.onnx")(**other)
    expected = Attend()(**other)
    torch.testing.assert_close((y, memory["layers"]), (expected["y"], expected["memory"].layers))


def test_state_that_has_no_name_is_left_untouched_too():
    class Tagged(dict):
        pass

    def spoil(x, tagged, generator):
        tagged.seen.append(generator.random())
        return x + 1

    tagged, generator = Tagged(), np.random.default_rng(0)
    tagged.seen = []
    tw.export_onnx(Function(spoil), (torch.ones(2), tagged, generator), "m.onnx")
    assert (tagged.seen, generator.random()) == ([], np.random.default_rng(0).random())


def test_examples_show_which_axes_are_dynamic_and_how_they_relate():
    others = [attending(3, 5, 1), attending(2, 0, 4)]
    report = tw.export_onnx(Attend(), attending(2, 4, 3), "m.onnx", other_examples=others)
    assert report.notes[0] == "Also checked on 2 other examples."
    declared = signature("m.onnx")
    assert [declared[name] for name in ("x", "mask", "memory.layers.1")] == [
        ["batch", "x_1"],
        ["batch", "x_1+memory_1"],
        ["batch", "memory_1"],
    ]


def test_axes_may_be_listed_and_outputs_named_as_in_pytorch():
    module = Function(lambda a, b, c: (torch.cat([a + b, c]), c.sum(0)))
    axes = {"input_0": [0], "input_1": [0], "input_2": [0], "output_0": {0: "rows"}}
    tw.export_onnx(
        module, (torch.ones(2, 4), torch.ones(2, 4), torch.ones(3, 4)), "m.onnx", dynamic_axes=axes
    )
    assert [shape[0] for shape in signature("m.onnx").values()] == ["batch", "batch", "input_2_0", "rows", 4]


def test_an_output_whose_declared_shape_is_wrong_fails_the_check():
    axes = {0: "n", "output": {0: "n"}}
    with pytest.raises(tw.ExportError, match=r"declares output: float32\[n\], but gives the shape \[8\]"):
        tw.export_onnx(Function(lambda x: x.repeat(2)), torch.ones(4), "m.onnx", dynamic_axes=axes)


def test_an_lstm_declares_its_dynamic_time_axis_and_takes_its_state_nested():
    lstm, state = nn.LSTM(4, 3, batch_first=True), (torch.rand(1, 2, 3), torch.rand(1, 2, 3))
    tw.export_onnx(lstm, (torch.rand(2, 5, 4), state), "m.onnx", dynamic_axes={"input": {1: "time"}})
    model, x, buffer = tw.Model("m.onnx"), torch.rand(2, 9, 4), torch.empty(2, 9, 3)
    assert model.outputs[0].shape == (2, "time", 3)
    y, (h, c) = model.run((x, state), into={"output_0": buffer})
    assert y is buffer
    torch.testing.assert_close((y, (h, c)), lstm(x, state))


@pytest.mark.filterwarnings("ignore:A model attribute")
def test_a_failure_of_pytorchs_exporter_is_got_around_and_noted(monkeypatch):
    def attend(x):  # as T5 does
        heads = x.view(2, 5, 2, 4).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(
            heads, heads, heads, x.new_zeros(1, 2, 5, 5) + bias
        )
        return mixed.transpose(1, 2).contiguous().reshape(2, 5, -1)

    bias = torch.zeros(1, requires_grad=True)
    monkeypatch.setattr(torch.onnx.ONNXProgram, "optimize", lambda self: 1 / 0)
    attention, optimizer = tw.export_onnx(Function(attend), torch.rand(2, 5, 8), "m.onnx").notes
    assert attention.endswith("again with the math kernel for attention.")
    assert "ZeroDivisionError" in optimizer


def test_the_check_can_be_left_out():
    report = tw.export_onnx(BRANCHES, torch.ones(4, 3), "m.onnx", dynamic_axes={0: "n"}, check=False)
    assert (report.notes, report.outputs) == (("The export was not checked.",), {})
    assert tw.Model("m.onnx")(torch.ones(8, 3))[0].max() == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_by_name():
    script = torch.jit.trace(nn.ReLU(), torch.ones(2))
    for module, words in ((script, "the module is"), (nn.Sequential(script), "'0' is")):
        with pytest.raises(tw.ExportError, match=f"TorchScript, which {words}"):
            tw.export_onnx(module, torch.ones(2), "m.onnx")


def test_the_command_exports_a_trusted_program_and_checks_its_own_dynamic_axes():
    shapes = ({0: torch.export.Dim("n")},)
    torch.export.save(
        torch.export.export(nn.Linear(3, 2), (torch.ones(2, 3),), dynamic_shapes=shapes), "m.pt2"
    )
    assert "--trusted" in refusal("convert", "m.pt2", "m.onnx")
    refused = tensorway("convert", "m.pt2", "m.onnx", "--trusted", "--dtype", "float16", code=2)
    assert "--dtype is for tensor files" in refused.stderr
    assert as_json_here("convert", "m.pt2", "m.onnx", "--trusted")["notes"][0].endswith("=4 and 1.")
    assert tw.compare(tw.Model("m.pt2", trusted=True), "m.onnx", torch.rand(5, 3)).ok
