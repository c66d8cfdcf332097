"""bridge on plain modules."""

import copy
import gc
import json
import os
import shutil
import threading
import weakref
from collections import namedtuple
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

import tensorway as tw

Scores = namedtuple("Scores", "best rest")


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.drop = nn.Linear(3, 2), nn.Dropout()
        self.unused = nn.Parameter(torch.ones(2))
        self.labels, self.lock = ["no", "yes"], threading.Lock()
        self.register_forward_pre_hook(lambda module, args: (args[0] + 1, *args[1:]))

    def forward(self, x, extra, power=1, mask=None, *, negate=False):
        y = self.drop(self.head(x + extra["shift"])) ** power
        return Scores(y.argmax(-1), {"all": [-y if negate else y], "none": None, "empty": ()})

    def label(self, x):
        return [self.labels[each] for each in self(x, {"shift": x}, 3).best[:, 0]]


def inputs(batch, length):
    return torch.randn(batch, length, 3), {"shift": torch.randn(batch, length, 3)}, 3


@pytest.fixture(scope="module")
def scorers():
    """A copy of the original, the stand-in, and what is left of the original's weights."""
    torch.manual_seed(0)
    original, twin = Scorer(), Scorer().eval()
    twin.load_state_dict(original.state_dict())
    fast = tw.bridge(original, inputs(1, 4))
    assert original.training
    assert "forward" not in vars(original)
    torch.testing.assert_close(original.state_dict(), twin.state_dict(), rtol=0, atol=0)
    return twin, fast, [weakref.ref(each.untyped_storage()) for each in original.parameters()]


def test_the_stand_in_has_the_arguments_results_attributes_and_methods(scorers):
    original, fast, _ = scorers
    x, extra, power = inputs(5, 7)
    for found in (fast(x, extra, power), fast(power=3, extra=extra, x=x, mask=None, negate=False)):
        assert (type(found), type(found.rest["all"])) == (Scores, list)
        torch.testing.assert_close(found, original(x, extra, power))
    assert isinstance(fast, Scorer)
    assert fast.to("cpu").eval().label(x) == original.label(x)
    assert (fast.head.weight.shape, fast.bridged.model.runtime) == ((2, 3), "ort")


def test_the_weights_are_neither_kept_nor_usable(scorers):
    _, fast, weights = scorers
    gc.collect()
    assert [each() for each in weights] == [None] * 3
    for use in (lambda: fast.head(torch.ones(3)), fast.half, fast.state_dict, fast.head.weight.tolist):
        with pytest.raises(tw.ModelError, match=r"no weights, so '(head\.weight|unused)'"):
            use()
    with pytest.raises(tw.TensorwayError):
        tw.convert(fast.head.weight, "numpy")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"power": 2}, "fixed power=3, but the call has 2"),
        ({"power": torch.tensor(3)}, "fixed power=3, but the call has a tensor"),
        ({"power": 1}, "made with 'power'"),
        ({"negate": True}, "lacks the argument 'negate'"),
        ({"mask": torch.ones(2)}, "lacks the argument 'mask'"),
        ({"extra": {"shift": torch.ones(2, 2, 3), "scale": 2}}, r"lacks the argument 'extra\.scale'"),
        ({"x": torch.ones(2, 2, 4)}, "'x'.* must have length 3"),
    ],
)
def test_an_argument_that_the_export_fixed_or_lacks_is_named(scorers, change, words):
    with pytest.raises(tw.InputError, match=words):
        scorers[1](**dict(zip(("x", "extra", "power"), inputs(2, 2), strict=True)) | change)


def test_a_part_is_swapped_in_saved_and_loaded_without_an_export(monkeypatch):
    parent, x = nn.Sequential(nn.Embedding(9, 3), nn.Linear(3, 2)), torch.tensor([[1, 2], [3, 8]])
    table, expected = parent[0], parent(x)
    tw.bridge(table, torch.tensor([[0]]), path="table")
    assert sorted(os.listdir("table")) == ["model.bridge.json", "model.onnx"]
    monkeypatch.delattr(torch.onnx, "export")
    for runtime in ("ort", "openvino"):
        parent[0] = tw.bridge(table, torch.tensor([[4, 5, 6]]), runtime, "table")
        torch.testing.assert_close(copy.deepcopy(parent)(x), expected)
        for index in (9, -1):
            for ids in (torch.tensor([[0, index]]), torch.tensor([[0] * 99 + [index]]), [[index]]):
                with pytest.raises(tw.InputError, match=f"'input' holds the index {index}, .* 0 to 8"):
                    parent[0](ids)
    table.weight.data[7] += 1  # which no example reads
    with pytest.raises(tw.FileError, match="other weights"):
        tw.bridge(table, x, path="table")


class Times(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([2.0, 3.0]))
        self.window = 100

    def forward(self, x, flag=False):
        return x * self.weight


@pytest.fixture
def stored():
    graph = """<ir_version: 10, opset_import: ["": 20]> times (float[batch, 2] x) => (float[batch, 2] output)
        <float[2] weight = {2, 3}> { output = Mul(x, weight) }"""
    onnx.save(onnx.parser.parse_model(graph), "times.onnx")
    return Path(shutil.copy(Path(__file__).parent / "stored" / "format-1.bridge.json", "times.bridge.json"))


def test_format_1_loads_with_its_notes_and_limits(stored):
    fast = tw.bridge(Times(), torch.ones(1, 2), path="times.onnx")
    assert (fast(torch.ones(3, 2))[2].tolist(), fast.bridged.notes) == ([2, 3], ("Also checked at batch=3.",))
    with pytest.raises(tw.InputError, match="'x' has length 9001 on axis 0, and the export holds up to 9000"):
        fast(torch.ones(9001, 2))


def test_a_saved_bridge_that_does_not_fit_is_refused_and_left(stored):
    def refused(words, module=None, flag=False, **keywords):
        with pytest.raises(tw.FileError, match=words):
            tw.bridge(module or Times(), (torch.ones(1, 2), flag), path="times.onnx", **keywords)

    class Changed(Times):
        def forward(self, x, flag=False):
            return x + self.weight

    before, manifest = Path("times.onnx").read_bytes(), json.loads(stored.read_text())
    refused("differs in 'flag'", flag=True)
    refused("axis 1 of 'x' fixed", dynamic_axes={1: "width"})
    refused("other results", Changed())
    (narrow := Times()).window = 50  # which the example would not show
    refused("exported with window=100, and the module has 50", narrow)
    for text, words in (
        (json.dumps(manifest | {"format": 2}), "format 2"),
        ("{", "damaged"),
        ("[]", "damaged"),
    ):
        stored.write_text(text)
        refused(words)
    stored.unlink()
    refused(r"no times\.bridge\.json")
    assert Path("times.onnx").read_bytes() == before


class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[1] < 6 else x * 3


def test_a_guessed_axis_that_fails_its_check_is_fixed_and_noted():
    fast = tw.bridge(Branching(), torch.ones(2, 4))
    assert "differs from the module at x_1=8" in fast.bridged.notes[0]
    assert fast(torch.ones(7, 4)).sum() == 56
    with pytest.raises(tw.InputError, match="axis 1 must have length 4"):
        fast(torch.ones(2, 8))


def test_what_cannot_be_bridged_is_refused_before_any_export():
    class Appending(nn.Module):
        def forward(self, x, seen):
            seen.append(x)
            return x + len(seen)

    seen = []
    with pytest.raises(tw.ExportError, match="changes its argument 'seen'"):
        tw.bridge(Appending(), (torch.ones(2), seen))
    assert seen == []
    with pytest.raises(tw.ArgumentError, match=r"takes a torch\.nn\.Module"):
        tw.bridge(torch.relu, torch.ones(2))
    with pytest.raises(tw.ArgumentError, match="one that runs ONNX"):
        tw.bridge(nn.ReLU(), torch.ones(2), "torch")


class Step(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x, state):
        self.change(x, state)
        return x * 2, state["h"]


@pytest.mark.parametrize(
    "change",
    [
        lambda x, state: state.update(h=state["h"] + x),
        lambda x, state: state["h"].add_(x),
        lambda x, state: state.update(steps=state["steps"] + 1),
    ],
)
def test_a_module_that_keeps_its_state_in_an_argument_is_refused(change):
    state = {"h": torch.zeros(2), "steps": 0}
    with pytest.raises(tw.ExportError, match="changes its argument 'state'"):
        tw.bridge(Step(change), (torch.ones(2), state))
    assert (state["h"].tolist(), state["steps"]) == ([0, 0], 0)


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_the_original_is_as_it_was_and_a_length_that_it_refuses_is_refused():
    class Watched(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.shapes, self.maps = [], [torch.ones(1, requires_grad=True) * 2]

        def forward(self, x, activation):
            assert x.shape[0] <= 5
            self.calls += 1
            self.rank = x.ndim
            self.shapes.append(x.shape[1])
            return activation(x)

    original, activation = Watched(), nn.ReLU()
    fast = tw.bridge(original, (torch.ones(2, 3), activation), dynamic_axes={0: "n"})
    assert (original.calls.item(), original.shapes, hasattr(original, "rank")) == (0, [], False)
    assert fast(-torch.ones(5, 3), activation).sum() == 0
    with pytest.raises(tw.InputError, match="holds up to 5"):
        fast(torch.ones(6, 3), activation)
