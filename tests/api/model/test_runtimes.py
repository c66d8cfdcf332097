"""The Runtime and Runner protocols: ours pass the suite, faulty ones fail it, and plugins are found."""

import shutil
import textwrap
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
import torch

import tensorway as tw
from tensorway.testing import check_runtime

from support import ROOT, models, run_python

A = np.arange(6, dtype=np.float32).reshape(2, 3)
CASES = [({"a": a, "b": a + 1}, {"sum": 2 * a + 1, "product": a * (a + 1)}) for a in (A, -2 * A, A[:1] + 5)]


def both(a, b):
    return {"sum": a + b, "product": a * b}


class Both(torch.nn.Module):
    def forward(self, a, b):
        return both(a, b)


def onnx_file(rows="batch"):
    proto = models.sum_and_product()
    for each in (*proto.graph.input, *proto.graph.output) if rows != "batch" else ():
        each.type.tensor_type.shape.dim[0].dim_value = rows
    onnx.save(proto, "m.onnx")
    return "m.onnx"


STREAMS = {"NUM_STREAMS": 2, "ENABLE_HYPER_THREADING": True}
OURS = {
    "ort": lambda: check_runtime("ort", onnx_file(), CASES),
    "openvino": lambda: check_runtime("openvino", onnx_file(), CASES),
    "openvino, static": lambda: check_runtime("openvino", onnx_file(2), CASES[:2]),
    "openvino, streams": lambda: check_runtime("openvino", onnx_file(), CASES, options=STREAMS),
    "torch": lambda: check_runtime("torch", Both(), CASES),
    "jax": lambda: check_runtime("jax", jax.jit(both), CASES),
    "numpy": lambda: check_runtime("numpy", both, CASES),
}


@pytest.mark.parametrize("name", OURS)
def test_our_runtimes_pass_the_suite(name):
    OURS[name]()


class Arena(tw.Runtime, tw.Runner):
    """It keeps its inputs and outputs in itself, as most engines do."""

    name, reuses_outputs = "arena", True
    inputs = tuple(tw.ValueInfo(name, tw.float32, ("batch", 3)) for name in "ab")
    outputs = tuple(tw.ValueInfo(name, tw.float32, ("batch", 3)) for name in ("sum", "product"))

    def load(self, source, device, options):
        if device != "cpu":
            raise tw.DeviceError("the CPU only")
        if source != "model" or options:
            raise tw.ArgumentError("no such model or option")
        self.memory = np.empty((2, 2, 3), np.float32)
        return self

    def run(self, inputs, options):
        self.given = inputs
        results = both(**self.given)  # read once, so that a race gives wrong values and no error
        total, product = self.memory[:, : len(results["sum"])]
        total[...], product[...] = results.values()
        return [total, product]


def run_and(action):
    def run(self, inputs, options):
        results = Arena.run(self, inputs, options)
        action(inputs, options, results)
        return results

    return run


def swallowing(self, inputs, options):
    try:
        return Arena.run(self, inputs, options)
    except KeyboardInterrupt:
        return Arena.run(self, inputs, options)


def ignoring_strides(self, inputs, options):
    return Arena.run(
        self, {name: each.ravel("K").reshape(each.shape) for name, each in inputs.items()}, options
    )


def filling_any_buffer(self, inputs, options):
    for each in options.into.values():
        each.numpy().fill(1)
    return both(**inputs)


def stalling(self, inputs, options):
    self.is_spoilt = getattr(self, "is_spoilt", False) or options.timeout == 1e-6
    return [each * (not self.is_spoilt) for each in Arena.run(self, inputs, options)]


FAULTS = {
    "values": {"outputs": (tw.ValueInfo("sum", tw.float32, (7, 3)), Arena.outputs[1])},
    "sharing": {"run": run_and(lambda inputs, *_: inputs["a"].fill(0))},
    "layouts": {"run": ignoring_strides},
    "ownership": {"reuses_outputs": False},
    "selection": {"outputs": (), "run": filling_any_buffer},
    "threads": {"thread_safe": True},
    "interrupts": {"run": swallowing},
    "timeouts": {"cancels": True, "run": stalling},
    "errors": {"load": lambda self, source, device, options: Arena.load(self, source, "cpu", options)},
}


def test_the_flags_alone_make_such_an_engine_safe():
    check_runtime(Arena, "model", CASES)


@pytest.mark.parametrize("check", tw.testing.RUNTIME_CHECKS)
def test_each_check_finds_its_fault(check):
    with pytest.raises(AssertionError, match=f"arena fails 1 of 1 checks:\n  {check}: (?!\\w+Error)"):
        check_runtime(type("Faulty", (Arena,), FAULTS[check]), "model", CASES, check)


@pytest.mark.parametrize("cases", [CASES[:1], [CASES[0]] * 2, [A, A], None])
def test_cases_that_could_prove_nothing_are_refused(cases):
    with pytest.raises(tw.ArgumentError, match="cases"):
        check_runtime(Arena, "model", cases)


def test_a_runner_that_takes_turns_is_not_entered_from_within():
    model = tw.Model("model", type("Nested", (Arena,), {"run": lambda *_: model(A, A)})())
    with pytest.raises(tw.ModelError, match="within its own call"):
        model(A, A)


def test_a_runner_that_breaks_the_protocol_is_named():
    with pytest.raises(tw.ModelError, match="list of the 2 outputs"):
        tw.Model("model", type("Short", (Arena,), {"run": lambda *_: [A]})())(A, A)


def test_a_length_of_minus_one_is_free():
    inputs = tuple(tw.ValueInfo(name, tw.float32, (-1, 3)) for name in "ab")
    assert tw.Model("model", type("Free", (Arena,), {"inputs": inputs})())(A, A).sum.shape == (2, 3)


def test_a_plugins_own_error_about_a_folder_is_kept():
    def load(*_):
        raise KeyError("variables")

    runtime = type("Folder", (Arena,), {"load": load})()
    with pytest.raises(tw.ModelError, match="KeyError: 'variables'"):
        tw.Model(".", runtime)
    with pytest.raises(tw.ModelNotFoundError):
        tw.Model("absent", runtime)


def test_reused_outputs_and_gradients_are_copied_in_a_layer_too():
    def vjp(self, inputs, wanted, parameters):
        def pullback(given):
            self.memory[0] = given["sum", 0]
            return {("a", 0): self.memory[0]}

        return dict(zip(("sum", "product"), self.run(inputs, None), strict=True)), pullback

    layer = tw.Model("model", type("Learning", (Arena,), {"vjp": vjp})()).as_torch()
    a = torch.ones(2, 3, requires_grad=True)
    first, second = layer(a, A).sum, layer(a, -A).sum
    gradients = [
        torch.autograd.grad(y, a, torch.full((2, 3), n))[0] for y, n in ((first, 2.0), (second, 3.0))
    ]
    assert (first.tolist(), [each.mean() for each in gradients]) == ((A + 1).tolist(), [2, 3])


def test_a_runtime_can_ask_for_trust():
    runtime = type("Unpickling", (Arena,), {"runs_code": lambda *_: True})()
    with pytest.raises(tw.ModelError, match="trusted=True"):
        tw.Model("model", runtime)
    assert tw.Model("model", runtime, trusted=True).runtime == "arena"


def test_plugins_are_loaded_when_needed_and_a_broken_one_hides_nothing():
    shutil.copytree(ROOT / "examples/plugin/minibuf", "minibuf")
    Path("minibuf-1.dist-info").mkdir()
    Path("minibuf-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: minibuf\nVersion: 1\n")
    entries = """
        [tensorway.backends]
        minibuf = minibuf.backend:MinibufBackend
        [tensorway.runtimes]
        broken = absent:Runtime
        minibuf = minibuf.runtime:MinibufRuntime
        other = minibuf.runtime:MinibufRuntime
    """
    Path("minibuf-1.dist-info/entry_points.txt").write_text(textwrap.dedent(entries))
    Path("m.MINIBUF").write_text('{"weights": [[2]], "bias": [1]}')
    onnx_file()
    code = """
        import pickle, sys, warnings, numpy as np, tensorway as tw
        tw.Model("m.onnx"), tw.Model(np.negative)
        print("minibuf" in sys.modules)
        with warnings.catch_warnings(record=True) as caught:
            print(pickle.loads(pickle.dumps(tw.Model("m.MINIBUF")))([[3]]).y.tolist(), caught[0].message)
        for name in ("broken", "other", "absent"):
            try:
                tw.Model("m.MINIBUF", name)
            except tw.TensorwayError as error:
                print(type(error).__name__, error)
    """
    loaded, ran, broken, misnamed, unknown = run_python(code).splitlines()
    assert loaded == "False"
    assert ran.startswith("[[7.0]] cannot load the plugin 'broken'")
    assert broken.startswith("PluginError cannot load the plugin 'broken' (absent:Runtime, from minibuf 1)")
    assert "must have the name of its entry point" in misnamed
    assert unknown.endswith("litert, numpy, broken, minibuf, other.")
