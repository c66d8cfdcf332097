import pickle

import cv2
import numpy as np
import pytest

import tensorway as tw
from tensorway import Tensor, TensorInfo

from support import run_python
from support.frameworks import assert_same
from support.systems import FORBID

FORMATS = {"YUV420SP": (2, 2), "YUV422SP": (1, 2), "YUV444SP": (1, 1)}


def counting(info):
    """Frames whose bytes hold their own offsets."""
    return Tensor.from_buffer(info, np.arange(info.mem_size).astype(np.uint8))


def test_worked_values():
    info = TensorInfo.create_yuv(1, 640, 426, "YUV420SP")
    assert (info.shape, info.dtype, info.mem_size, info.nbytes) == (
        (1, 3, 426, 640),
        tw.uint8,
        408960,
        408960,
    )
    assert [TensorInfo.create_yuv(2, 6, 4, name).mem_size for name in FORMATS] == [72, 96, 144]
    frames = counting(TensorInfo.create_yuv(2, 6, 4, "NV12"))
    assert frames.to_format("ND")[1, :, 3, 4].tolist() == [58, 70, 71]
    assert (frames.shape, frames.info.format, frames.numpy().shape) == ((2, 3, 4, 6), "YUV420SP", (2, 6, 6))


@pytest.mark.parametrize("pitch", [None, 8])
@pytest.mark.parametrize("name", FORMATS)
def test_planes_are_views_and_merge_back(name, pitch):
    (down, across), row = FORMATS[name], pitch or 6
    frames = counting(TensorInfo.create_yuv(2, 6, 4, name, pitch=pitch))
    y, uv = frames.split_yuv()
    raw = np.frombuffer(frames.buffer, np.uint8).reshape(2, -1)
    assert_same(y.numpy(), raw[:, : 4 * row].reshape(2, 4, row)[..., :6])
    assert_same(uv.numpy(), raw[:, 4 * row :].reshape(2, 4 // down, -1, 2)[:, :, : 6 // across])
    assert TensorInfo.merge_yuv(y.info, uv.info) == frames.info
    assert TensorInfo.merge_yuv(y.info.ascontiguous(), uv.info.ascontiguous()) == frames.info.ascontiguous()

    full = np.concatenate([y.numpy()[..., None], uv.numpy().repeat(down, 1).repeat(across, 2)], -1)
    dense = frames.to_host(to_contiguous=True)
    assert dense.info == TensorInfo.create_yuv(2, 6, 4, name)
    for each in (
        frames,
        dense,
        frames.clone(),
        tw.convert(frames, "tensorway", copy=True),
        frames.to_format("YUV444SP"),
    ):
        assert_same(each.to_layout("NHWC").numpy(), full)
    assert_same(frames.select_batch(slice(None, None, -1)).to_layout("NHWC").numpy(), full[::-1])

    before = raw.copy()
    frames.select_batch(1).set_zero()
    assert np.count_nonzero(raw != before) == frames.nbytes // 2
    assert not frames.to_format("ND").numpy()[1].any()
    uv.torch()[0, 0, 0, 1] = 255
    assert raw[0, 4 * row + 1] == 255


@pytest.mark.parametrize("pitch", [None, 64])
def test_opencv_agrees_on_the_planes(pitch):
    planar = cv2.cvtColor(
        np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8), cv2.COLOR_RGB2YUV_I420
    )
    frames = Tensor(TensorInfo.create_yuv(1, 30, 20, "NV12", pitch=pitch))
    y, uv = frames.split_yuv()
    y.set_data(planar[None, :20])
    uv.set_data(planar[20:].reshape(2, 1, 10, 15).transpose(1, 2, 3, 0))
    expected = cv2.cvtColor(planar, cv2.COLOR_YUV2RGB_I420)
    assert_same(cv2.cvtColor(frames.numpy(copy=False)[0], cv2.COLOR_YUV2RGB_NV12), expected)
    assert_same(cv2.cvtColorTwoPlane(y.numpy()[0], uv.numpy()[0], cv2.COLOR_YUV2RGB_NV12), expected)


def test_frames_are_set_as_they_are_stored():
    frames = Tensor(TensorInfo.create_yuv(1, 2, 2, "NV12", pitch=4))
    frames.set_data(range(1, 7))
    assert list(bytes(frames.buffer)) == [1, 2, 0, 0, 3, 4, 0, 0, 5, 6, 0, 0]
    assert Tensor(frames.info, frames.numpy().copy()).tolist() == frames.tolist()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: TensorInfo.create_yuv(1, 6, 3, "YUV420SP"), "even width and height"),
        (lambda: TensorInfo.create_yuv(1, 5, 3, "YUV422SP"), "even width"),
        (lambda: TensorInfo.create_yuv(1, 6, 4, "NV12", pitch=5), "pitch"),
        (lambda: TensorInfo.create_yuv(1, 6, 4, "YUYV"), "YUYV"),
        (lambda: TensorInfo.create_yuv(-1, 6, 4, "NV12"), "negative"),
        (
            lambda: TensorInfo.merge_yuv(tw.zeros((1, 4, 6)).info, tw.zeros((1, 2, 6, 2)).info),
            "not the planes",
        ),
        (
            lambda: TensorInfo.merge_yuv(tw.zeros((1, 4, 8))[..., :6].info, tw.zeros((1, 2, 3, 2)).info),
            "strides",
        ),
        (lambda: tw.zeros((1, 3, 4, 6), "uint8").to_format("NV12"), "resampling"),
        (lambda: tw.zeros((1, 3, 4, 6), "uint8").split_yuv(), "YUV"),
    ],
)
def test_what_is_not_a_frame_is_refused(make, words):
    with pytest.raises(tw.TensorwayError, match=words):
        make()


# A 4×2 frame in each layout, and its pixels.
PIXELS = [[[[1, 2, 3, 4], [5, 6, 7, 8]], [[10, 10, 11, 11]] * 2, [[20, 20, 21, 21]] * 2]]
STORED = {
    "I420": ("I420", {}, [1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 20, 21]),
    "NV21": ("NV21", {}, [1, 2, 3, 4, 5, 6, 7, 8, 20, 10, 21, 11]),
    "P010": ("P010", {"pitch": 10}, [1, 2, 3, 4, 0, 5, 6, 7, 8, 0, 10, 20, 11, 21]),
    "pitched I420": ("I420", {"pitch": 6}, [1, 2, 3, 4, 0, 0, 5, 6, 7, 8, 0, 0, 10, 11, 0, 20, 21]),
    "own pitch": ("NV12", {"pitch": (5, 4)}, [1, 2, 3, 4, 0, 5, 6, 7, 8, 0, 10, 20, 11, 21]),
    "padded height": ("NV12", {"offsets": (0, 10)}, [1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 10, 20, 11, 21]),
    "V before U": ("I420", {"offsets": (0, 10, 8)}, [1, 2, 3, 4, 5, 6, 7, 8, 20, 21, 10, 11]),
}


@pytest.mark.parametrize(("name", "options", "samples"), STORED.values(), ids=STORED)
def test_a_decoders_layouts_are_read_and_written(name, options, samples):
    info = TensorInfo.create_yuv(1, 4, 2, name, **options)
    assert pickle.loads(pickle.dumps(info)) == info == info.replace()
    memory = np.array(samples, info.dtype.numpy)
    frame = Tensor.from_buffer(info, memory)
    assert frame.to_format("ND").tolist() == PIXELS
    assert frame.split_yuv()[0].tolist() == [PIXELS[0][0]]
    dense = frame.astype(frame.dtype)
    frame.set_zero()
    assert not memory.any()
    frame.set_data(dense.numpy())
    assert memory.tolist() == samples


def test_frames_whose_planes_lie_apart_come_in_batches():
    frames = Tensor(TensorInfo.create_yuv(3, 4, 2, "I420", pitch=(8, 4, 2)))
    frames.set_data(np.arange(36).reshape(3, 3, 4))
    assert (
        frames.select_batch(slice(None, None, -2)).tolist() == np.arange(36).reshape(3, 3, 4)[::-2].tolist()
    )
    assert frames.select_batch(1).split_yuv()[2].tolist() == [[[22, 23]]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pitch": (4, 2)}, "3 planes"),
        ({"pitch": (4, 1, 2)}, "plane 1"),
        ({"offsets": (0, 7, 10)}, "overlap"),
        ({"offsets": (0, -2, 10)}, "lies first"),
    ],
)
def test_impossible_planes_are_refused(options, words):
    with pytest.raises(tw.ArgumentError, match=words):
        TensorInfo.create_yuv(1, 4, 2, "I420", **options)


def test_nothing_touches_what_lies_between_separate_planes():
    code = f"""
        {FORBID}
        import mmap, pickle, numpy as np, pytest, tensorway as tw
        page = mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, 4 * page), np.uint8)
        assert forbid(memory.ctypes.data + page, page)
        luma, between, chroma = memory[3 * page :][:8], memory[2 * page :][:12], memory[:4].reshape(1, 2, 2)
        frame = tw.Tensor.from_planes([luma, chroma], 4, 2, "NV12")
        frame.set_data(range(12))
        frame.copy_to(tw.Tensor.from_buffer(frame.info.ascontiguous(), between))
        assert between.tolist() == [*luma, *chroma.flat] == list(range(12))
        assert pickle.loads(pickle.dumps(frame)).tolist() == frame.torch().tolist() == frame.clone().tolist()
        assert bytes(frame.buffer) == b"" and bytes(frame.split_yuv()[1].buffer) == bytes(range(8, 12))
        for unsafe in (memoryview, tw.Tensor.export_data, tw.Tensor.as_formular,
                       lambda t: t.view(t.info), tw.Tensor.from_following):
            with pytest.raises((tw.TensorwayError, BufferError)):
                unsafe(frame)
        print("untouched")
    """
    assert run_python(code) == "untouched"


@pytest.mark.parametrize(
    ("planes", "words"),
    [
        ([bytes(8)], "2 planes"),
        ([bytes(8), bytes(3)], "plane 1.*do not hold"),
        ([bytes(9), bytes(4)], "plane 0.*pitch="),
        ([np.zeros((4, 2), np.uint8).T, bytes(4)], "plane 0.*dense rows"),
        ([bytes(8), [0] * 4], "plane 1.*not plain memory"),
    ],
)
def test_planes_that_do_not_hold_the_frame_are_refused(planes, words):
    with pytest.raises(tw.ArgumentError, match=words):
        Tensor.from_planes(planes, 4, 2, "NV12")
