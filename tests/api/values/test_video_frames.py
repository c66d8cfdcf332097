"""Frames that PyAV decodes, against FFmpeg's own packing of them."""

import copy
import gc
import io
import pickle

import av
import numpy as np
import pytest

import tensorway as tw

WIDTH, HEIGHT = 70, 50


@pytest.fixture(scope="module")
def decoded():
    file = io.BytesIO()
    pixels = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", width=WIDTH, height=HEIGHT)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode()])
    with av.open(io.BytesIO(file.getvalue())) as container:
        return next(container.decode(video=0))


def pixels_of(frame):
    """[3, H, W], with each pixel's own U and V."""
    planar = frame.to_ndarray(format="yuv420p")
    chroma = planar[HEIGHT:].reshape(2, HEIGHT // 2, WIDTH // 2).repeat(2, 1).repeat(2, 2)
    return np.concatenate([planar[None, :HEIGHT], chroma])


@pytest.mark.parametrize("name", ["yuv420p", "nv12", "nv21", "p010le"])
def test_each_plane_is_a_view_and_the_pixels_are_right(decoded, name):
    frame = decoded.reformat(format=name)
    assert frame.planes[0].line_size > WIDTH
    tensor = tw.Tensor.from_planes(frame.planes, WIDTH, HEIGHT, name)
    assert [each.address for each in tensor.split_yuv()] == [each.buffer_ptr for each in frame.planes]
    assert [each.stride[1] for each in tensor.split_yuv()] == [each.line_size for each in frame.planes]
    del frame
    gc.collect()
    found = tensor.to_format("ND").numpy()[0]
    assert np.array_equal(found >> 8 if name == "p010le" else found, pixels_of(decoded))


def test_planes_that_lie_apart_are_handed_off_as_one_dense_frame(decoded):
    tensor, dense = tw.Tensor.from_planes(decoded.planes, WIDTH, HEIGHT, "I420"), decoded.to_ndarray()[None]
    assert [reason.kind for reason in tw.explain(tensor, "numpy").reasons] == ["planes"]
    twins = (
        tensor.clone(),
        copy.copy(tensor),
        pickle.loads(pickle.dumps(tensor)),
        tw.as_tensor(tensor, copy=True),
    )
    for array in (
        tensor.numpy(),
        np.asarray(tensor),
        np.from_dlpack(tensor),
        *(t.numpy(copy=False) for t in twins),
    ):
        assert np.array_equal(array, dense)
    nv12 = tw.Tensor(tw.TensorInfo.create_yuv(1, WIDTH, HEIGHT, "NV12"))
    tensor.cast_to(nv12)
    assert np.array_equal(nv12.numpy()[0], decoded.to_ndarray(format="nv12"))
