import random

import numpy as np
import pytest

import tensorway as tw
from tensorway import Quant, Tensor, TensorInfo

from support.frameworks import TYPES, assert_same, read, sample

RANKS = {"NC1HWC0": [4], "NDC1HWC0": [5], "FRACTAL_NZ": [2, 3, 4], "FRACTAL_Z": [4]}


def packed_by_definition(values, name, c0):
    def blocks(length, block):
        return (length + block - 1) // block

    at = np.indices(values.shape)
    if name == "NC1HWC0":
        (N, C, H, W), (n, c, h, w) = values.shape, at
        shape, index = (N, blocks(C, c0), H, W, c0), (n, c // c0, h, w, c % c0)
    elif name == "NDC1HWC0":
        (N, C, D, H, W), (n, c, d, h, w) = values.shape, at
        shape, index = (N, D, blocks(C, c0), H, W, c0), (n, d, c // c0, h, w, c % c0)
    elif name == "FRACTAL_NZ":
        (*batch, M, N), (*b, m, n) = values.shape, at
        shape, index = (*batch, blocks(N, c0), blocks(M, 16), 16, c0), (*b, n // c0, m // 16, m % 16, n % c0)
    else:
        (N, C, H, W), (n, c, h, w) = values.shape, at
        shape = (blocks(C, c0) * H * W, blocks(N, 16), 16, c0)
        index = ((c // c0 * H + h) * W + w, n // 16, n % 16, c % c0)
    storage = np.zeros(shape, values.dtype)
    storage[index] = values
    return storage


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "storage_shape", "element", "flat"),
    [
        ("NC1HWC0", "float16", (1, 20, 2, 3), (1, 2, 2, 3, 16), (0, 17, 1, 2), 177),
        ("NDC1HWC0", "float16", (1, 20, 2, 2, 3), (1, 2, 2, 2, 3, 16), (0, 17, 1, 0, 2), 321),
        ("FRACTAL_NZ", "float16", (20, 40), (3, 2, 16, 16), (17, 35), 1299),
        ("FRACTAL_NZ", "int8", (20, 40), (2, 2, 16, 32), (17, 35), 1571),
        ("FRACTAL_Z", "float32", (20, 18, 3, 3), (18, 2, 16, 16), (17, 16, 1, 2), 7440),
    ],
)
def test_worked_values(name, dtype, shape, storage_shape, element, flat):
    values = np.zeros(shape, dtype)
    values[element] = 1
    packed = tw.as_tensor(values).to_format(name)
    assert packed.info == TensorInfo.create_packed(shape, dtype, name)
    assert (packed.shape, packed.rank, packed.size, packed.nbytes) == (
        shape,
        len(shape),
        values.size,
        values.nbytes,
    )
    assert (packed.info.storage_shape, packed.info.storage_size) == (storage_shape, np.prod(storage_shape))
    assert (
        packed.export_data().shape
        == memoryview(packed).shape
        == np.from_dlpack(packed).shape
        == storage_shape
    )
    for target in TYPES:
        assert np.flatnonzero(read(tw.convert(packed, target, copy=False))).tolist() == [flat]


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", RANKS)
def test_packing_follows_the_definition_and_unpacking_undoes_it(name):
    pick = random.Random(0)
    for trial in range(60):
        dtype, rank = pick.choice(["int8", "float16", "float32", "int64", "int4"]), pick.choice(RANKS[name])
        wide = (-2, -1) if name == "FRACTAL_NZ" else (0, 1)
        shape = [pick.randint(1, 5) for _ in range(rank)]
        for axis in wide:
            shape[axis] = pick.choice([0, 1, 3, 16, 17, 32, 45, 70])
        values, c0, other_c0 = (
            sample(dtype, shape, trial),
            pick.choice([None, None, 1, 4, 6]),
            pick.choice([4, 9, 32]),
        )
        expected = packed_by_definition(values, name, c0 or (32 if dtype == "int8" else 16))
        packed = tw.as_tensor(np.asfortranarray(values) if trial % 2 else values).to_format(name, c0=c0)
        assert_same(packed.numpy(), expected)
        assert_same(packed.to_format("ND").numpy(), values)
        assert_same(packed.to_format(name, c0=other_c0).numpy(), packed_by_definition(values, name, other_c0))
        dirty = Tensor.from_buffer(packed.info, bytearray(b"\x55" * packed.mem_size))
        dirty.set_data(values)
        assert_same(dirty.numpy(), expected)


def test_one_packed_format_becomes_another():
    values = sample("float16", (18, 20, 3, 19))
    for first in ("NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"):
        for second in ("NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"):
            packed = tw.as_tensor(values).to_format(first).to_format(second)
            assert_same(packed.numpy(), packed_by_definition(values, second, 16))


def test_labels_say_which_axis_is_which():
    values = sample("float16", (2, 20, 3, 4))
    packed = tw.as_tensor(values).to_layout("NCHW->NHWC").to_format("NC1HWC0")
    assert (packed.shape, packed.layout) == ((2, 3, 4, 20), "NHWC")
    assert_same(packed.numpy(), packed_by_definition(values, "NC1HWC0", 16))
    assert_same(packed.to_layout("NCHW").numpy(), values)


@pytest.mark.parametrize(
    ("name", "mask", "layout", "expanded"),
    [
        ("NC1HWC0", "1011", None, (1, 20, 1, 1)),
        ("NC1HWC0", "1110", "NHWC", (1, 20, 1, 1)),
        ("FRACTAL_Z", "0111", None, (20, 1, 1, 1)),
        ("FRACTAL_NZ", "110", None, (1, 1, 20)),
    ],
)
def test_expand_dims_inserts_unit_axes_before_packing(name, mask, layout, expanded):
    values = sample("float16", 20)
    packed = Tensor(TensorInfo.create_packed([20], "float16", name, expand_dims=mask, layout=layout))
    packed.set_data(values)
    assert (packed.shape, packed.info.expand_dims) == ((20,), mask)
    assert_same(packed.numpy(), packed_by_definition(values.reshape(expanded), name, 16))
    assert packed.to_format("ND").to_format(name).info == packed.info


def test_quantizing_and_packing_are_one_step_each_way():
    values = sample("float32", (3, 40, 2, 5))
    quant = Quant(np.linspace(0.5, 2, 40), np.arange(40) - 20, axis=1)
    plain = tw.as_tensor(values).astype("int8", quant=quant)
    packed = Tensor(TensorInfo.create_packed(values.shape, "int8", "NC1HWC0", quant=quant))
    tw.as_tensor(values).cast_to(packed)
    assert_same(packed.numpy(), packed_by_definition(plain.numpy(), "NC1HWC0", 32))
    expected = packed_by_definition(plain.astype("float32").numpy(), "NC1HWC0", 16)
    assert_same(packed.astype("float32").numpy(), expected)
    assert_same(tw.convert(packed, "numpy", dtype="float32"), expected)
    assert tw.explain(packed, "numpy", dtype="float32").nbytes == expected.nbytes


@pytest.mark.parametrize(("name", "shape"), [("NC1HWC0", (5, 20, 2, 3)), ("FRACTAL_NZ", (5, 20, 3))])
def test_a_batch_is_selected_in_place(name, shape):
    values = sample("float32", shape)
    packed = tw.as_tensor(values).to_format(name)
    assert_same(packed.select_batch([4, 2, 0]).to_format("ND").numpy(), values[::-2])
    assert_same(packed[1:3, ...].clone().to_format("ND").numpy(), values[1:3])
    packed.select_batch(1).set_zero()
    values[1] = 0
    assert_same(packed.to_format("ND").numpy(), values)


@pytest.mark.parametrize(
    "view",
    [
        *(lambda t: t[0], lambda t: t[:, :16], lambda t: t.reshape(-1), lambda t: t.permute((1, 0, 2, 3))),
        *(lambda t: t.select_roi((0, 0, 0, 0), (1, 1, 1, 1)), lambda t: t.set_shape((1, 2, 3, 4))),
        *(
            lambda t: tw.reshape(t, -1),
            lambda t: tw.convert(t, "numpy", layout="NHWC"),
            lambda t: tw.normalize(t, 0, 1),
        ),
        lambda t: t.to_format("FRACTAL_Z").select_batch(0),
    ],
)
def test_no_logical_view_is_pretended(view):
    with pytest.raises(tw.UnsupportedError, match=r"NC1HWC0|FRACTAL_Z"):
        view(tw.zeros((2, 20, 3, 4)).to_format("NC1HWC0"))


@pytest.mark.parametrize(
    ("shape", "name", "more", "words"),
    [
        ([20], "FRACTAL_NZ", {}, "rank 2"),
        ([2, 3, 4], "NC1HWC0", {}, "4 axes"),
        ([1, 2, 3, 4], "NC1HWC0", {"layout": "NCDW"}, "NCDW"),
        ([1, 2, 3, 4], "NC1HWC0", {"c0": 0}, "c0"),
        ([20], "NC1HWC0", {"expand_dims": "1001"}, "expand_dims"),
        ([20], "NZ", {}, "FRACTAL_NZ"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(shape, name, more, words):
    with pytest.raises(tw.ArgumentError, match=words):
        TensorInfo.create_packed(shape, "float16", name, **more)
