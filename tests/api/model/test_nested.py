"""A model with dotted names takes and returns their nesting."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto, helper

import tensorway as tw


def negating(names):
    def declared(each):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"]) for name in each]

    nodes = [helper.make_node("Neg", [source], [result]) for source, result in names.items()]
    graph = helper.make_graph(nodes, "negating", declared(names), declared(names.values()))
    return tw.Model(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)]))


@pytest.fixture(scope="module")
def model():
    return negating({"x": "y", "state.0": "state.0_out", "state.1.h": "state.1.h_out", "z": "attn_out"})


A, B, C, D = np.arange(1, 5, dtype=np.float32).reshape(4, 1)


def test_a_nested_call_is_answered_nested_and_its_state_can_be_fed_back(model):
    state = (B, {"h": C})
    for out in (model(A, state, D), model(A, state, z=D), model({"x": A, "state": state, "z": D})):
        assert dict(out) == {"y": -A, "state": (-B, {"h": -C}), "attn_out": -D}
        assert out["state.1.h_out"] == -C
    assert model(A, out.state, D).state == state


def test_a_flat_call_stays_flat_and_answers_to_prefixes(model):
    out = model(A, B, C, D)
    assert list(out) == [-A, -B, -C, -D]
    assert (out.state, out["state.1"]) == ((-B, {"h": -C}), {"h": -C})
    assert dict(pickle.loads(pickle.dumps(out))) == dict(out)
    with pytest.raises(tw.NoSuchOutputError):
        out["stat"]


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"state": (B,)}, r"missing input 'state\.1\.h'"),
        ({"state": (B, {"h": C, "c": C})}, r"no input 'state\.1\.c'"),
        ({"state": (B, {"h": C}), "state.0": B}, "given twice"),
    ],
)
def test_a_nest_that_does_not_fit_is_refused_by_name(model, keywords, words):
    with pytest.raises(tw.InputError, match=words):
        model(x=A, z=D, **keywords)


def test_a_numbered_name_from_an_older_exporter_still_takes_a_list():
    assert negating({"input.1": "out.3"})([1, 2])["out.3"].tolist() == [-1, -2]
