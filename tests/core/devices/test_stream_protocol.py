"""DLPack's stream protocol against a recording producer and consumer, on a GPU that no machine has."""

import numpy as np
import pytest
import torch

import tensorway as tw

from support import capsules, run_python
from support.capsules import Producer

ABSENT = (2, 63)
INFO = tw.TensorInfo.create_nd((2, 3), "float32")


class Recorder(Producer):
    """As PyTorch does, it orders nothing unless it is given a stream."""

    def __init__(self, device=ABSENT):
        super().__init__(np.zeros((2, 3), np.float32), device=device, data=4096)

    def __dlpack__(self, *, stream=-1, max_version=None):
        return super().__dlpack__(stream=stream, max_version=max_version)


class OldRecorder(Recorder):
    def __dlpack__(self, stream=-1):
        return super().__dlpack__(stream=stream)


class Stream:
    def __cuda_stream__(self):
        return 0, 0xA0


class AnyDevicesStream:
    """What a torch.Stream on a GPU shows."""

    stream_id, native_handle = 3, 0xA0


def consume(tensor, stream):
    capsules.release(capsules.consume(tensor.__dlpack__(stream=stream, max_version=(1, 0))))


@pytest.mark.parametrize("kind", [Recorder, OldRecorder])
@pytest.mark.parametrize(
    ("given", "asked", "own"),
    [(None, None, 1), (0xA0, 0xA0, 0xA0), (Stream(), 0xA0, 0xA0), (AnyDevicesStream(), 0xA0, 0xA0)],
)
def test_a_producer_is_told_the_stream_that_the_tensor_then_knows(kind, given, asked, own):
    producer = kind()
    tensor = tw.from_dlpack(producer, stream=given)
    assert (producer.streams, tensor.stream, tensor[0].stream) == ([asked], own, own)


@pytest.mark.parametrize(
    ("own", "consumers", "asked"),
    [
        (None, [None, 1, -1], []),
        (None, [0xB0, 2], [0xB0, 2]),
        (0xA0, [0xA0, -1], []),
        (0xA0, [None, 1, 0xB0], [None, None, 0xB0]),
    ],
)
def test_each_consumer_on_another_stream_is_ordered_and_no_other(own, consumers, asked):
    producer = Recorder()
    view = tw.from_dlpack(producer, stream=own).permute((1, 0))[1:]
    for stream in consumers:
        consume(view, stream)
    assert producer.streams[1:] == asked


def test_a_producers_memory_is_released_once_after_its_last_consumer():
    producer = Recorder()
    managed = capsules.consume(tw.from_dlpack(producer).__dlpack__(max_version=(1, 0)))
    assert producer.releases == 0
    capsules.release(managed)
    assert producer.releases == 1


@pytest.mark.parametrize("stream", [0, -2, True, 1.5, "1", 2**64])
def test_a_consumers_bad_stream_is_refused(stream):
    with pytest.raises(tw.ArgumentError, match="stream="):
        consume(tw.from_dlpack(Recorder()), stream)


@pytest.mark.parametrize("stream", [-1, "default", 1.0])
def test_an_owners_bad_stream_is_refused_and_nothing_is_released(stream):
    released = []
    with pytest.raises(tw.ArgumentError, match="a stream must be"):
        tw.Tensor.wrap(4096, INFO, device="cuda:63", stream=stream, release=released.append)
    assert released == []


def test_a_torch_stream_of_the_cpu_is_refused():
    with pytest.raises(tw.ArgumentError, match="not a GPU's"):
        tw.Tensor.wrap(4096, INFO, device="cuda:63", stream=torch.Stream("cpu"))


def test_host_memory_has_no_stream():
    assert tw.zeros(2).stream is None
    for call in (
        lambda: tw.from_dlpack(np.zeros(2), stream=5),
        lambda: tw.Tensor.wrap(4096, INFO, stream=5),
    ):
        with pytest.raises(tw.ArgumentError, match="has no stream"):
            call()


def test_streams_that_nothing_can_order_are_an_error_and_not_a_race():
    tensor = tw.Tensor.wrap(4096, INFO, device="cuda:63", stream=0xA0)
    consume(tensor, 0xA0)
    assert tensor.__cuda_array_interface__["stream"] == 0xA0
    with pytest.raises(tw.DeviceError, match="cannot order one stream after another"):
        consume(tensor, 0xB0)


@pytest.mark.parametrize("target", ["numpy", "torch", "ort", "jax", "openvino", "arrow"])
def test_no_framework_is_given_memory_that_it_cannot_reach(target):
    with pytest.raises(tw.DeviceError, match="the tensor is on cuda:63"):
        tw.convert(Recorder(), target)


def test_an_absent_device_names_what_is_missing():
    code = """
        import sys, numpy as np, tensorway as tw
        sys.modules["cuda"] = None
        for call in (
            lambda: tw.zeros(2, device="cuda"),
            lambda: tw.zeros(2).to("cuda_host"),
            lambda: tw.convert(np.ones(2), "ort", device="cuda:63"),
            lambda: tw.normalize(tw.Tensor.wrap(4096, tw.zeros((1, 1, 3)).info, device="cuda"), 0, 1),
            lambda: tw.as_tensor(type("A", (), {"__cuda_array_interface__": {
                "shape": (1,), "typestr": "<f4", "data": (4096, False)}})()),
        ):
            try:
                call()
            except tw.DeviceError as error:
                print("tensorway[cuda]" in str(error))
    """
    assert run_python(code).split() == ["True"] * 5
