"""Bools whose byte is neither 0 nor 1, as Pillow's are."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import TensorProto

import tensorway as tw

from support import models

BYTES = [[255, 0, 2], [1, 128, 0]]
CLEAN = b"\1\0\1\1\1\0"


def loose():
    return np.array(BYTES, np.uint8).view(bool)


def stored(value):
    return tw.convert(value, "numpy").view(np.uint8).tobytes()


@pytest.mark.parametrize("target", ["torch", "ort", "jax", "openvino"])
def test_a_consumer_that_would_misread_them_gets_a_copy_with_a_reason(target):
    tensor = tw.empty((2, 3), "uint8")
    tensor.set_data(BYTES)
    tensor = tensor.reshape((2, 3), "bool")
    assert [reason.kind for reason in tw.explain(tensor, target).reasons] == ["bool_bytes"]
    assert stored(tw.convert(tensor, target, will_not_write=True)) == CLEAN
    with pytest.raises(tw.CopyRequiredError, match="neither 0 nor 1"):
        tw.convert(tensor, target, copy=False)
    assert tw.backend(target).obstacles(tensor)
    assert tw.as_tensor(tw.convert(tensor[:, 2:][1], target, will_not_write=True)).tolist() == [False]
    tensor.set_data(loose())
    assert tw.as_tensor(tw.convert(tensor, target, copy=False)).address == tensor.address


def test_numpy_and_arrow_read_them_as_they_are():
    array = loose()
    assert np.shares_memory(tw.as_tensor(array, copy=False).numpy(copy=False), array)
    assert tw.convert(array.ravel(), "arrow").to_pylist() == list(map(bool, CLEAN))


def written(write):
    out = np.zeros((2, 3), bool)
    write(out)
    return out


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: tw.convert(x, "numpy", copy=True),
        lambda x: tw.convert(x.T.copy(), "numpy", layout="AB->BA"),
        lambda x: tw.reshape(np.asfortranarray(x), 6),
        lambda x: tw.as_tensor(list(x)),
        lambda x: tw.as_tensor(x).clone(),
        lambda x: tw.as_tensor(x).astype("bool"),
        lambda x: tw.as_tensor(x).to_format("FRACTAL_NZ").numpy()[0, 0, :2, :3],
        lambda x: np.from_dlpack(tw.as_tensor(x)),
        lambda x: pickle.loads(pickle.dumps(tw.as_tensor(x))),
        lambda x: written(tw.as_tensor(x).copy_to),
        lambda x: written(tw.as_tensor(x).cast_to),
        lambda x: written(lambda out: tw.as_tensor(out).set_data(x)),
    ],
)
def test_every_copy_writes_0_or_1(copy, instruction_set):
    assert stored(copy(loose())) == CLEAN


@given(st.data(), arrays.array_shapes(min_dims=1, max_dims=4, max_side=5))
def test_only_a_views_own_bytes_count(data, shape):
    memory = np.ones(shape, np.uint8)
    memory.flat[data.draw(st.integers(0, memory.size - 1))] = 2
    view = np.asarray(memory[data.draw(arrays.basic_indices(shape))])
    view = view.transpose(data.draw(st.permutations(range(view.ndim))))
    view = np.broadcast_to(view, (2, *view.shape))
    kinds = [reason.kind for reason in tw.explain(view.view(bool), "torch").reasons]
    assert ("bool_bytes" in kinds) == (view == 2).any()


@pytest.mark.parametrize("runtime", ["ort", "openvino"])
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_model_reads_them_as_true(runtime, kind):
    shape, bool_ = ("n", 3), TensorProto.BOOL
    cast = tw.Model(models.unary("Cast", shape, bool_, to=TensorProto.FLOAT), runtime)
    negate = tw.Model(models.unary("Not", shape, bool_, bool_), runtime)
    assert cast(kind(loose())).y.tolist() == [[1, 0, 1], [1, 1, 0]]
    assert stored(negate(kind(loose())).y) == b"\0\1\0\0\0\1"


@pytest.mark.parametrize(
    "make",
    [
        lambda: tw.empty(1000, "bool"),
        lambda: tw.Tensor(tw.TensorInfo.create_nd(1000, "bool")),
        lambda: tw.as_tensor(np.ones(1000, bool)).clone(auto_copy=False),
        lambda: tw.as_tensor(np.ones(1000, bool)).astype("bool", convert=False),
    ],
)
def test_new_bools_can_be_shared_whatever_their_memory_held(make):
    tw.empty(1000, "uint8").numpy()[:] = 7
    mask = make()
    mask.torch(copy=False).fill_(True)
    assert mask.numpy().all()
