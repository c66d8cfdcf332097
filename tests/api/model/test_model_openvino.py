"""Model on OpenVINO."""

import gc
import pickle
import weakref

import ml_dtypes
import numpy as np
import onnx
import openvino as ov
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from openvino import opset13 as ops

import tensorway as tw

from support import models
from support.models import FLOAT, INT64, STRING, node, tensor
from support.openvino_values import make

EXACT = {"EXECUTION_MODE_HINT": "ACCURACY"}
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((64, 64), np.float32)
ROWS = RANDOM.standard_normal((8, 64), np.float32)
static_and_dynamic = pytest.mark.parametrize("length", [3, "n"])


def load(source, **keywords):
    return tw.Model(source, runtime="openvino", **keywords)


def floats(*values):
    return np.array(values, np.float32)


def linear():
    shape, weights = ["batch", 64], [numpy_helper.from_array(WEIGHTS, "w")]
    return models.model(
        [node("MatMul", ["x", "w"], ["y"])], [tensor("x", shape)], [tensor("y", shape)], weights
    )


def native(proto):
    return ov.Core().read_model(proto.SerializeToString())


def saved_onnx(folder, external=False):
    onnx.save(linear(), folder / "m.onnx", save_as_external_data=external, location="m.data")
    return folder / "m.onnx"


def saved_ir(folder, model=None):
    ov.save_model(model or native(linear()), folder / "m.xml", compress_to_fp16=False)
    return folder / "m.xml"


def aliases(length):
    """Its outputs are an input, views of an input, one tensor three times, and a constant."""
    nodes = [
        node("Identity", ["x"], ["same"]),
        node("Reshape", ["x", "flat"], ["reshaped"]),
        node("Neg", ["x"], ["first"]),
        node("Identity", ["first"], ["second"]),
        node("Dropout", ["first"], ["third"]),
        node("Identity", ["w"], ["constant"]),
    ]
    constants = [
        numpy_helper.from_array(floats(7, 8, 9), "w"),
        numpy_helper.from_array(np.array([-1]), "flat"),
    ]
    return models.model(nodes, [tensor("x", [length])], [tensor(n, [length]) for n in ALIASES], constants)


ALIASES = dict.fromkeys(["x", "same", "reshaped"], (1, 2, 3))
ALIASES |= dict.fromkeys(["first", "second", "third"], (-1, -2, -3)) | {"constant": (7, 8, 9)}


def listed(outputs):
    return {name: tuple(value.tolist()) for name, value in outputs.items()}


SOURCES = {
    "path": saved_onnx,
    "external data": lambda folder: str(saved_onnx(folder, external=True)),
    "bytes": lambda _: linear().SerializeToString(),
    "proto": lambda _: linear(),
    "ir": saved_ir,
    "model": lambda _: native(linear()),
    "compiled": lambda _: ov.Core().compile_model(native(linear()), "CPU", EXACT),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_runs_in_full_precision(kind, tmp_path):
    found = load(SOURCES[kind](tmp_path))(x=torch.from_numpy(ROWS)).y
    assert isinstance(found, torch.Tensor)
    np.testing.assert_allclose(found, ROWS @ WEIGHTS, atol=1e-4)


@pytest.mark.parametrize("kind", ["ir", "model", "compiled"])
def test_openvinos_own_sources_need_no_runtime(kind, tmp_path):
    model = tw.Model(SOURCES[kind](tmp_path))
    assert repr(model) == "<Model on openvino, cpu: (x: float32[?, 64]) -> (y: float32[?, 64])>"


def test_an_onnx_symbol_keeps_its_name_and_has_one_value():
    model = load(models.sum_and_product())
    assert [str(each) for each in model.inputs] == ["a: float32[batch, 3]", "b: float32[batch, 3]"]
    assert str(model.outputs[1]) == "product: float32[batch, 3]"
    with pytest.raises(tw.InputError, match="'b' has batch=2"):
        model(torch.ones(1, 3), torch.ones(2, 3))


def test_an_openvino_symbol_has_one_value_and_nameless_ports_get_names():
    length = ov.Dimension(-1)
    length.set_symbol(ov.Symbol())
    a, b = (ops.parameter(ov.PartialShape([length]), ov.Type.f32) for _ in "ab")
    a.friendly_name, b.friendly_name = "a", "b"
    model = tw.Model(ov.Model([ops.add(a, b), ops.multiply(a, b)], [a, b]))
    assert list(listed(model(a=floats(2), b=floats(3))).values()) == [(5,), (6,)]
    with pytest.raises(tw.InputError, match="'b' has s0=2"):
        model(floats(1), floats(1, 2))


def test_an_input_that_nothing_reads_is_still_taken_and_a_weight_is_not():
    inputs = [tensor("unused", [1]), tensor("x", [1]), tensor("w", [1])]
    weights = [numpy_helper.from_array(floats(5), "w")]
    model = load(models.model([node("Add", ["x", "w"], ["y"])], inputs, [tensor("y", [1])], weights))
    assert [each.name for each in model.inputs] == ["unused", "x"]
    assert model(floats(100), floats(1)).y.tolist() == [6]


def test_dense_inputs_of_any_framework_run_without_a_copy():
    model = load(models.sum_and_product())
    frozen = np.frombuffer(floats(1, 2, 3).tobytes(), np.float32).reshape(1, 3)
    with tw.no_copies(), tw.trace_copies() as copies:
        total = model(make(frozen), frozen).sum
    assert all("keeps the memory of this output" in each.reason for each in copies)
    assert type(total) is ov.Tensor
    assert total.data.tolist() == [[2, 4, 6]]


def test_a_strided_input_is_copied_once():
    model = load(models.unary("Neg"))
    with tw.trace_copies() as copies:
        assert model(floats(1, 2, 3)[::-1]).y.tolist() == [-3, -2, -1]
    assert ["stride" in each.reason for each in copies] == [True, False]  # and the small output


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)], ids=str)
def test_scalars_and_empty_tensors_run(shape):
    found = load(models.unary("Neg", ["n", "m"][: len(shape)]))(np.ones(shape, np.float32)).y
    assert (found.shape, found.tolist()) == (shape, (-np.ones(shape)).tolist())


def test_a_scalar_input_refuses_a_vector():
    with pytest.raises(tw.TensorwayError):
        load(models.unary("Neg", []))(floats(1, 2))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "int4", "uint4"])
def test_dtypes_that_numpy_lacks_go_in_and_come_out(name):
    array = floats(1, 2, 3, 6).astype(getattr(ml_dtypes, name))
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    assert load(models.unary("Cast", [4], element, FLOAT, to=FLOAT))(array).y.tolist() == [1, 2, 3, 6]
    found = load(models.unary("Cast", [4], FLOAT, element, to=element))(floats(1, 2, 3, 6)).y
    assert (found.dtype, found.tolist()) == (array.dtype, [1, 2, 3, 6])


@static_and_dynamic
def test_no_call_writes_to_any_input_or_to_an_earlier_output(length):
    constants = [numpy_helper.from_array(np.array([0]), "at"), numpy_helper.from_array(floats(0), "zero")]
    nodes = [node("ScatterElements", ["x", "at", "zero"], ["y"])]
    model = load(models.model(nodes, [tensor("x", [length])], [tensor("y", [length])], constants))
    inputs = [floats(1, 2, 3), floats(6, 5, 4)[::-1], floats(7, 8, 9)]
    results = [model(each).y for each in inputs]
    del model
    gc.collect()
    assert [each.tolist() for each in inputs] == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert [each.tolist() for each in results] == [[0, 2, 3], [0, 5, 6], [0, 8, 9]]


@static_and_dynamic
def test_outputs_that_are_inputs_constants_or_twins_are_each_the_callers(length):
    model = load(aliases(length))
    for _ in range(2):
        x = floats(1, 2, 3)
        for name, value in model(x).items():
            assert tuple(value) == ALIASES[name]
            value[:] = 0
        assert x.tolist() == [1, 2, 3]


@static_and_dynamic
@pytest.mark.parametrize("names", [*([name] for name in ALIASES), list(ALIASES)], ids="+".join)
def test_any_such_output_can_go_into_a_buffer(length, names):
    model, x = load(aliases(length)), floats(1, 2, 3)
    into = {name: floats(0, 0, 0) for name in names}
    outputs = model.run(x, into=into)
    model(floats(4, 5, 6))
    assert listed(outputs) == ALIASES
    assert len({each.ctypes.data for each in [x, *outputs]}) == 1 + len(ALIASES)


@static_and_dynamic
def test_an_input_that_compiling_wires_to_an_output_survives_the_next_call(length):
    nodes = [node("Cast", ["b"], ["of_b"], to=FLOAT), node("Neg", ["c"], ["of_c"])]
    nodes.append(node("Cast", ["a"], ["of_a"], to=FLOAT))
    inputs = [tensor(name, [length]) for name in ("unused", "c", "a", "b")]
    model = load(models.model(nodes, inputs, [tensor(name, [length]) for name in ("of_b", "of_c", "of_a")]))
    results = [model(*(floats(n, n, n) + k for k in range(4))) for n in (10, 20, 30)]
    assert [[value[0] for value in each] for each in results] == [[13, -11, 12], [23, -21, 22], [33, -31, 32]]


@static_and_dynamic
@pytest.mark.parametrize("name", ["float16", "int64", "uint32"])
def test_a_read_only_map_that_is_also_an_output_is_not_written(length, name, tmp_path):
    np.save(tmp_path / "x.npy", np.array([1, 2, 3], name))
    x = tensor("x", [length], helper.np_dtype_to_tensor_dtype(np.dtype(name)))
    found = load(models.model([], [x], [x]))(np.load(tmp_path / "x.npy", mmap_mode="r")).x
    assert found.tolist() == [1, 2, 3]
    assert found.flags.writeable


def test_an_input_keeps_its_name_through_a_dropout():
    assert load(models.unary("Dropout"))(x=floats(1)).y.tolist() == [1]


@static_and_dynamic
def test_a_dense_buffer_is_written_in_place_and_by_that_call_alone(length):
    model, buffer = load(models.unary("Neg", [length])), torch.zeros(3)
    with tw.no_copies():
        assert model.run(floats(1, 2, 3), into={"y": buffer}).y is buffer
    model(floats(4, 5, 6))
    assert buffer.tolist() == [-1, -2, -3]


def test_a_buffer_with_gaps_or_on_an_input_is_filled_by_a_copy():
    model, x, wide = load(models.unary("Neg")), floats(1, 2, 3), np.zeros(6, np.float32)
    with tw.trace_copies() as copies:
        model.run(x, into={"y": wide[::2]})
        model.run(x, into={"y": x})
    assert sum("in place" in each.reason for each in copies) == 2
    assert (wide.tolist(), x.tolist()) == ([-1, 0, -2, 0, -3, 0], [-1, -2, -3])


@static_and_dynamic
@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize(
    "names", [list(ALIASES), ["reshaped", "first", "second"], ["first", "third", "constant"]]
)
def test_a_request_that_is_used_again_touches_no_earlier_input_or_output(length, streams, names):
    proto = aliases(length)
    del proto.graph.output[:]
    proto.graph.output.extend(tensor(name, [length]) for name in names)
    model = load(proto, options={"NUM_STREAMS": streams, "ENABLE_HYPER_THREADING": True})
    inputs = [number * floats(1, 2, 3) for number in range(1, 9)]
    for number, (x, outputs) in enumerate([(x, model(x)) for x in inputs], 1):
        assert x.tolist() == [number, 2 * number, 3 * number]
        for name, value in outputs.items():
            assert value.tolist() == [each * (1 if name == "constant" else number) for each in ALIASES[name]]


@pytest.mark.parametrize("declared", ["m", "n", 4], ids=str)
def test_a_buffer_is_not_trusted_to_fit_because_the_model_declares_so(declared):
    nodes, inputs = [node("Unique", ["x"], ["y"])], [tensor("x", ["n"])]
    model, buffer = load(models.model(nodes, inputs, [tensor("y", [declared])])), np.zeros(4, np.float32)
    with pytest.raises(tw.InputError, match=r"the output is float32\[2\]"):
        model.run(floats(1, 2, 1, 2), into={"y": buffer})
    assert not buffer.any()


@pytest.mark.parametrize("length", [2, 4])
def test_a_buffer_of_the_wrong_length_is_an_error_and_is_not_overrun(length):
    proto = models.model([node("Neg", ["x"], ["y"])], [tensor("x", ["n"])], [tensor("y", ["m"])])
    model, memory = load(proto), np.zeros(8, np.float32)
    with pytest.raises(tw.TensorwayError):
        model.run(floats(1, 2, 3), into={"y": memory[:length]})
    assert not memory.any()
    assert model(floats(1)).y.tolist() == [-1]


def test_outputs_picks_and_orders():
    found = load(aliases(3)).run(floats(1, 2, 3), outputs=["constant", "second"])
    assert list(listed(found).items()) == [("constant", (7, 8, 9)), ("second", (-1, -2, -3))]


def test_neither_the_model_nor_its_outputs_keep_an_input_or_a_buffer_alive():
    model, x, buffer = load(aliases("n")), floats(1, 2, 3), floats(0, 0, 0)
    alive = [weakref.ref(x), weakref.ref(buffer)]
    kept = model.run(x, into={"first": buffer}).same
    del x, buffer
    assert [each() for each in alive] == [None, None]
    assert kept.tolist() == [1, 2, 3]


def test_a_stateful_model_starts_afresh_on_each_call():
    x = ops.parameter([1], ov.Type.f32)
    info = ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = ov.PartialShape([1]), ov.Type.f32, "total"
    variable = ov.op.util.Variable(info)
    total = ops.add(ops.read_value(ops.constant(floats(10)), variable), x)
    model = tw.Model(ov.Model([ops.result(total)], [ops.assign(total, variable)], [x]))
    assert [model(floats(1))[0].tolist() for _ in range(3)] == [[11]] * 3


# Precision


def test_compressed_weights_do_not_bring_quantized_activations_even_if_the_file_asks(tmp_path):
    weights = RANDOM.integers(0, 256, (64, 64), np.uint8)
    x = ops.parameter([-1, 64], ov.Type.f32)
    scaled = ops.multiply(
        ops.convert(ops.constant(weights), ov.Type.f32), np.full((64, 1), 2**-7, np.float32)
    )
    source = ov.Model([ops.matmul(x, scaled, False, True)], [x])
    source.set_rt_info("32", ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    found = tw.Model(saved_ir(tmp_path, source))(ROWS)[0]
    np.testing.assert_allclose(found, ROWS @ (weights.T / 128), atol=1e-4)


def test_lower_precision_is_used_when_asked_for():
    asked = {"INFERENCE_PRECISION_HINT": "bf16"}
    theirs = ov.Core().compile_model(native(linear()), "CPU", asked)(ROWS)[0]
    np.testing.assert_allclose(load(linear(), options=asked)(ROWS).y, theirs, atol=1e-4)


def test_a_model_compiled_for_lower_precision_runs_only_once_that_is_confirmed():
    compiled = ov.Core().compile_model(native(linear()), "CPU")
    used = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()  # it depends on the CPU
    if used != "f32":
        with pytest.raises(tw.ModelError, match=f"compute in {used}"):
            tw.Model(compiled)
    model = tw.Model(compiled, options={"INFERENCE_PRECISION_HINT": used})
    assert model(ROWS).y.tolist() == compiled(ROWS)[0].tolist()
    for options in ({"INFERENCE_PRECISION_HINT": "i8"}, {"NUM_STREAMS": 2}):
        with pytest.raises(tw.ArgumentError, match="already compiled"):
            tw.Model(compiled, options=options)


def test_float64_arithmetic_is_refused_unless_float32_is_accepted():
    proto = models.unary("Neg", source=TensorProto.DOUBLE, result=TensorProto.DOUBLE)
    for source in (proto, ov.Core().compile_model(native(proto), "CPU", EXACT)):
        with pytest.raises(tw.ModelError, match="float64"):
            load(source)
        assert load(source, options={"INFERENCE_PRECISION_HINT": "f32"})(np.array([1.5])).y.tolist() == [-1.5]


def test_float64_is_found_inside_a_branch():
    nodes = [
        node("Cast", ["x"], ["wide"], to=TensorProto.DOUBLE),
        node("Exp", ["wide"], ["grown"]),
        node("Cast", ["grown"], ["z"], to=FLOAT),
    ]
    branch = helper.make_graph(nodes, "branch", [], [tensor("z", [1])])
    choice = node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)
    proto = models.model([choice], [tensor("c", [], TensorProto.BOOL), tensor("x", [1])], [tensor("y", [1])])
    with pytest.raises(tw.ModelError, match="float64"):
        load(proto)


def test_a_float64_input_that_the_model_casts_runs():
    assert load(models.unary("Cast", source=TensorProto.DOUBLE, to=FLOAT))(np.array([1.5])).y.tolist() == [
        1.5
    ]


@pytest.mark.parametrize(
    ("name", "value"), [("int64", 2**31), ("int64", -(2**31) - 1), ("uint32", 2**31), ("uint64", 2**63)]
)
def test_an_integer_input_beyond_int32_is_refused(name, value):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(name))
    model = load(models.unary("Identity", source=element, result=element))
    assert model(np.array([2**31 - 1], name)).y.tolist() == [2**31 - 1]
    with pytest.raises(tw.InputError, match=f"'x' holds {value}"):
        model(np.array([1, value], name))


def test_an_integer_that_would_pass_through_float32_is_refused():
    def modulo(divisor):
        nodes = [node("Identity", ["x"], ["same"]), node("Mod", ["same", "divisor"], ["y"])]
        constants = [numpy_helper.from_array(np.array([divisor]), "divisor")]
        return load(models.model(nodes, [tensor("x", ["n"], INT64)], [tensor("y", ["n"], INT64)], constants))

    assert modulo(10)(np.array([2**24 - 1])).y.tolist() == [(2**24 - 1) % 10]
    with pytest.raises(tw.InputError, match="holds 123456789, but OpenVINO may take it through float32"):
        modulo(10)(np.array([123456789]))
    with pytest.raises(tw.ModelError, match="holds 1000000007"):
        modulo(1000000007)


def test_a_constant_beyond_int32_is_refused_unless_it_ends_a_slice():
    def with_constant(operator, inputs, value):
        constants = [numpy_helper.from_array(np.array([n]), name) for name, n in (("one", 1), ("big", value))]
        x, y = tensor("x", ["n"], INT64), tensor("y", ["m"], INT64)
        return models.model([node(operator, inputs, ["y"])], [x], [y], constants)

    with pytest.raises(tw.ModelError, match=f"holds {2**40}"):
        load(with_constant("Add", ["x", "big"], 2**40))
    for end in (2**40, 2**63 - 1):
        assert load(with_constant("Slice", ["x", "one", "big"], end))(np.arange(3)).y.tolist() == [1, 2]


# Refusals


def test_another_device_is_an_error():
    with pytest.raises(tw.DeviceError, match="cuda:0"):
        load(linear(), device="cuda:0")


@pytest.mark.parametrize(
    "options", [{"NO_SUCH": 1}, {"INFERENCE_NUM_THREADS": "many"}, {1: 2}, "fast"], ids=str
)
def test_bad_options_are_an_argument_error(options):
    with pytest.raises(tw.ArgumentError, match="options"):
        load(linear(), options=options)


def test_what_openvino_cannot_run_is_named():
    with pytest.raises(tw.ModelError, match="NoSuchOperator"):
        load(models.unary("NoSuchOperator"))
    sequence = helper.make_tensor_sequence_value_info("y", FLOAT, [2])
    with pytest.raises(tw.ModelError, match="'y' is a sequence"):
        load(models.model([node("SequenceConstruct", ["x"], ["y"])], [tensor("x", [2])], [sequence]))
    with pytest.raises(tw.UnsupportedError, match="'x' holds strings"):
        load(models.unary("Identity", ["n"], STRING, STRING))
    bits = ops.parameter([8], ov.Type.u1)
    with pytest.raises(tw.UnsupportedError, match="u1"):
        tw.Model(ov.Model([ops.convert(bits, ov.Type.f32)], [bits]))
    with pytest.raises(tw.UnsupportedError, match="ReLU"):
        load(torch.nn.ReLU())


@pytest.mark.parametrize("name", ["m.onnx", "m.xml", "m.bin"])
def test_a_missing_file_is_named(name, tmp_path):
    path = (saved_onnx if name == "m.onnx" else saved_ir)(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(tw.ModelNotFoundError, match=name):
        load(path)


@pytest.mark.parametrize("name", ["m.onnx", "m.xml", "m.bin"])
def test_a_truncated_file_is_named(name, tmp_path):
    path = (saved_onnx if name == "m.onnx" else saved_ir)(tmp_path)
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: len(whole) // 2])
    with pytest.raises(tw.ModelError, match=f"{name}.*truncated"):
        load(path)


def test_truncated_or_missing_external_data_is_named(tmp_path):
    path = saved_onnx(tmp_path, external=True)
    (tmp_path / "m.data").write_bytes(bytes(100))
    with pytest.raises(tw.ModelError, match=r"m\.data"):
        load(path)
    (tmp_path / "m.data").unlink()
    with pytest.raises(tw.ModelError, match=r"m\.data"):
        load(path)


def test_every_prefix_of_a_model_is_a_model_error_or_the_model():
    whole = models.sum_and_product().SerializeToString()
    for length in range(len(whole)):
        try:
            model = load(whole[:length])
        except tw.ModelError:
            continue
        assert model(torch.ones(1, 3), torch.ones(1, 3)).sum.tolist() == [[2, 2, 2]]


@pytest.mark.parametrize("name", ["m.onnx", "m.xml", "m.pt", "m.pdmodel"])
def test_a_pickle_is_not_run(name, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / name).write_bytes(pickle.dumps(Payload()))
    with pytest.raises(tw.ModelError, match="pickle"):
        load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("kind", "name"), [("ir", "m.bin"), ("external data", "m.data")])
def test_saving_over_the_weights_does_not_change_a_loaded_model(kind, name, tmp_path):
    model = load(SOURCES[kind](tmp_path))
    (tmp_path / name).write_bytes(bytes(WEIGHTS.nbytes))
    np.testing.assert_allclose(model(ROWS).y, ROWS @ WEIGHTS, atol=1e-4)
