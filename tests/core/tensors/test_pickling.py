import functools
import pickle

import numpy as np
import pytest

import tensorway as tw

from support import ROOT
from support.frameworks import DTYPES, assert_same, sample


@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("shape", [(3, 5), (), (0, 2)])
def test_a_tensor_comes_back_whole_on_memory_of_its_own(protocol, name, shape):
    values = sample(name, shape).T
    back = pickle.loads(pickle.dumps(tw.as_tensor(values), protocol))
    assert_same(back.numpy(), values)
    assert not back.readonly


def test_a_view_carries_only_its_own_elements():
    big = np.zeros((1000, 1000))
    assert len(pickle.dumps(tw.as_tensor(big[:2, :2]))) < 300
    assert len(pickle.dumps(tw.as_tensor(big[5, :2]))) < 300


def test_protocol_5_carries_the_data_out_of_band():
    values, buffers = np.arange(1000), []
    data = pickle.dumps(tw.as_tensor(values), 5, buffer_callback=buffers.append)
    assert len(data) < 300
    assert_same(pickle.loads(data, buffers=buffers).numpy(), values)
    with pytest.raises(tw.ExchangeError, match="damaged"):
        pickle.loads(data, buffers=[bytes(8)])


def test_what_format_1_stored_still_opens():
    stored = pickle.loads((ROOT / "tests/core/stored/format-1.pickle").read_bytes())
    assert (stored["tensor"].dtype, stored["tensor"].tolist()) == (tw.bfloat16, [[1, 2, 3], [4, 5, 6]])
    assert (stored["packed"].dtype, stored["packed"].tolist()) == (tw.int4, [-8, 7, 1])
    assert stored["info"] == tw.TensorInfo.create_nd((2, 3), "float32", (16, 4))
    assert (stored["dtype"], stored["device"]) == (tw.float8_e4m3fn, tw.Device("cuda:1"))
    assert stored["outputs"].items() == [("b", 1), ("a", 2)]
    assert (stored["value"].name, stored["value"].dtype, stored["value"].shape) == ("x", tw.int64, ("n", 3))


WHOLE_INFOS = {
    "quantized": tw.TensorInfo.create_nd(
        (2, 3), "int8", layout="NC", quant=tw.Quant([0.5, 2], [1, 0], axis=0)
    ),
    "reversed": tw.TensorInfo.create_nd((2, 3), "float32", (-32, 4)),
    "image": tw.TensorInfo.create_image(1, 2, 2, "RGB8", row_alignment=16),
    "frames": tw.TensorInfo.create_yuv(1, 4, 2, "NV12", pitch=8),
    "packed": tw.TensorInfo.create_packed(
        (3, 2), "float16", "NC1HWC0", layout="CW", c0=4, expand_dims="1010"
    ),
}


def counting(info):
    """A tensor whose stored elements count from 0, or for a packed one, whose values do."""
    tensor = tw.Tensor(info)
    tensor.set_data(np.arange(info.size if info.c0 else info.storage_size))
    return tensor


def assert_counts(tensor, info):
    assert tensor.info == info
    values = (tensor.to_format("ND") if info.c0 else tensor).numpy()
    assert values.ravel().tolist() == list(range(values.size))


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("name", WHOLE_INFOS)
def test_the_whole_info_survives(name, protocol):
    assert_counts(pickle.loads(pickle.dumps(counting(WHOLE_INFOS[name]), protocol)), WHOLE_INFOS[name])


def test_the_whole_infos_that_format_1_stored_still_open():
    stored = pickle.loads((ROOT / "tests/core/stored/format-1-infos.pickle").read_bytes())
    for name, info in WHOLE_INFOS.items():
        assert_counts(stored[name], info)


def test_a_view_keeps_its_own_labels_and_scales():
    back = pickle.loads(pickle.dumps(counting(WHOLE_INFOS["quantized"])[1:, ::2]))
    assert (back.layout, back.astype("float32").tolist()) == ("NC", [[6, 10]])


@pytest.mark.parametrize("stride", [None, (0, 4)])
def test_out_of_band_data_is_read_where_it_lies(stride):
    tensor, buffers = tw.Tensor(tw.TensorInfo.create_nd((1, 3), "int32", stride)), []
    back = pickle.loads(pickle.dumps(tensor, 5, buffer_callback=buffers.append), buffers=buffers)
    tensor.set_data([1, 2, 3])
    assert (back.tolist(), back.info) == ([[1, 2, 3]], tensor.info)


def test_a_newer_format_is_refused():
    function, (version, *rest) = tw.zeros(1).info.__reduce__()
    with pytest.raises(tw.UnsupportedError, match="newer tensorway"):
        function(version + 1, *rest)


def test_reports_and_errors_cross_processes():
    explanation = pickle.loads(pickle.dumps(tw.explain(np.ones(3)[::-1], "torch")))
    assert (explanation.reasons[0].kind, explanation.nbytes) == ("negative_stride", 24)
    for error in (
        tw.ModelNotFoundError("gone"),
        tw.NoSuchOutputError("gone"),
        tw.MissingFrameworkError("gone"),
    ):
        back = pickle.loads(pickle.dumps(error))
        assert (type(back), str(back)) == (type(error), "gone")


def test_the_functions_and_classes_that_format_1_named_still_open():
    stored = pickle.loads((ROOT / "tests/core/stored/format-1-names.pickle").read_bytes())
    assert len(stored) > 70
    for name, value in stored.items():
        assert value is functools.reduce(getattr, name.removeprefix("tensorway.").split("."), tw)
    assert b"core.t" not in pickle.dumps(stored)  # new pickles name no module that may move


@pytest.mark.parametrize("name", ["numpy", "tensorway"])
def test_a_backend_that_was_used_can_be_pickled(name):
    value = tw.convert(np.ones(2), name)
    assert pickle.loads(pickle.dumps(tw.backend(name))).cast(value, "int8").dtype == "int8"


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("numpy", "numpy\nNumpy"),
        ("torch", "torch.backend\nTorch"),
        ("jax", "jax\nJax"),
        ("arrow", "arrow\nArrow"),
    ],
)
def test_a_backend_pickles_and_so_did_those_of_release_0_2(name, stored):
    backend, value = tw.backend(name), tw.convert(np.ones(2, np.float32), name)
    assert pickle.loads(pickle.dumps(backend)) is backend
    old = pickle.loads(f"\x80\2ctensorway.adapters.{stored}Backend\n)\x81.".encode("latin-1"))
    assert old.to_tensor(old.cast(value, "int8")).tolist() == [1, 1]


def test_what_format_2_stored_still_opens():
    stored = pickle.loads((ROOT / "tests/core/stored/format-2.pickle").read_bytes())
    assert stored["planes"] == tw.TensorInfo.create_yuv(1, 4, 2, "I420", pitch=(8, 4, 2))
    assert stored["frame"].split_yuv()[2].tolist() == [[[10, 11]]]
    assert stored["backend"] is tw.backend("numpy")
    assert stored["input"] == tw.ValueInfo("x", tw.int8, (1, "n"), quant=tw.Quant(0.5, 3))
