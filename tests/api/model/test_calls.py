"""What Model does for every runtime: strings, extra inputs, buffers, timeouts, pickles and forks."""

import enum
import pickle
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import tensorway as tw
from tensorway._model import into

from support import models, run_python
from support.models import STRING, node, tensor
from support.systems import needs_fork

A = np.arange(6, dtype=np.float32).reshape(2, 3)
ECHO = models.unary("Identity", None, STRING, STRING)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.array(["a", None], object), r"\[1\] is None"),
        (np.array([["a", "b"], [np.nan, "c"]], object), r"\[1, 0\] is nan"),
        (np.array([None], object), r"\[0\] is None"),
        (["a", 5], r"\[1\] is 5"),
        (pa.array(["a", None]), r"\[1\] is None"),
        (pa.chunked_array([["a"], ["b", None]]), r"\[2\] is None"),
        (np.array(["a", None], np.dtypes.StringDType(na_object=None)), r"\[1\] is None"),
        (np.ma.masked_array(["a", "b"], [False, True]), r"\[1\] is None"),
    ],
)
def test_what_is_not_text_is_refused_with_its_place(value, words):
    with pytest.raises(tw.InputError, match=f"input 'x': expected strings.*index {words}"):
        tw.Model(ECHO)(value)


def test_text_of_any_class_is_its_value():
    color = enum.Enum("Color", {"RED": "red"}, type=str)
    assert tw.Model(ECHO)([color.RED, np.str_("a")]).y.tolist() == ["red", "a"]
    assert tw.Model(ECHO)(pa.array(["é"])).y.tolist() == ["é"]


def test_sequences_and_maps_of_strings_are_checked_too():
    words = helper.make_tensor_sequence_value_info("words", STRING, None)
    counted = models.model(
        [node("SequenceLength", ["words"], ["n"])], [words], [tensor("n", [], models.INT64)]
    )
    with pytest.raises(tw.InputError, match=r"input 'words'.*is None"):
        tw.Model(counted)([["a", None]])
    mapping = helper.make_map_type_proto(models.INT64, helper.make_tensor_type_proto(STRING, []))
    cast = node("CastMap", ["row"], ["y"], domain="ai.onnx.ml", cast_to="TO_STRING")
    model = tw.Model(
        models.model([cast], [helper.make_value_info("row", mapping)], [tensor("y", None, STRING)])
    )
    with pytest.raises(tw.InputError, match=r"input 'row'.*is None"):
        model(row={1: "a", 2: None})


@pytest.mark.parametrize("source", [models.sum_and_product(), lambda a, b: [a + b]], ids=["ort", "numpy"])
def test_extra_inputs_are_dropped_on_request(source):
    tokens = {"offsets": object(), "a": A, "b": A}
    with pytest.raises(tw.InputError, match=r"no input 'offsets'.*ignore_extra"):
        tw.Model(source)(tokens)
    lenient = tw.Model(source, ignore_extra=True)
    assert lenient(tokens)[0].tolist() == lenient(**tokens)[0].tolist() == (2 * A).tolist()
    assert "offsets" in tokens
    with pytest.raises(tw.InputError, match="missing input 'b'"):
        lenient(a=A, c=A)


class Negating(torch.nn.Module):
    def forward(self, x):
        return {"y": -x}


@pytest.mark.parametrize(
    "load",
    [
        lambda: tw.Model(models.unary("Neg")),
        lambda: tw.Model(models.unary("Neg"), "openvino"),
        lambda: tw.Model(models.unary("Neg", [2]), "openvino"),
        lambda: tw.Model(lambda x: {"y": -x}),
        lambda: tw.Model(lambda x: {"y": -x}, "jax"),
        lambda: tw.Model(Negating()),
    ],
)
def test_autograd_notices_a_write_to_a_buffer_that_it_saved(load):
    weight, batch = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * batch).sum()
    load().run(torch.ones(2), into={"y": batch})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Echoing(torch.nn.Module):
    def forward(self, x):
        return {"y": -x, "x": x}


def echoing(shape):
    return models.model([node("Neg", ["x"], ["y"])], [tensor("x", shape)], [tensor(n, shape) for n in "yx"])


@pytest.mark.parametrize(
    "load",
    [
        lambda: tw.Model(echoing([2, 2])),
        lambda: tw.Model(echoing([2, 2]), "openvino"),
        lambda: tw.Model(echoing(["n", 2]), "openvino"),
        lambda: tw.Model(lambda x: {"y": -x, "x": x}),
        lambda: tw.Model(lambda x: {"y": -x, "x": x}, "jax"),
        lambda: tw.Model(Echoing()),
    ],
)
@pytest.mark.parametrize(
    "buffers",
    [lambda x: {"y": x, "x": np.zeros_like(x)}, lambda x: {"y": x}, lambda x: {"x": x.T}],
    ids=["both", "other", "transposed"],
)
def test_an_output_that_is_an_input_is_right_when_a_buffer_lies_on_that_input(load, buffers):
    x = tw.empty((2, 2), "float32").numpy()  # aligned, so that JAX shares it
    x[:] = [[1, 2], [3, 4]]
    found = load().run(x, into=buffers(x))
    assert (found.x.tolist(), found.y.tolist()) == ([[1, 2], [3, 4]], [[-1, -2], [-3, -4]])


def test_a_buffers_quant_is_refused_only_if_the_output_has_another():
    stored, buffer = np.int8([1, 2]), tw.as_tensor([0.0, 0.0]).astype("int8", quant=tw.Quant(0.5))
    quantizing = tw.Model(lambda x: tw.as_tensor(x).astype("int8", quant=tw.Quant(0.25)))
    with pytest.raises(tw.InputError, match=r"into\['output'\] has Quant\(scale=0.5.*Quant\(scale=0.25"):
        quantizing.run(stored, into={"output": buffer})
    assert not buffer.numpy().any()
    plain = tw.Model(models.unary("Neg", source=onnx.TensorProto.INT8, result=onnx.TensorProto.INT8))
    assert plain.run(stored, into={"y": buffer}).y.numpy().tolist() == [-1, -2]


@pytest.mark.parametrize("runtime", ["ort", "openvino"])
@pytest.mark.parametrize("code", "ilqILQ")
def test_an_integer_dtype_is_taken_under_each_of_its_names(runtime, code):
    x, buffer = np.array([1, 2], code), np.zeros(2, code)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype.name))
    model = tw.Model(models.unary("Identity", [2], element, element), runtime)
    assert model(x).y.tolist() == model.run(x, into={"y": buffer}).y.tolist() == [1, 2]


@pytest.mark.parametrize(
    "split", [list, lambda memory: list(memory.reshape(3, -1).T)], ids=["rows", "columns"]
)
def test_many_buffers_are_not_compared_pair_by_pair(split, monkeypatch):
    tried, overlap = [], into._native.overlap
    monkeypatch.setattr(into._native, "overlap", lambda a, b: tried.append(1) or overlap(a, b))
    buffers = {f"output_{at}": each for at, each in enumerate(split(np.zeros((640, 3), np.float32)))}
    tw.Model(lambda x: [x + at for at in range(640)]).run(A[0], into=buffers)
    assert [each[0] for each in buffers.values()] == list(range(640))
    assert not tried


@settings(max_examples=60)
@given(st.lists(st.tuples(st.slices(6), st.slices(8)), min_size=2, max_size=5))
def test_buffers_are_refused_exactly_if_they_overlap(keys):
    memory, uses = np.zeros((6, 8), np.float32), np.zeros((6, 8))
    for key in keys:
        uses[key] += 1
    buffers = {str(at): memory[key] for at, key in enumerate(keys)}
    if uses.max() > 1:
        with pytest.raises(tw.InputError, match="overlap"):
            into.Destinations(buffers)
    else:
        assert into.Destinations(buffers).views.keys() == buffers.keys()


@pytest.mark.parametrize(("runtime", "shape"), [("ort", ["n"]), ("openvino", [3])])
def test_a_buffer_of_bools_is_written_in_place_whatever_it_held(runtime, shape):
    model = tw.Model(models.unary("IsNaN", shape, result=onnx.TensorProto.BOOL), runtime)
    memory = np.full(3, 7, np.uint8)
    with tw.trace_copies() as copies:
        model.run(np.float32([0, np.nan, 1]), into={"y": memory.view(bool)})
    assert (memory.tolist(), copies) == ([0, 1, 0], [])


def test_openvino_traces_each_copy_out_of_its_request():
    model, buffer = tw.Model(models.unary("Neg"), "openvino"), np.empty(3, np.float32)
    with tw.no_copies(), tw.trace_copies() as copies:
        model(A[1])
        model(np.ones(20_000, np.float32))
        model.run(A[1], into={"y": buffer})
    assert [(each.nbytes, each.file) for each in copies] == [(12, __file__)] * 2
    assert buffer.tolist() == [-3, -4, -5]


def test_a_table_is_one_input_although_a_column_has_its_name():
    points = pa.table({"x": np.float32([1, 2]), "y": np.float32([3, 4])})
    assert tw.Model(models.unary("Neg", ["n", 2]))(points).y.tolist() == [[-1, -3], [-2, -4]]
    assert tw.Model(models.unary("Neg", ["n", 1]))(points).y.tolist() == [[-1], [-2]]
    with pytest.raises(tw.InputError, match="the column of that name or the whole table"):
        tw.Model(models.unary("Neg", ["n", "m"]))(points)


@pytest.mark.parametrize("shape", [["n", 2], ["n", "m"], None])
@pytest.mark.parametrize("first", ["a", "x"])
def test_a_table_of_strings_is_one_input(shape, first):
    model = tw.Model(models.unary("Identity", shape, STRING, STRING))
    assert model(pa.table({first: ["p"], "b": ["q"]})).y.tolist() == [["p", "q"]]


def endless():
    """Many large products, which take about a second."""
    names = ["x", *(f"t{at}" for at in range(200)), "y"]
    nodes = [node("MatMul", [a, "x"], [b]) for a, b in pairwise(names)]
    return models.model(nodes, [tensor("x", [700, 700])], [tensor("y", [700, 700])])


@pytest.mark.parametrize("runtime", ["ort", "openvino"])
def test_a_timeout_stops_a_run(runtime):
    with pytest.raises(TimeoutError, match=r"stopped after 0.01 s on \(x: float32") as caught:
        tw.Model(endless(), runtime).run(np.eye(700, dtype=np.float32), timeout=0.01)
    assert isinstance(caught.value, tw.ModelTimeoutError)


def test_a_timeout_that_cannot_be_kept_is_refused():
    for model in (tw.Model(torch.nn.ReLU()), tw.Model(models.unary("Neg"), "openvino")):
        with pytest.raises(tw.UnsupportedError, match="takes no timeout"):
            model.run(A[0], timeout=1)
    for timeout in (0, -1, float("nan"), float("inf"), "1", True):
        with pytest.raises(tw.ArgumentError, match="timeout"):
            tw.Model(models.unary("Neg")).run(A[0], timeout=timeout)


@pytest.mark.parametrize("runtime", ["ort", "openvino"])
def test_a_model_from_a_file_or_bytes_pickles_with_its_settings(runtime, monkeypatch):
    proto = models.sum_and_product()
    data = proto.SerializeToString()
    Path("model").write_bytes(data)
    sources = ["model", bytearray(data), proto]
    loaded = [
        tw.Model(each, runtime, returns="torch", cast_inputs=True, ignore_extra=True) for each in sources
    ]
    monkeypatch.chdir("..")
    for model in loaded:
        again = pickle.loads(pickle.dumps(model))
        assert (again.runtime, again(A.astype(int), A, c=0).sum.tolist()) == (runtime, (2 * A).tolist())
        assert isinstance(pickle.loads(pickle.dumps(model.as_torch()))(A, A).sum, torch.Tensor)


def test_a_stored_pickle_opens():
    model = pickle.loads((Path(__file__).parent / "stored/format-2-model.pickle").read_bytes())
    assert model([1, 2]).y.tolist() == [-1, -2]


def test_a_pickle_never_stands_for_another_model():
    onnx.save(models.unary("Neg"), "m.onnx")
    model = tw.Model("m.onnx")
    sent = pickle.dumps(model)
    onnx.save(models.unary("Relu"), "m.onnx")
    with pytest.raises(tw.ModelError, match="is not the file"):
        pickle.loads(sent)
    with pytest.raises(tw.ModelError, match="has changed"):
        pickle.dumps(model)
    with pytest.raises(tw.UnsupportedError, match="as a dict"):
        pickle.dumps(tw.Model("m.onnx", options=onnxruntime.SessionOptions()))


@needs_fork
def test_a_fork_beside_a_call_gives_the_child_a_working_model():
    code = """
        import os, signal, threading, time, warnings, numpy as np, torch, tensorway as tw
        warnings.simplefilter("ignore")
        inside = threading.Event()

        def stall():
            if threading.current_thread() is not threading.main_thread():
                inside.set()
                time.sleep(0.1)

        class Switching(torch.nn.Dropout):
            def train(self, mode=True):
                stall()
                return super().train(mode)

        class Running(torch.nn.Dropout):
            def forward(self, x):
                stall()
                return super().forward(x)

        class Locked(tw.Runtime, tw.Runner):
            name, inputs, training = "locked", [tw.ValueInfo("x")], True
            def load(self, *_): return self
            def run(self, inputs, options):
                self.training = False
                stall()
                self.training = True
                return {"output": inputs["x"] + 0}

        locked = Locked()
        for source, runtime in ((Switching(1.0), None), (Running(1.0), None), (locked, locked)):
            model = tw.Model(source, runtime)
            model(np.ones(1))  # PyTorch's setting up of an operator cannot survive a fork
            inside.clear()
            thread = threading.Thread(target=model, args=[np.ones(1)])
            thread.start()
            inside.wait()
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(not (source.training and model(np.ones(1)).output == 1 and source.training))
            print(os.waitpid(child, 0)[1])
            thread.join()
    """
    assert run_python(code).split() == ["0"] * 3
