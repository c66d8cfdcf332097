import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper

import tensorway as tw

from support import models
from support.frameworks import (
    FLOAT8,
    HAS,
    ORT_VERSION,
    SUB_BYTE,
    TYPES,
    assert_same,
    make,
    np_dtype,
    onnx_number,
    read,
    sample,
)
from support.models import FLOAT, INT64, STRING, node, tensor

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = A + 10


@pytest.fixture(scope="module")
def model():
    return tw.Model(models.sum_and_product())


def test_every_kind_of_source_loads(tmp_path):
    proto = models.unary("Neg")
    path = tmp_path / "é model.ONNX"
    path.write_bytes(data := proto.SerializeToString())
    for source in (proto, data, bytearray(data), path, str(path), onnxruntime.InferenceSession(data)):
        assert tw.Model(source, runtime="onnxruntime")(A[0]).y.tolist() == [0, -1, -2]
        assert tw.Model(source).runtime == "ort"


def test_a_model_describes_itself(model):
    assert [(each.name, each.dtype, each.shape) for each in model.inputs] == [
        ("a", tw.float32, ("batch", 3)),
        ("b", tw.float32, ("batch", 3)),
    ]
    assert repr(model).endswith("-> (sum: float32[batch, 3], product: float32[batch, 3])>")


def test_inputs_go_by_position_keyword_or_mapping(model):
    calls = [model(A, B), model(A, b=B), model(b=B, a=A), model({"a": A, "b": B}), model({"b": B}, a=A)]
    for out in [*calls, model.run([A, B]), model.run({"a": A, "b": B})]:
        assert_same(out["sum"], A + B)


def test_outputs_go_by_name_attribute_position_or_unpacking(model):
    out = model(A, B)
    total, product = out
    assert out["sum"] is out.sum is out[0] is total
    assert dict(out)["product"] is out[-1] is product
    assert [name for name, _ in out.items()] == list(out.keys()) == ["sum", "product"]
    assert ("sum" in out, len(out), hasattr(out, "logits")) == (True, 2, False)
    assert isinstance(tw.convert(out, "torch").product, torch.Tensor)
    with pytest.raises(KeyError, match=r"no output 'logits'.*\['sum', 'product'\]"):
        out["logits"]


@pytest.mark.parametrize("first", TYPES)
@pytest.mark.parametrize("second", TYPES)
def test_frameworks_mix_without_a_copy_and_the_first_input_picks_the_outputs(model, first, second):
    with tw.no_copies(), tw.trace_copies() as trace:
        out = model(b=make(second, B), a=make(first, A))
        assert isinstance(model.run([make(first, A), B], returns=second).sum, TYPES[second])
    assert isinstance(out.product, TYPES[first])
    assert_same(read(out.product), A * B)
    assert not trace


@pytest.mark.parametrize(
    "value",
    [A.astype(">f4"), A[::-1].copy()[::-1], np.asfortranarray(A), torch._neg_view(torch.from_numpy(-A))],
)
def test_an_awkward_input_is_copied_once_and_in_the_open(model, value):
    with tw.trace_copies() as trace:
        assert_same(model(B, value).sum, A + B)
    assert [(each.nbytes, each.file) for each in trace] == [(24, __file__)]
    with tw.no_copies(), pytest.raises(tw.CopyRequiredError, match="input 'b'"):
        model(B, value)


def test_read_only_and_grad_inputs_are_shared(model):
    with tw.no_copies():
        out = model(torch.tensor(A, requires_grad=True), np.frombuffer(B.tobytes(), np.float32).reshape(2, 3))
    assert_same(out.sum.numpy(), A + B)


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ((A,), {}, r"missing input 'b'; the model takes \(a: float32\[batch, 3\]"),
        ((), {}, "missing input 'a', 'b'"),
        ((A, B, A), {}, "3 inputs by position"),
        ((A, B), {"a": A}, "'a' was given twice"),
        ((A, B), {"c": A}, "no input 'c'"),
        ((A, None), {}, "input 'b'.*required"),
        ((A, B.astype(np.float64)), {}, "input 'b': expected float32, got float64.*cast_inputs"),
        ((A, B[0]), {}, "input 'b' has rank 1"),
        ((A, np.ones((2, 4), np.float32)), {}, "input 'b'.*axis 1 must have length 3"),
        ((A, B[:1]), {}, "input 'b' has batch=1 on axis 0, but 'a' has batch=2"),
        ((A, "text"), {}, "input 'b'.*not a tensor"),
        ((A, [[1, 2, 3], [4]]), {}, "input 'b'.*ragged"),
        ((A, np.ma.masked_array(B)), {}, "input 'b'.*masked"),
    ],
)
def test_a_wrong_input_is_named(model, args, kwargs, words):
    model(A, B)  # what passed before must not excuse the next call
    for _ in range(2):
        with pytest.raises(tw.TensorwayError, match=words):
            model(*args, **kwargs)


def test_the_checks_can_be_relaxed():
    lenient = tw.Model(models.sum_and_product(), cast_inputs=True, check_dims=False, returns="torch")
    assert_same(lenient(A.astype(np.int64), B[:1].astype(np.float64)).sum.numpy(), A + B[:1])


def test_python_numbers_take_the_models_dtype_if_they_fit():
    small = tw.Model(models.unary("Identity", source=onnx_number("uint8"), result=onnx_number("uint8")))
    assert_same(small([0, 255]).y, np.array([0, 255], np.uint8))
    assert small([]).y.shape == (0,)
    assert_same(tw.Model(models.unary("Neg", shape=()))(2).y, np.array(-2, np.float32))
    for numbers in ([256], [-1], [0.5]):
        with pytest.raises(tw.InputError, match=r"input 'x'.*do not fit uint8"):
            small(numbers)


@pytest.mark.parametrize("shape", [None, [None, None], ["?", "?"]])
def test_what_the_model_leaves_open_is_not_checked(shape):
    assert_same(tw.Model(models.unary("Neg", shape=shape))(A).y, -A)


def test_any_name_can_be_an_input_or_output():
    nodes = [node("Add", ["self", "input.1"], ["values"])]
    odd = tw.Model(
        models.model(nodes, [tensor("self", [2, 3]), tensor("input.1", [2, 3])], [tensor("values", [2, 3])])
    )
    assert_same(odd(**{"self": A, "input.1": B})["values"], A + B)


def castable(name):
    return name != "float4_e2m1fn" and (
        ORT_VERSION >= (1, 32) or name not in ("int2", "uint2", "float8_e8m0fnu")
    )


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        (name, framework)
        for name in filter(castable, HAS["ort"])
        for framework in TYPES
        if name in HAS[framework] and (ORT_VERSION >= (1, 23) or name not in SUB_BYTE)
    ],
)
def test_every_dtype_goes_in_and_comes_out_as_itself(name, framework):
    number, values = onnx_number(name), sample(name, (3, 5))
    nodes = [node("Cast", ["x"], ["wide"], to=FLOAT), node("Cast", ["again"], ["y"], to=number)]
    inputs, outputs = (
        [tensor("x", [3, 5], number), tensor("again", [3, 5])],
        [tensor("wide", [3, 5]), tensor("y", [3, 5], number)],
    )
    both = tw.Model(models.model(nodes, inputs, outputs, opset=25 if ORT_VERSION >= (1, 32) else 21))
    wide, y = both(make(framework, values), values.astype(np.float32))
    assert isinstance(y, TYPES[framework])
    assert_same(read(wide), values.astype(np.float32))
    assert_same(read(y), values)


@pytest.mark.parametrize("name", HAS["ort"])
def test_an_input_that_is_also_an_output_comes_back_as_the_callers_own(name):
    declared = [tensor("x", [3, 4], onnx_number(name))]
    values = sample(name, (3, 4))
    given = values.copy()
    out = tw.Model(models.model([], declared, declared))(given)
    given.view(np.uint8)[...] ^= 1
    assert_same(out.x, values)


def test_an_output_that_the_framework_lacks_is_named():
    number = onnx_number("int4")
    echo = tw.Model(models.model([], [tensor("x", [2], number)], [tensor("x", [2], number)]), returns="torch")
    with pytest.raises(tw.UnsupportedError, match=r"output 'x'.*returns=.*torch has no int4"):
        echo(sample("int4", 2))


@pytest.mark.parametrize("result", ["float32", "bfloat16", FLOAT8[0]])
def test_outputs_survive_later_calls_threads_and_the_model(result):
    caster = tw.Model(models.unary("Cast", result=onnx_number(result), to=onnx_number(result)))
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(caster, [torch.full((500 + n % 3,), float(n % 16)) for n in range(200)]))
    del caster
    gc.collect()
    for n, (y,) in enumerate(outs):
        assert_same(read(y), np.full(500 + n % 3, n % 16).astype(np_dtype(result)))


def test_a_constant_output_cannot_be_spoilt():
    constant = tw.Model(models.model([], [], [tensor("w", [2, 3])], [onnx.numpy_helper.from_array(A, "w")]))
    constant().w[...] = 0
    assert_same(constant().w, A)


@pytest.mark.parametrize(
    "words",
    [
        np.array(["é", "longer"]),
        np.array(["é".encode(), b"longer"]),
        np.array(["é", b"longer"], object),
        ["é", "longer"],
    ],
)
def test_strings_pass_through_whole(words):
    echo = tw.Model(models.unary("Identity", source=STRING, result=STRING), returns="torch")
    assert echo(words).y.tolist() == ["é", "longer"]


@pytest.mark.parametrize(
    ("value", "words"), [([1.5], "expected strings"), ([b"\xff"], "UTF-8"), ([["a"]], "rank 2")]
)
def test_wrong_strings_are_named(value, words):
    with pytest.raises(tw.InputError, match=f"input 'x'.*{words}"):
        tw.Model(models.unary("Identity", source=STRING, result=STRING))(value)


def classifier():
    """What scikit-learn exports: a dict in; a label and a list of dicts out."""
    ml = {"domain": "ai.onnx.ml"}
    nodes = [
        node("DictVectorizer", ["features"], ["row"], string_vocabulary=["p", "q"], **ml),
        node(
            "LinearClassifier",
            ["row"],
            ["label", "scores"],
            classlabels_strings=["no", "yes"],
            coefficients=[1.0, 0.0, 0.0, 1.0],
            intercepts=[0.0, 0.0],
            **ml,
        ),
        node("ZipMap", ["scores"], ["by_label"], classlabels_strings=["no", "yes"], **ml),
    ]
    mapping = helper.make_map_type_proto(STRING, helper.make_tensor_type_proto(FLOAT, []))
    outputs = [
        tensor("label", [1], STRING),
        helper.make_value_info("by_label", helper.make_sequence_type_proto(mapping)),
    ]
    return models.model(nodes, [helper.make_value_info("features", mapping)], outputs)


def test_maps_pass_through():
    classify, features = tw.Model(classifier()), {"p": 1.0, "q": 3.0}
    for label, scores in (classify(features), classify(features=features), classify({"features": features})):
        assert (label.tolist(), scores) == (["yes"], [{"no": 1.0, "yes": 3.0}])


def test_sequences_take_any_frameworks_tensors():
    nodes = [
        node("ConcatFromSequence", ["parts"], ["whole"], axis=0),
        node("SplitToSequence", ["whole"], ["rows"]),
    ]
    parts, rows = (helper.make_tensor_sequence_value_info(name, FLOAT, None) for name in ("parts", "rows"))
    concat = tw.Model(models.model(nodes, [parts], [tensor("whole", None), rows]))
    whole, rows = concat([torch.from_numpy(A), B.astype(">f4")])
    assert_same(whole.numpy(), np.concatenate([A, B]))
    assert_same(rows[3], B[1:])
    with pytest.raises(tw.InputError, match="input 'parts': expected float32, got int64"):
        concat([torch.ones(1, 3, dtype=torch.int64)])


def test_optionals_and_weights_with_defaults_may_be_left_out():
    optional = helper.make_optional_type_proto(helper.make_tensor_type_proto(FLOAT, [2, 3]))
    nodes = [node("Identity", ["maybe"], ["same"]), node("Add", ["x", "bias"], ["y"])]
    inputs = [tensor("x", [2, 3]), helper.make_value_info("maybe", optional), tensor("bias", [2, 3])]
    outputs = [helper.make_value_info("same", optional), tensor("y", [2, 3])]
    lax = tw.Model(models.model(nodes, inputs, outputs, [onnx.numpy_helper.from_array(B, "bias")]))
    assert lax(A).same is None
    assert lax(A, None).same is None
    assert_same(lax(A).y, A + B)
    out = lax(torch.from_numpy(A), torch.from_numpy(B), bias=A)
    assert_same(out.same, B)
    assert_same(out.y.numpy(), A + A)


def test_other_values_beside_dtypes_that_run_cannot_return():
    nodes = [node("Cast", ["x"], [name], to=onnx_number(name)) for name in ("float8_e4m3fn", "bfloat16")]
    outputs = [tensor(name, [1], onnx_number(name)) for name in ("float8_e4m3fn", "bfloat16")]
    parse = tw.Model(models.model(nodes, [tensor("x", [1], STRING)], outputs))
    if ORT_VERSION >= (1, 32):  # the oldest release has no way to return it
        (small,) = parse.run({"x": ["1.5"]}, "float8_e4m3fn")
        assert_same(small, np.array([1.5], np_dtype("float8_e4m3fn")))
    with pytest.raises(tw.UnsupportedError, match="output 'bfloat16'"):
        parse(["1.5"])

    nodes += [
        node("Cast", ["x"], ["text"], to=STRING),
        node("SequenceConstruct", ["text", "text"], ["twice"]),
    ]
    outputs += [tensor("text", [1], STRING), helper.make_tensor_sequence_value_info("twice", STRING, None)]
    out = tw.Model(models.model(nodes, [tensor("x", [1])], outputs))([1.5])
    assert (out.bfloat16.tolist(), out.text.tolist()) == ([1.5], ["1.5"])
    assert [each.tolist() for each in out.twice] == [["1.5"], ["1.5"]]


def test_run_returns_only_the_outputs_asked_for(model):
    assert list(model.run([A, B], ["product", "sum"]).keys()) == ["product", "sum"]
    (product,) = model.run([A, B], "product")
    assert_same(product, A * B)
    with pytest.raises(tw.NoSuchOutputError, match="'logits'"):
        model.run([A, B], ["logits"])


@pytest.mark.parametrize("framework", TYPES)
def test_into_is_written_in_place(model, framework):
    buffer = make(framework, np.zeros_like(A))
    with tw.no_copies():
        out = model.run([torch.from_numpy(A), B], into={"product": buffer})
    assert out.product is buffer
    assert_same(read(buffer), A * B)
    assert_same(out.sum.numpy(), A + B)


def test_into_a_strided_view_or_an_input_takes_a_copy_in_the_open(model):
    both, a = np.zeros((2, 3, 2), np.float32), A.copy()
    with tw.no_copies(), pytest.raises(tw.CopyRequiredError, match="into"):
        model.run([A, B], into={"sum": both[..., 0]})
    assert not both.any()
    with tw.trace_copies() as trace:
        model.run([A, B], into={"sum": both[..., 0], "product": both[..., 1]})
        out = model.run([a, B], into={"sum": a})
    assert_same(both, np.stack([A + B, A * B], -1))
    assert_same(a, A + B)
    assert_same(out.product, A * B)
    assert len(trace) == 3


def test_into_is_filled_when_the_output_is_an_input():
    declared, buffer = [tensor("x", [2, 3])], np.zeros_like(A)
    tw.Model(models.model([], declared, declared)).run(A, into={"x": buffer})
    assert_same(buffer, A)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (np.zeros((2, 3)), "is float64"),
        (np.zeros((3, 3), np.float32), "batch=3"),
        (np.zeros((2, 3), ">f4"), "byte order"),
        (np.frombuffer(bytes(24), np.float32).reshape(2, 3), "read-only"),
        (torch.zeros(3).expand(2, 3), "overlap"),
        ([[0] * 3] * 2, "list"),
    ],
)
def test_a_wrong_buffer_is_named_and_nothing_is_written(model, bad, words):
    good = np.zeros_like(A)
    with pytest.raises(tw.InputError, match=rf"into\['product'\].*{words}"):
        model.run([A, B], into={"sum": good, "product": bad})
    with pytest.raises(tw.InputError, match="overlap"):
        model.run([A, B], into={"sum": good, "product": good})
    assert not good.any()


def test_a_buffer_of_the_wrong_size_for_a_dynamic_output_is_an_error():
    where = tw.Model(
        models.model([node("NonZero", ["x"], ["y"])], [tensor("x", [3])], [tensor("y", [1, None], INT64)])
    )
    with pytest.raises(tw.ModelError, match="x: float32"):
        where.run(B[0], into={"y": np.zeros((1, 2), np.int64)})


def test_as_torch_drops_into_a_pipeline(model):
    pipeline = torch.nn.Sequential(
        torch.nn.Tanh(), tw.Model(models.unary("Neg", shape=None)).as_torch(), torch.nn.Flatten(0)
    )
    x = torch.from_numpy(A)
    assert torch.equal(copy.deepcopy(pipeline)(x), -x.tanh().flatten())
    total, product = model.as_torch()(A, b=B)
    assert torch.equal(total + product, torch.from_numpy(A + B + A * B))


def test_options_reach_the_session(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "one.onnx")
    tw.Model(models.unary("Neg"), options=options)
    tw.Model(models.unary("Neg"), options={"optimized_model_filepath": str(tmp_path / "two.onnx")})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one.onnx", "two.onnx"]
    with pytest.raises(tw.ArgumentError, match="threds"):
        tw.Model(models.unary("Neg"), options={"threds": 1})


def test_a_device_that_cannot_be_used_is_an_error():
    data = models.unary("Neg").SerializeToString()
    for source in (data, onnxruntime.InferenceSession(data)):
        with pytest.raises(tw.DeviceError, match="cannot run on hexagon:0"):
            tw.Model(source, device="hexagon")
    with pytest.raises(tw.DeviceError, match="QNNExecutionProvider"):
        tw.Model(data, options={"providers": ["QNNExecutionProvider", "CPUExecutionProvider"]})


def test_a_missing_or_damaged_model_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx.*no such file"):
        tw.Model(tmp_path / "absent.onnx")
    with pytest.raises(tw.ModelNotFoundError, match="folder"):
        tw.Model(tmp_path)
    for data in (b"", b"not a model", models.sum_and_product().SerializeToString()[:40]):
        (tmp_path / "damaged.onnx").write_bytes(data)
        with pytest.raises(tw.ModelError, match=r"damaged\.onnx"):
            tw.Model(tmp_path / "damaged.onnx")
        with pytest.raises(tw.ModelError, match=f"{len(data)} bytes"):
            tw.Model(data)
    for source, runtime in [
        (5, None),
        (A, None),
        (torch.ones(1), None),
        (torch.nn.ReLU(), "ort"),
        ("m.onnx", "torch"),
        ("m.onnx", "numpy"),
    ]:
        with pytest.raises(tw.UnsupportedError, match="not"):
            tw.Model(source, runtime)


@pytest.mark.parametrize(
    ("element", "fitting", "unfit"),
    [
        (13, [2**63 + 5, 1], [-1]),
        (7, [2**53 + 1, 1.0], [0.5]),
        (7, [2**53 + 1, 1.0], [2**53 + 1, 0.5]),
        (1, [2**64], [1e39]),
        (10, [65504.0], [70000.0]),
    ],
)
def test_python_numbers_arrive_exactly_or_not_at_all(element, fitting, unfit):
    model = tw.Model(models.unary("Identity", source=element, result=element))
    assert model(fitting).y.tolist() == fitting
    with pytest.raises(tw.InputError, match="do not fit"):
        model(unfit)


@pytest.mark.parametrize("providers", [5, [()]])
def test_malformed_providers_are_named(providers):
    with pytest.raises(tw.ArgumentError, match="providers"):
        tw.Model(models.unary("Relu"), options={"providers": providers})


@pytest.fixture
def cuda_sessions(monkeypatch):
    """The calls that loading makes, on a stand-in for the CUDA build."""
    calls, cuda = [], "CUDAExecutionProvider"

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, providers, **keywords):
            calls.append(providers)
            self.settings = dict(providers)
            super().__init__(model, providers=["CPUExecutionProvider"])

        def get_providers(self):
            return list(self.settings)

        def get_provider_options(self):
            return self.settings

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda, "CPUExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: calls.append("preload"))
    return calls


@pytest.mark.parametrize(
    ("options", "more"),
    [
        (None, {}),
        ({"providers": "CUDAExecutionProvider"}, {}),
        ({"providers": [("CUDAExecutionProvider", {"gpu_mem_limit": 5})]}, {"gpu_mem_limit": 5}),
        ({"providers": ["CUDAExecutionProvider"], "provider_options": [{"use_tf32": 1}]}, {"use_tf32": 1}),
    ],
)
def test_a_cuda_session_keeps_its_device_and_its_precision(cuda_sessions, options, more):
    tw.Model(models.unary("Neg"), device="cuda:1", options=options)
    assert cuda_sessions == ["preload", [("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0} | more)]]


@pytest.mark.parametrize("value", [1, "1", True])
def test_a_cuda_graph_is_refused(cuda_sessions, value):
    providers, data = (
        [("CUDAExecutionProvider", {"enable_cuda_graph": value})],
        models.unary("Neg").SerializeToString(),
    )
    for source, options in (
        (data, {"providers": providers}),
        (onnxruntime.InferenceSession(data, providers), None),
    ):
        with pytest.raises(tw.ArgumentError, match="enable_cuda_graph"):
            tw.Model(source, device="cuda", options=options)
