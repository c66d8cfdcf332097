import numpy as np
import pytest
import torch

import tensorway as tw

from support import capsules
from support.capsules import LegacyProducer, Producer


@pytest.fixture
def array():
    return np.arange(12, dtype=np.float32)


@pytest.mark.parametrize("kind", [Producer, LegacyProducer])
@pytest.mark.parametrize("take", [tw.from_dlpack, tw.as_tensor, lambda x: tw.from_dlpack(x.__dlpack__())])
def test_both_capsule_kinds_are_shared_and_released_once(array, kind, take):
    producer = kind(array, shape=(3, 4))
    tensor = take(producer)
    tensor.numpy()[1, 0] = -1
    assert (array[4], tensor.stride, producer.releases) == (-1, (16, 4), 0)
    del tensor
    assert (producer.exports, producer.releases) == (1, 1)


def test_byte_offset_and_strides_are_honoured(array):
    tensor = tw.from_dlpack(Producer(array, shape=(2, 3), strides=(-1, 2), byte_offset=8))
    assert tensor.tolist() == [[2, 4, 6], [1, 3, 5]]


def test_the_stride_of_a_unit_axis_means_nothing(array):
    producer = Producer(array, shape=(1, 3, 1), strides=(-7, 1, 2**62 + 1))
    assert tw.convert(producer, "ort", copy=False).numpy().ravel().tolist() == [0, 1, 2]
    assert tw.convert(producer, "torch", copy=False).ravel().tolist() == [0, 1, 2]


def test_the_read_only_flag_is_kept(array):
    tensor = tw.from_dlpack(Producer(array, flags=capsules.READ_ONLY))
    assert tensor.readonly
    assert not np.from_dlpack(tensor).flags.writeable
    with pytest.raises(BufferError, match="legacy"):
        tensor.__dlpack__()
    assert not tw.from_dlpack(tensor.__dlpack__(copy=True)).readonly


def test_a_copy_made_by_the_producer_is_reported_and_its_flag_is_not_forwarded(array):
    producer = Producer(array, flags=capsules.IS_COPIED)
    with tw.trace_copies() as trace:
        tensor = tw.from_dlpack(producer)
        managed = capsules.consume(tensor.__dlpack__(max_version=(1, 0)))
    assert (len(trace), tensor.address, managed.flags) == (1, array.ctypes.data, 0)
    capsules.release(managed)
    with pytest.raises(tw.CopyRequiredError, match="producer"):
        tw.from_dlpack(producer, copy=False)


def test_sub_byte_elements_are_read_packed_padded_and_in_lanes():
    raw = np.array([0x21, 0x0F], np.uint8)
    assert tw.from_dlpack(Producer(raw, shape=(3,), dtype=(0, 4, 1))).tolist() == [1, 2, -1]
    assert tw.from_dlpack(Producer(raw, dtype=(0, 4, 1), flags=capsules.PADDED)).tolist() == [1, -1]
    assert tw.from_dlpack(Producer(raw, dtype=(17, 4, 2))).tolist() == [0.5, 1, -6, 0]


def test_a_spent_capsule_is_refused(array):
    capsule = array.__dlpack__()
    with pytest.raises(tw.ArgumentError, match="consume"):
        tw.explain(capsule, "torch")
    tw.from_dlpack(capsule)
    with pytest.raises(tw.ExchangeError, match="already consumed"):
        tw.from_dlpack(capsule)


@pytest.mark.parametrize(
    ("description", "words"),
    [
        ({"dtype": (2, 128, 1)}, "unknown DLPack dtype"),
        ({"dtype": (99, 32, 1)}, "code 99"),
        ({"dtype": (2, 32, 4)}, "4 lanes"),
        ({"major": 2}, "version 2"),
        ({"ndim": -1}, "rank -1"),
        ({"shape": (1,) * 65}, "rank 65"),
        ({"shape": (-3,)}, "negative length"),
        ({"shape": (2**40, 2**40)}, "overflow"),
        ({"shape": (0, 2**40, 2**40)}, "overflow"),
        ({"shape": (4,), "strides": (2**62,)}, "overflow"),
        ({"shape": (4,), "strides": (-(2**50),)}, "address space"),
        ({"data": None}, "null data pointer"),
        ({"shape": (4,), "strides": (2,), "dtype": (0, 4, 1)}, "must be dense"),
    ],
)
def test_a_malformed_capsule_is_refused_and_left_to_its_owner(array, description, words):
    producer = Producer(array, **description)
    capsule = producer.capsule()
    with pytest.raises(tw.TensorwayError, match=words):
        tw.from_dlpack(capsule)
    assert (capsules.name_of(capsule), producer.releases) == (b"dltensor_versioned", 0)


def test_an_unknown_device_is_refused_and_released(array):
    producer = Producer(array, device=(99, 0))
    with pytest.raises(tw.DeviceError, match="device type 99"):
        tw.from_dlpack(producer)
    assert producer.releases == 1


def test_what_is_no_producer_is_refused():
    class Liar:
        def __dlpack__(self, **_):
            return 5

    class Broken:
        def __dlpack__(self, **_):
            raise RuntimeError("has nulls")

    for value, words in [([1], "list"), (Liar(), "got int"), (Broken(), "has nulls")]:
        with pytest.raises(tw.TensorwayError, match=words):
            tw.from_dlpack(value)


@pytest.mark.parametrize(
    ("version", "name"), [(None, b"dltensor"), ((0, 8), b"dltensor"), ((1, 0), b"dltensor_versioned")]
)
def test_the_capsule_kind_follows_max_version(array, version, name):
    assert capsules.name_of(tw.as_tensor(array).__dlpack__(max_version=version, dl_device=(1, 0))) == name


def test_an_export_with_copy_true_is_a_flagged_copy(array):
    managed = capsules.consume(tw.as_tensor(array).__dlpack__(max_version=(1, 0), copy=True))
    assert managed.flags == capsules.IS_COPIED
    assert managed.tensor.data != array.ctypes.data
    capsules.release(managed)


def test_frameworks_share_through_their_own_from_dlpack(array):
    tensor = tw.as_tensor(array[::2])
    torch.from_dlpack(tensor)[1] = -1
    assert np.from_dlpack(tensor)[1] == array[2] == -1
    assert tensor.__dlpack_device__() == (1, 0)


def test_a_negative_stride_never_reaches_an_unknown_consumer(array):
    tensor = tw.as_tensor(array[::-1])
    with tw.trace_copies() as trace:
        assert torch.from_dlpack(tensor).tolist() == array[::-1].tolist()
    assert len(trace) == 1
    with pytest.raises(BufferError, match="negative stride"):
        tensor.__dlpack__(copy=False)


def test_an_export_that_cannot_be_made_is_refused(array):
    with pytest.raises(BufferError, match="hexagon"):
        tw.as_tensor(array).__dlpack__(dl_device=(16, 0))
    with pytest.raises(ValueError, match="stream"):
        tw.as_tensor(array).__dlpack__(stream=1)
