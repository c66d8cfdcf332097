"""Model on LiteRT."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorway as tw

from support import models, tflite

A = np.arange(6, dtype=np.float32).reshape(2, 3)
QUANT = tw.Quant(0.5, 3)
INT8 = ("int8", (0.5, 3))


def saved(builder, name="m.tflite"):
    Path(name).write_bytes(builder.bytes())
    return name


def test_a_file_or_its_bytes_run_on_any_batch_in_the_callers_framework():
    for source in (saved(tflite.sum_and_product(), "é.TFLITE"), bytearray(tflite.sum_and_product().bytes())):
        model = tw.Model(source)
        assert repr(model) == (
            "<Model on litert, cpu: (a: float32[?, 3], b: float32[?, 3]) -> "
            "(sum: float32[?, 3], product: float32[?, 3])>"
        )
        for rows in (2, 1, 0, 2):
            total, product = model(torch.from_numpy(A[:rows]), b=A[:rows] + 1)
            assert torch.equal(total, torch.from_numpy(2 * A[:rows] + 1))
            assert product.tolist() == (A * (A + 1))[:rows].tolist()


def test_it_is_compared_with_onnx():
    assert tw.compare(models.sum_and_product(), saved(tflite.sum_and_product())).ok
    assert not tw.compare(models.unary("Abs"), saved(tflite.unary("NEG"))).ok


def test_a_model_without_signatures_goes_by_its_tensors_names():
    assert tw.Model(tflite.sum_and_product(None).bytes())(t0=A, t1=A).t3.tolist() == (A * A).tolist()


def test_inputs_go_by_position_in_the_files_order():
    made = tflite.Builder()
    first, second, result = (made.tensor([1]) for _ in range(3))
    made.op("SUB", [first, second], result, "SubOptions")
    made.end({"args_2": first, "args_10": second}, {"y": result})
    assert tw.Model(made.bytes())([5], [3]).y == 2


def test_a_signature_is_picked_by_name():
    made = tflite.unary("ABS", signature="size", made=tflite.unary("NEG", signature="flip"))
    assert [
        tw.Model(made.bytes(), options={"signature": key})([-1, 2]).y.tolist() for key in ("flip", "size")
    ] == [
        [1, -2],
        [1, 2],
    ]
    for options in (None, {"signature": "other"}, {"signature": []}):
        with pytest.raises(tw.ArgumentError, match="It has: flip, size"):
            tw.Model(made.bytes(), options=options)
    assert tw.Model(tflite.unary("SQUARE", made=made).bytes())([3]).y == 9


def test_shapes_that_do_not_fit_each_other_fail_and_the_next_call_runs():
    model = tw.Model(tflite.sum_and_product().bytes())
    for _ in range(2):
        assert model(A, A).sum.tolist() == (2 * A).tolist()
        with pytest.raises(tw.ModelError, match=r"b: float32\[3, 3\]"):
            model(A, np.ones((3, 3), np.float32))


def test_a_quantized_input_takes_stored_integers_or_quantizes_on_request():
    source = tflite.unary("DEQUANTIZE", source=INT8).bytes()
    strict, casting = tw.Model(source), tw.Model(source, cast_inputs=True)
    assert strict.inputs[0].quant == QUANT
    stored, other = np.int8([3, 5]), tw.as_tensor([0.0, 1.0]).astype("int8", quant=tw.Quant(0.25))
    assert strict(stored).y.tolist() == casting(stored).y.tolist() == casting(other).y.tolist() == [0, 1]
    assert casting(torch.tensor([0.7, -1.3, 500])).y.tolist() == [0.5, -1.5, 62]
    assert casting(np.uint8([1, 2])).y.tolist() == casting([1, 2]).y.tolist() == [1, 2]
    for wrong in (A[0], other):
        with pytest.raises(tw.InputError, match=r"input 'x'.*cast_inputs"):
            strict(wrong)


def test_a_quantized_output_keeps_its_quant_in_a_tensor_and_is_compared_as_real_values():
    model, x = tw.Model(tflite.unary("QUANTIZE", result=INT8).bytes()), np.float32([0, 1, -2])
    assert (model.outputs[0].quant, model(x).y.tolist()) == (QUANT, [3, 5, -1])
    assert model.run(x, returns="tensorway").y.astype("float32").tolist() == [0, 1, -2]
    assert model.run(x, into={"y": np.zeros(3, np.int8)}).y.tolist() == [3, 5, -1]
    assert tw.compare(lambda x: x, model, x).ok


@pytest.mark.parametrize("value", [[1.0, 2.0], (1, 2.0), [1.5], [np.float32(1)], [A[0]], 1.0], ids=str)
def test_python_floats_are_never_taken_for_stored_integers(value):
    source = tflite.unary("DEQUANTIZE", np.shape(value), INT8).bytes()
    with pytest.raises(tw.InputError, match=r"input 'x': expected int8, got float.*cast_inputs"):
        tw.Model(source)(value)
    assert np.array_equal(tw.Model(source, cast_inputs=True)(value).y, value)


def test_python_integers_are_stored_integers():
    model = tw.Model(tflite.unary("DEQUANTIZE", source=INT8).bytes())
    assert [model(each).y.tolist() for each in ([3, 5], [])] == [[0, 1], []]


def test_a_buffer_with_another_quant_is_refused():
    model, x = tw.Model(tflite.unary("QUANTIZE", result=INT8).bytes()), np.float32([0, 1, -2])
    same, other = (tw.as_tensor(0 * x).astype("int8", quant=each) for each in (QUANT, tw.Quant(0.1)))
    with pytest.raises(tw.InputError, match=r"into\['y'\] has Quant\(scale=0.1.*Quant\(scale=0.5"):
        model.run(x, into={"y": other})
    assert not other.numpy().any()
    assert model.run(x, into={"y": same}).y.astype("float32").tolist() == [0, 1, -2]


@pytest.mark.parametrize("code", "ilqILQ")
def test_an_integer_dtype_is_taken_under_each_of_its_names(code):
    x, made = np.array([1, 2], code), tflite.Builder()
    given = made.tensor([2], x.dtype.name)
    y = made.op("RESHAPE", [given, made.constant(np.int32([2]))], made.tensor([2], x.dtype.name))
    model = tw.Model(made.end({"x": given}, {"y": y}).bytes())
    assert model(x).y.tolist() == model.run(x, into={"y": np.zeros(2, code)}).y.tolist() == [1, 2]


def test_strings_are_checked_as_on_any_runtime():
    made = tflite.Builder()
    words = made.tensor([None], "string")
    picked = made.op(
        "GATHER", [words, made.constant(np.int32([1, 0]))], made.tensor([2], "string"), "GatherOptions"
    )
    model = tw.Model(made.end({"words": words}, {"y": picked}).bytes())
    assert model(["é", "longer"]).y.tolist() == ["longer", "é"]
    with pytest.raises(tw.InputError, match=r"input 'words'.*index \[1\] is None"):
        model(["a", None])


def test_a_recurrent_model_starts_afresh_on_each_call():
    made, one = tflite.Builder(), np.ones((1, 1), np.float32)
    x, state = made.tensor([1, 1]), made.tensor([1, 1], variable=True)
    operands = [x, made.constant(one), made.constant(one), made.constant(one[0]), state]
    y = made.op("RNN", operands, made.tensor([1, 1]), "RNNOptions")
    model = tw.Model(made.end({"x": x}, {"y": y}).bytes())
    assert [model(one).y.item() for _ in range(3)] == [2, 2, 2]


def test_saving_over_the_file_does_not_change_a_loaded_model():
    model = tw.Model(saved(tflite.unary("NEG")))
    Path("m.tflite").write_bytes(b"")
    assert model([1]).y == -1


def test_a_damaged_file_is_named():
    whole = tflite.sum_and_product().bytes()
    for length in range(0, len(whole) - 16, 7):
        with pytest.raises(tw.ModelError, match="cannot load"):
            tw.Model(whole[:length], "litert")
    Path("m.tflite").write_bytes(models.sum_and_product().SerializeToString())
    with pytest.raises(tw.ModelError, match=r"should be \.onnx"):
        tw.Model("m.tflite")


@pytest.mark.parametrize(
    "options", [{"threds": 1}, {"num_threads": 0}, {"model_content": b"x"}, "fast"], ids=str
)
def test_bad_options_are_an_argument_error(options):
    with pytest.raises(tw.ArgumentError):
        tw.Model(tflite.unary("NEG").bytes(), options=options)


@pytest.mark.download
def test_resnet_50_agrees_with_its_original_in_float_and_in_int8():
    from transformers import ResNetForImageClassification

    original = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    noise = torch.randn(6, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    images = torch.nn.functional.interpolate(noise, 224, mode="bicubic")
    content = tflite.resnet(original)
    report = tw.compare(original, content, images[:2], atol=1e-3)
    assert report.ok, report

    small = tw.Model(tflite.to_int8(content, images[:, None].numpy()), cast_inputs=True)
    assert [(each.dtype, bool(each.quant)) for each in (*small.inputs, *small.outputs)] == [
        (tw.int8, True)
    ] * 2
    found = small.run(images[:2], returns="tensorway").logits.astype("float32").numpy()
    wanted = original(images[:2]).logits.detach().numpy()
    assert np.corrcoef(found.ravel(), wanted.ravel())[0, 1] > 0.95


def test_it_passes_the_suite_and_pickles():
    data, rows = tflite.sum_and_product().bytes(), np.arange(6, dtype=np.float32).reshape(2, 3)
    Path("m.tflite").write_bytes(data)
    cases = [
        ({"a": a, "b": a + 1}, {"sum": 2 * a + 1, "product": a * (a + 1)}) for a in (rows, -rows, rows[:1])
    ]
    tw.testing.check_runtime("litert", "m.tflite", cases)
    for source in ("m.tflite", bytearray(data)):
        again = pickle.loads(pickle.dumps(tw.Model(source, returns="torch")))
        assert torch.equal(again(rows, rows).sum, torch.tensor(2 * rows))
