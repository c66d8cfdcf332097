import pickle

import numpy as np
import pytest

import tensorway as tw
from tensorway import Quant, TensorInfo

PADDED = TensorInfo.create_nd([1, 3, 80, 80, 85], "int8", [2457600, 819200, 10240, 128, 1])


def test_mem_size_includes_trailing_padding():
    assert (PADDED.mem_size, PADDED.nbytes) == (2457600, 3 * 80 * 80 * 85)
    assert TensorInfo.create_nd([1, 1000], "int8", [1024, 1]).mem_size == 1024
    assert TensorInfo.create_nd([0, 1000], "int8", [1024, 1]).mem_size == 0
    tensor = tw.Tensor(PADDED)
    assert (tensor.mem_size, tensor.buffer.size) == (2457600, 2457600)
    assert tensor[0, -1, -1, -1, -1].address + 1 - tensor.address == 2457557


def test_a_views_mem_size_stops_where_the_memory_does():
    corner = tw.zeros((4, 8), "uint8")[2:, 5:]
    assert (corner.info.mem_size, corner.mem_size) == (16, 11)
    assert tw.as_tensor(np.zeros((4, 8), np.uint8)[:, :3]).mem_size == 27


def test_dense_forms():
    assert not PADDED.is_contiguous
    assert PADDED.ascontiguous() == TensorInfo.create_nd(PADDED.shape, "int8")
    assert PADDED.astype("float32").stride == (6528000, 2176000, 27200, 340, 4)
    assert PADDED.clone() == TensorInfo(PADDED) == PADDED


@pytest.mark.parametrize(
    ("info", "shape", "stride"),
    [
        (PADDED, (19200, 85), (128, 1)),
        (TensorInfo.create_nd((2, 1, 3), "int16"), (6,), (2,)),
        (TensorInfo.create_nd((1, 1), "int16"), (), ()),
        (TensorInfo.create_nd((2, 3), "int4"), (6,), None),
        (TensorInfo.create_nd((2, 2, 3, 4), "int8", quant=Quant([1, 2], axis=1)), (2, 2, 12), (24, 12, 1)),
        (TensorInfo.create_yuv(2, 6, 4, "NV12", pitch=8), (12, 6), (8, 1)),
    ],
)
def test_as_formular_has_the_fewest_axes(info, shape, stride):
    assert (info.as_formular().shape, info.as_formular().stride, info.as_formular().quant) == (
        shape,
        stride,
        info.quant,
    )
    tensor = tw.Tensor(info)
    assert (tensor.as_formular().info, tensor.as_formular().address) == (info.as_formular(), tensor.address)


def test_a_match_is_what_copy_to_needs():
    def info(shape=(2, 2), dtype="int8", stride=None, **more):
        return TensorInfo.create_nd(shape, dtype, stride, **more)

    base = info(layout="HW", quant=Quant(0.5))
    packed = TensorInfo.create_packed((2, 2), "int8", "FRACTAL_NZ")
    for other in (info(), info(stride=(8, 2)), base):
        assert base.is_match(other)
        tw.Tensor(base).copy_to(tw.Tensor(other))
    for other in (info((4,)), info(dtype="uint8"), packed, info(layout="WH"), info(quant=Quant(0.25))):
        assert not base.is_match(other)
        with pytest.raises(tw.ArgumentError, match="differ in"):
            tw.Tensor(base).copy_to(tw.Tensor(other))


@pytest.mark.parametrize("layout", ["N", "NC", "NW", "NWC", "HWC", "NHWC", "NCHW", "NMC", "NMD", "LNHWC"])
def test_axes_are_found_by_label(layout):
    tensor = tw.empty(range(2, 2 + len(layout)), "uint8", layout=layout)
    assert tensor.layout == layout
    assert tuple(map(tensor.info.dim, layout)) == tensor.shape
    with pytest.raises(tw.ArgumentError, match="no axis 'X'"):
        tensor.info.dim("X")


def test_image_rows_are_aligned():
    info = TensorInfo.create_image(2, 5, 4, "RGB8", row_alignment=32)
    assert (info.shape, info.stride, info.mem_size, info.layout) == (
        (2, 4, 5, 3),
        (128, 32, 3, 1),
        256,
        "NHWC",
    )
    assert tw.Requirements(info).mem_size == 256
    assert tw.Tensor(info).reshape((8, 15)).stride == (32, 1)
    with pytest.raises(tw.CopyRequiredError):
        tw.Tensor(info).reshape([120])


@pytest.mark.parametrize(
    ("name", "channels", "dtype"),
    [
        *[(f"U{bits}", 1, f"uint{bits}") for bits in (8, 16, 32)],
        *[(f"S{bits}", 1, f"int{bits}") for bits in (8, 16, 32)],
        *[("F32", 1, "float32"), ("F64", 1, "float64"), ("BGR8", 3, "uint8"), ("BGRA8", 4, "uint8")],
        *[("RGB16", 3, "uint16"), ("RGBs8", 3, "int8"), ("RGBf32", 3, "float32"), ("RGBAf64", 4, "float64")],
    ],
)
def test_a_pixel_format_is_channels_and_a_dtype(name, channels, dtype):
    assert TensorInfo.create_image(1, 5, 4, name) == TensorInfo.create_nd(
        (1, 4, 5, channels), dtype, layout="NHWC"
    )


def test_replace_keeps_padding_and_keeps_dense_dense():
    image = TensorInfo.create_image(2, 5, 4, "RGB8", row_alignment=32)
    assert image.replace(dtype="int8", shape=(1, 3, 5, 3)).stride == image.stride
    assert image.ascontiguous().replace(shape=(2, 2, 2, 2)).stride == (8, 4, 2, 1)
    assert image.replace(layout=None, shape=[256], stride=None).is_contiguous
    with pytest.raises(tw.ArgumentError, match="Pass stride="):
        image.replace(dtype="float32")


@pytest.mark.parametrize(
    "info",
    [
        PADDED,
        TensorInfo.create_yuv(2, 6, 4, "YUV444SP", pitch=8),
        TensorInfo.create_packed(
            [3], "int8", "FRACTAL_Z", expand_dims="1011", c0=4, quant=Quant([1, 2, 3], 1, 0)
        ),
    ],
)
def test_an_info_is_a_value(info):
    assert {info: 1}[pickle.loads(pickle.dumps(info))] == 1
    assert info.replace() == tw.Tensor(info).info == info
    assert "\n" not in repr(info)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: TensorInfo.create_nd((2, 3), "int8", layout="HWC"), "3 axes"),
        (lambda: TensorInfo.create_nd((2, 3), "int8", layout="HH"), "used once"),
        (lambda: TensorInfo.create_nd((2, 3), "int8", (2**62, 1)), "overflow"),
        (lambda: TensorInfo.create_nd((2, 4), "int4", (8, 1)), "dense"),
        (lambda: TensorInfo.create_image(1, 2, 2, "RGB7"), "RGB7"),
        (lambda: TensorInfo.create_image(1, 2, 2, "RGB8", row_alignment=0), "row_alignment"),
        (lambda: TensorInfo.create_image(1, -2, 2, "RGB8"), "negative"),
        (lambda: TensorInfo.create_image(2**40, 2**40, 2**40, "RGB8"), "overflow"),
        (lambda: TensorInfo.create_packed((2**58, 1), "int8", "FRACTAL_NZ"), "overflow"),
        (lambda: TensorInfo.create_yuv(2, 6, 4, "NV12", pitch=8).replace(format="NV16"), "stride="),
        (lambda: PADDED.replace(colour="red"), "no field 'colour'"),
        (lambda: PADDED.is_match(3), "TensorInfo"),
    ],
)
def test_an_impossible_description_is_refused(make, words):
    with pytest.raises(tw.TensorwayError, match=words):
        make()
