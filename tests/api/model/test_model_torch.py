import collections
import dataclasses
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import tensorway as tw

from support.frameworks import TYPES, assert_same, make, read
from support.interrupts import interrupted_everywhere

A = np.arange(6, dtype=np.float32).reshape(2, 3)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Scale(nn.Module):
    def forward(self, x, factor: float = 2.0):
        return x * factor


@pytest.mark.parametrize("framework", TYPES)
def test_a_module_answers_in_the_callers_framework_without_a_copy(framework):
    layer = nn.Linear(3, 4)
    with tw.no_copies(), tw.trace_copies() as trace:
        (y,) = tw.Model(layer)(make(framework, A))
    assert isinstance(y, TYPES[framework])
    assert_same(read(y), read(layer(torch.from_numpy(A))))
    assert not trace


def test_inputs_follow_the_signature_of_forward():
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(Scale())
    for module in (Scale(), scripted):
        model = tw.Model(module)
        assert [(each.name, each.optional) for each in model.inputs] == [("x", False), ("factor", True)]
        assert_same(model(A).output, 2 * A)
        assert_same(model({"factor": 3.0, "x": A[::-1]})[0], 3 * A[::-1])
        for args, kwargs, words in [
            ((), {}, "missing input 'x'"),
            ((A,), {"y": 1}, "no input 'y'"),
            ((A, 1, 2), {}, "3 inputs"),
        ]:
            with pytest.raises(tw.InputError, match=words):
                model(*args, **kwargs)


def test_variadic_and_nested_inputs_arrive_as_tensors():
    class Total(nn.Module):
        def forward(self, first, *more, weight=1, **named):
            return weight * torch.stack([*first["parts"], *more, *named.values()]).sum(0)

    model = tw.Model(Total())
    assert_same(model({"parts": [A, A]}).output, 2 * A)
    assert_same(model({"parts": [A]}, A, A, weight=2, extra=make("ort", A)).output, 8 * A)


@dataclasses.dataclass
class Result:
    low: object
    high: object


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: (x + 1, x + 2), ["output_0", "output_1"]),
        (lambda x: {"low": x + 1, "high": x + 2}, ["low", "high"]),
        (lambda x: collections.namedtuple("R", "low high")(x + 1, x + 2), ["low", "high"]),
        (lambda x: Result(x + 1, x + 2), ["low", "high"]),
        (lambda x: torch.aminmax(torch.stack([x + 1, x + 2]), dim=0), ["min", "max"]),
    ],
)
def test_outputs_are_named_after_what_forward_returns(function, names):
    model = tw.Model(Apply(function))
    assert list(model(A).keys()) == names
    (high,) = model.run(A, [names[1]])
    assert_same(high, A + 2)
    with pytest.raises(tw.NoSuchOutputError, match="logits"):
        model.run(A, ["logits"])


def test_nested_outputs_are_converted_and_the_rest_left_alone():
    out = tw.Model(Apply(lambda x: {"states": (x + 1, [x + 2]), "steps": 3, "loss": None}))(A)
    assert_same(out.states[1][0], A + 2)
    assert (out.steps, out.loss) == (3, None)


def test_a_training_module_runs_in_evaluation_mode_and_is_left_training():
    module = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.9), nn.Identity().eval())
    np.testing.assert_allclose(tw.Model(module)(A).output, A, rtol=1e-4)
    assert [part.training for part in module.modules()] == [True, True, True, False]
    assert module[0].num_batches_tracked == 0


def test_a_call_that_ends_does_not_switch_another_back_to_training():
    both_inside, first_done = threading.Barrier(2), threading.Event()

    def wait(x):
        both_inside.wait(30)
        if x[0, 0]:
            first_done.wait(30)
        return x

    module = nn.Sequential(Apply(wait), nn.Dropout(1.0))
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(tw.Model(module), A + 1)
        tw.Model(module)(A)
        first_done.set()
        assert_same(second.result().output, A + 1)
    assert module[1].training


@pytest.mark.parametrize("state", [torch.zeros(2, 3), torch.from_numpy(np.zeros_like(A))])
@pytest.mark.parametrize("framework", TYPES)
def test_a_later_call_never_overwrites_an_output(state, framework):
    model = tw.Model(Apply(lambda x: state.copy_(x)[1:]), returns=framework)
    with tw.trace_copies() as trace:
        (first,) = model(A)
    model(A + 100)
    assert_same(read(first), A[1:])
    assert [each.nbytes for each in trace] == [12]


@pytest.mark.parametrize("framework", TYPES)
def test_an_output_is_never_a_view_of_the_input(framework):
    x = make(framework, A)
    (y,) = tw.Model(nn.Flatten(0))(x)
    tw.convert(x, "numpy")[...] = 0
    assert_same(read(y), A.ravel())


def test_outputs_that_are_views_of_a_fresh_result_are_not_copied():
    with tw.trace_copies() as trace:
        out = tw.Model(Apply(lambda x: (x + 1).unbind()))(A)
    assert (out[1].tolist(), trace) == ([4, 5, 6], [])


def test_a_module_cannot_write_to_a_read_only_input():
    x = np.frombuffer((-A).tobytes(), np.float32)
    assert not tw.Model(nn.ReLU(inplace=True))(x).output.any()
    assert_same(x, -A.ravel())


def test_cast_inputs_follows_the_weights_and_a_failure_shows_the_inputs():
    layer = nn.Linear(3, 1)
    assert tw.Model(layer, cast_inputs=True)(A.astype(np.float64)).output.dtype == np.float32
    with pytest.raises(tw.ModelError, match=r"input: float64\[2, 3\]") as caught:
        tw.Model(layer)(A.astype(np.float64))
    assert isinstance(caught.value.__cause__, RuntimeError)
    assert layer.training


def test_into_is_filled_only_if_every_buffer_fits():
    model = tw.Model(Apply(lambda x: {"low": x + 1, "high": x + 2}))
    low = np.zeros_like(A)
    with pytest.raises(
        tw.InputError, match=r"into\['high'\] is float32\[3\], but the output is float32\[2, 3\]"
    ):
        model.run(A, into={"low": low, "high": torch.zeros(3)})
    assert not low.any()
    assert model.run(A, into={"low": low}).low is low
    assert_same(low, A + 1)


def test_a_device_that_the_module_is_not_on_is_an_error():
    with pytest.raises(tw.DeviceError, match="cuda:63"):
        tw.Model(nn.ReLU(), device="cuda:63")
    with pytest.raises(tw.DeviceError, match="weights are on meta"):
        tw.Model(nn.Linear(1, 1, device="meta"))


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("kept", [lambda: torch.zeros(2), lambda: np.zeros(2, np.float32)])
def test_state_of_any_kind_is_never_an_output(kept):
    state = kept()

    class Counter(torch.nn.Module):
        def forward(self, x):
            return state.add_(x) if isinstance(state, torch.Tensor) else state.__iadd__(1)

    model, x = tw.Model(Counter()), torch.ones(2).as_subclass(Marked)
    first = model(x).output
    model(x)
    assert first.tolist() == [1, 1]


def test_a_module_can_add_to_the_callers_cache():
    class Caching(torch.nn.Module):
        def forward(self, x, cache, names):
            cache.append(x)
            return torch.stack(cache).sum(0), names

    model, cache = tw.Model(Caching()), []
    results = [model(torch.ones(1), cache, np.array(["a"])) for _ in range(2)]
    assert [(total.item(), names[0]) for total, names in results] == [(1, "a"), (2, "a")]


def test_a_modules_own_way_to_evaluate_is_used_and_undone():
    class Noisy(torch.nn.Module):
        noise = 0.5

        def train(self, mode=True):
            self.noise = 0.5 * mode
            return super().train(mode)

        def forward(self, x):
            return x + self.noise

    module = torch.nn.Sequential(Noisy())
    module[0].resting = torch.nn.Dropout().eval()
    assert tw.Model(module)(np.zeros(1)).output == 0
    assert (module[0].noise, [part.training for part in module.modules()]) == (0.5, [True, True, False])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_frozen_script_runs_and_a_trace_is_refused():
    model = tw.Model(torch.jit.freeze(torch.jit.script(torch.nn.ReLU().eval())))
    assert model(np.array([-1.0, 2])).output.tolist() == [0, 2]
    with pytest.raises(tw.UnsupportedError, match="traced"):
        torch.jit.trace(model.as_torch(), torch.ones(2))
    with pytest.raises(tw.UnsupportedError, match="pickled"):
        pickle.dumps(model)


def test_an_interrupt_leaves_a_module_training_and_autograd_on():
    class Noisy(nn.Identity):
        noise = 1

        def train(self, mode=True):
            self.noise = int(mode)
            return super().train(mode)

    module = nn.Sequential(Noisy(), nn.Dropout(), nn.Identity().eval())
    model = tw.Model(module)
    for _ in interrupted_everywhere(lambda: model(A)):
        assert [part.training for part in module.modules()] == [True, True, True, False]
        assert (module[0].noise, torch.is_grad_enabled()) == (1, True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["scale.pt", "scale.torchscript", "scale.onnx"])
def test_a_torchscript_file_opens_only_if_it_is_trusted(name):
    torch.jit.script(Scale()).save(name)
    with pytest.raises(tw.ModelError, match="trusted=True"):
        tw.Model(name)
    assert_same(tw.Model(name, trusted=True)(A, factor=3.0).output, 3 * A)


def test_an_output_in_a_cuda_graph_is_cloned(monkeypatch):
    """There is no GPU in CI, so a tensor only claims to be on one."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    model = tw.Model(Apply(lambda x: x + 1))
    for graphs, count in (({}, 0), ({torch.device("cpu").index: object()}, 1)):
        trees = SimpleNamespace(local=SimpleNamespace(tree_manager_containers=graphs))
        monkeypatch.setitem(sys.modules, "torch._inductor.cudagraph_trees", trees)
        with tw.trace_copies() as trace:
            assert_same(model(A).output, A + 1)
        assert len(trace) == count
