import numpy as np
import pytest
import torch

import tensorway as tw

from support.frameworks import TYPES, assert_same, make, read, sample

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
IMAGE = np.random.default_rng(0).integers(0, 256, (37, 150, 3), np.uint8)


def by_numpy(image, mean=MEAN, std=STD, scale=1 / 255, work=np.float32):
    return (image.astype(work) * work(scale) - work(mean)) / work(std)


CHW = by_numpy(IMAGE).transpose(2, 0, 1)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", ["uint8", "uint16", "float16", "float32"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("size", [(1, 1), (5, 9), (2, 37, 150), (0, 4)])
def test_the_bits_are_those_of_the_formula_in_float32(name, channels, size):
    image, mean, std = (
        sample(name, (*size, channels)),
        np.arange(channels) / 7,
        np.arange(1, channels + 1) / 3,
    )
    for view in (image, image[..., ::-1, ::2, :], np.moveaxis(np.moveaxis(image, -1, 0).copy(), 0, -1)):
        for reverse in (False, True):
            expected = by_numpy(view[..., ::-1] if reverse else view, mean, std)
            options = {"scale": 1 / 255, "reverse_channels": reverse}
            assert_same(tw.normalize(view, mean, std, **options), np.moveaxis(expected, -1, -3))
            assert_same(tw.normalize(view, mean, std, layout="HWC", **options), expected)
            assert_same(
                tw.normalize(np.moveaxis(view, -1, -3), mean, std, layout="CHW->HWC", **options), expected
            )


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    ("mean", "std", "scale"), [(0.5, 0.3, 1 / 255), (127.5, 128, 1), (1e-40, 1e-41, 1e-39), (3, -3e37, 1e38)]
)
def test_every_byte_is_normalized_exactly(mean, std, scale):
    values = np.tile(np.arange(256, dtype=np.uint8), (40, 1))
    with np.errstate(all="ignore"):
        assert_same(
            tw.normalize(values, mean, std, scale=scale, layout="HW"), by_numpy(values, mean, std, scale)
        )


@pytest.mark.parametrize("framework", TYPES)
def test_the_result_is_the_inputs_kind_or_is_out(framework):
    for _ in range(2):  # a repeated call must give the same
        result = tw.normalize(make(framework, IMAGE), MEAN, STD, scale=1 / 255)
        assert isinstance(result, TYPES[framework])
        assert_same(read(result), CHW)
        out = make(framework, np.zeros(CHW.shape, np.float32))
        assert tw.normalize(IMAGE, torch.tensor(MEAN).view(3, 1, 1), STD, scale=1 / 255, out=out) is out
        assert_same(read(out), CHW)


def test_other_dtypes_lose_no_digits():
    assert_same(tw.normalize(IMAGE, MEAN, STD, scale=1 / 255, dtype="float16"), CHW.astype(np.float16))
    assert_same(
        tw.normalize(IMAGE, MEAN, STD, layout="HWC", dtype="float64"),
        by_numpy(IMAGE, scale=1, work=np.float64),
    )
    assert tw.normalize(np.array([2**40 + 1]), 2**40, 2, layout="W").tolist() == [0.5]


def test_out_may_be_a_slice_the_input_or_quantized_and_packed():
    batch = np.zeros((2, 3, 40, 160), np.float32)
    tw.normalize(IMAGE, MEAN, STD, scale=1 / 255, out=batch[1, :, :37, :150])
    assert_same(batch[1, :, :37, :150], CHW)
    assert np.count_nonzero(batch) == CHW.size
    floats = IMAGE.astype(np.float32)
    tw.normalize(floats, MEAN, STD, scale=1 / 255, out=floats.reshape(CHW.shape))
    assert_same(floats.reshape(CHW.shape), CHW)
    quant = tw.Quant(0.02, -3)
    packed = tw.Tensor(tw.TensorInfo.create_packed((1, *CHW.shape), "int8", "NC1HWC0", quant=quant))
    tw.normalize(IMAGE[None], MEAN, STD, scale=1 / 255, out=packed)
    assert_same(packed.to_format("ND").numpy()[0], tw.as_tensor(CHW).astype("int8", quant=quant).numpy())


def test_a_quantized_input_is_normalized_by_its_values():
    source = tw.as_tensor(IMAGE).astype("int8", quant=tw.Quant([2, 3, 4], [0, -9, 9], axis=2))
    expected = by_numpy(source.astype("float32").numpy()[..., ::-1]).transpose(2, 0, 1)
    assert_same(tw.normalize(source, MEAN, STD, scale=1 / 255, reverse_channels=True).numpy(), expected)


def test_a_mean_that_is_changed_in_place_takes_effect():
    for mean in ([0.0], np.zeros(1), [torch.zeros(())], [np.zeros(1)]):
        assert tw.normalize(np.ones(1), mean, 1, layout="C").tolist() == [1]
        mean[0] += 1
        assert tw.normalize(np.ones(1), mean, 1, layout="C").tolist() == [0]


def test_subnormals_survive_a_caller_that_flushes_them():
    tiny = np.float32([1e-40] * 40)
    assert torch.set_flush_denormal(True)
    try:
        result = tw.normalize(tiny, 0, 1, layout="W")
        assert not (tiny * np.float32(1)).view(np.uint32).any()
    finally:
        torch.set_flush_denormal(False)
    assert_same(result, tiny)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *[({"mean": each}, "mean") for each in ([1, 2], [], np.nan, 1e300, "1", None, [[1, 2, 3]] * 2, 1j)],
        *[({"std": each}, "std") for each in ([1, 0, 1], 1e-60, [1] * 4, np.inf)],
        ({"scale": [1, 2, 3]}, "scale"),
        ({"layout": "HWC->CHD"}, "layout"),
        ({"layout": "NHWC->NCHW"}, "4 axes"),
        ({"layout": "CHW->HWC"}, "37 channels"),
        ({"layout": "HWD", "reverse_channels": True}, "axis C"),
        ({"dtype": "int8", "out": None}, "floats"),
        ({"out": np.zeros(IMAGE.shape, np.float32)}, "shape"),
        ({"out": np.zeros(CHW.shape)}, "float64"),
        ({"out": tw.zeros(CHW.shape, layout="HWC")}, "axes CHW"),
        ({"out": np.broadcast_to(np.float32(0), CHW.shape)}, "out: .*read-only"),
        ({"out": torch.zeros(1).expand(CHW.shape)}, "out: .*overlap"),
        ({"out": []}, "out: a list"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_is_written(arguments, words):
    out = np.zeros(CHW.shape, np.float32)
    with pytest.raises(tw.ArgumentError, match=words):
        tw.normalize(IMAGE, **{"mean": MEAN, "std": STD, "out": out} | arguments)
    assert not out.any()


def test_channels_are_reversed_across_the_planes_of_frames():
    out = tw.Tensor(tw.TensorInfo.create_yuv(1, 150, 37, "NV24").astype("float32"))
    tw.normalize(IMAGE[None, ..., ::-1], MEAN, STD, scale=1 / 255, reverse_channels=True, out=out)
    assert_same(out.to_format("ND").numpy()[0], CHW)
