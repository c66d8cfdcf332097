import weakref

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnxruntime import OrtValue

import tensorway as tw

from support import models


def session(proto):
    return onnxruntime.InferenceSession(proto.SerializeToString())


@pytest.mark.parametrize("target", ["numpy", "torch", "tensorway"])
def test_the_array_under_an_ortvalue_lives_as_long_as_the_result(target):
    array = np.ones(4, np.float32)
    alive = weakref.ref(array)
    result = tw.convert(OrtValue.ortvalue_from_numpy(array), target)
    del array
    assert alive() is not None
    del result
    assert alive() is None


def test_an_ortvalue_on_a_read_only_array_is_read_only():
    value = OrtValue.ortvalue_from_numpy(np.frombuffer(bytes(16), np.float32))
    assert not tw.convert(value, "numpy").flags.writeable
    assert tw.explain(value, "torch").copies
    assert tw.convert(value, "ort") is value


def test_our_ortvalues_work_in_a_session():
    relu = session(models.unary("Relu"))
    value = tw.convert(np.array([2, -1, 3], ">f4")[::-1], "ort")
    assert vars(value).keys() >= vars(OrtValue.ortvalue_from_numpy(np.ones(1))).keys()
    assert relu.run(None, {"x": value})[0].tolist() == [3, 0, 2]
    assert relu.run_with_ort_values(None, {"x": value})[0].numpy().tolist() == [3, 0, 2]


def test_a_binding_output_outlives_the_binding():
    relu = session(models.unary("Relu"))
    binding = relu.io_binding()
    binding.bind_cpu_input("x", np.full(1000, 7, np.float32))
    binding.bind_output("y")
    relu.run_with_iobinding(binding)
    kept = tw.convert(binding.get_outputs()[0], "numpy")
    binding.clear_binding_outputs()
    _ = [relu.run(None, {"x": np.zeros(1000, np.float32)}) for _ in range(4)]
    assert (kept == 7).all()


def test_an_ortvalue_that_is_no_tensor_of_numbers_is_refused():
    nodes = [
        models.node("SequenceConstruct", ["x"], ["seq"]),
        models.node("Cast", ["x"], ["text"], to=models.STRING),
    ]
    outputs = [
        helper.make_tensor_sequence_value_info("seq", models.FLOAT, None),
        models.tensor("text", [1], models.STRING),
    ]
    feed = {"x": OrtValue.ortvalue_from_numpy(np.ones(1, np.float32))}
    sequence, text = session(models.model(nodes, [models.tensor("x", [1])], outputs)).run_with_ort_values(
        None, feed
    )
    sparse = onnxruntime.SparseTensor.sparse_coo_from_numpy(
        np.array([2, 2]), np.ones(1, np.float32), np.array([0]), onnxruntime.OrtDevice.make("cpu", 0)
    )
    for value, word in [(sequence, "seq"), (text, "string"), (sparse, "sparse")]:
        with pytest.raises(tw.UnsupportedError, match=word):
            tw.convert(value, "numpy")
