"""Every backend on the host passes the public suite. tests/adapters/cuda does the same on a GPU."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch

import tensorway as tw
from tensorway.testing import CHECKS, check_backend

from support.frameworks import assert_same, make, read, sample

NAMES = ["numpy", "torch", "ort", "tensorway"]
VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", NAMES)
def test_conformance(name, check):
    makers = {
        "numpy": np.asarray,
        "torch": lambda array: torch.from_numpy(array.copy("K")),
        "ort": partial(make, "ort"),
    }
    check_backend(name, check, make=makers.get(name), read=None if name == "tensorway" else read)


# What these four must do besides, and the suite cannot ask of every plugin


@pytest.fixture(params=NAMES)
def backend(request):
    return tw.backend(request.param)


def native(backend, array):
    return tw.convert(array, backend.name, copy=True)


def values(backend, value):
    assert backend.owns(value)
    return backend.to_tensor(value).numpy()


def test_it_has_the_cpu(backend):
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


@pytest.mark.parametrize("name", ["float32", "int64", "uint8", "bool"])
def test_the_common_dtypes_are_never_refused(backend, name):
    array = sample(name, (3, 4))
    assert_same(values(backend, native(backend, array)), array)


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
