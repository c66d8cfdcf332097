"""What every backend must do. It uses the Backend protocol and nothing else of the framework."""

import gc
import weakref

import numpy as np
import pytest

import tensorway as tw

from support.frameworks import DTYPES, assert_same, sample

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture(params=["numpy", "torch", "ort", "tensorway"])
def backend(request):
    return tw.backend(request.param)


def native(backend, array):
    return tw.convert(array, backend.name, copy=True)


def values(backend, value):
    assert backend.owns(value)
    return backend.to_tensor(value).numpy()


def test_it_follows_the_protocol(backend):
    assert isinstance(backend, tw.Backend)
    assert tw.backend(backend.name) is backend
    assert tw.Device("cpu") in backend.devices()


@pytest.mark.parametrize("other", [None, [1.0], "text", b"bytes", 1.0])
def test_it_owns_nothing_else(backend, other):
    assert not backend.owns(other)
    with pytest.raises(tw.ArgumentError, match=backend.name):
        backend.to_tensor(other)


def test_memory_is_shared_both_ways(backend):
    array = VALUES.copy()
    tensor = tw.as_tensor(array)
    assert not backend.obstacles(tensor)
    back = values(backend, backend.from_tensor(tensor))
    back[1, 2] = -1
    assert array[1, 2] == -1


@pytest.mark.parametrize("name", DTYPES)
def test_a_dtype_comes_back_as_itself_or_is_refused_by_name(backend, name):
    array = sample(name, (3, 4))
    try:
        outcome = values(backend, native(backend, array))
    except tw.UnsupportedError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert name in outcome
        assert name not in ("float32", "int64", "uint8", "bool")
    else:
        assert_same(outcome, array)


@pytest.mark.parametrize(
    "array",
    [
        VALUES.T,
        VALUES[::-1],
        VALUES[:, ::2],
        np.broadcast_to(VALUES, (2, 4, 6)),
        VALUES[:0],
        VALUES[1, 1, ...],
    ],
)
def test_from_tensor_shares_unless_it_names_an_obstacle(backend, array):
    tensor = tw.as_tensor(array)
    if obstacles := backend.obstacles(tensor):
        with pytest.raises(tw.CopyRequiredError) as caught:
            backend.from_tensor(tensor)
        assert obstacles[0] in str(caught.value)
    else:
        back = values(backend, backend.from_tensor(tensor))
        assert_same(back, array)
        assert np.shares_memory(back, array) or not array.size


def test_read_only_memory_is_refused_or_stays_read_only(backend):
    tensor = tw.as_tensor(bytes(8))
    assert backend.obstacles(tensor) or backend.to_tensor(backend.from_tensor(tensor)).readonly


def test_memory_lives_as_long_as_its_last_view(backend):
    array = VALUES.copy()
    alive = weakref.ref(array)
    tensor = backend.to_tensor(backend.from_tensor(tw.as_tensor(array)))
    del array
    gc.collect()
    assert alive() is not None
    del tensor
    assert alive() is None


def test_casts_have_the_one_meaning(backend):
    floats = native(backend, np.array([np.nan, np.inf, -1e9, -2.9, 2.9, 300], np.float32))
    assert values(backend, backend.cast(floats, tw.int8)).tolist() == [0, 127, -128, -2, 2, 127]
    assert values(backend, backend.cast(floats, "float8_e4m3fn"))[1:3].tolist() == [448, -448]
    assert values(backend, backend.cast(floats, "bool")).all()
    above_a_tie = native(backend, np.array([1 + 2**-11 + 2**-40]))
    assert values(backend, backend.cast(above_a_tie, "float16")).tolist() == [1 + 2**-10]
    assert values(backend, backend.cast(native(backend, np.array([257, -1])), "uint8")).tolist() == [1, 255]


def test_reshape_shares_a_dense_value(backend):
    value = native(backend, VALUES)
    reshaped = values(backend, backend.reshape(value, (2, -1, 3)))
    assert_same(reshaped, VALUES.reshape(2, 4, 3))
    reshaped[0, 0, 0] = -1
    assert values(backend, value)[0, 0] == -1
    with pytest.raises(tw.ArgumentError, match="24 elements"):
        backend.reshape(value, (5, 5))


def test_a_value_reaches_every_listed_device_and_no_other(backend):
    value = native(backend, VALUES)
    for device in backend.devices():
        there = backend.to_device(value, device)
        assert backend.to_tensor(there).device == device
        assert_same(values(backend, backend.to_device(there, "cpu")), VALUES)
    with pytest.raises(tw.DeviceError, match="hexagon:3"):
        backend.to_device(value, tw.Device("hexagon:3"))
