import random

import numpy as np
import pytest

import tensorway as tw
from tensorway import Quant, Tensor, TensorInfo

from support.frameworks import TYPES, assert_same, poke, sample

A = np.arange(120, dtype=np.int16).reshape(4, 2, 5, 3)


def random_index(pick, length):
    if length and pick.random() < 0.25:
        return pick.randrange(-length, length)
    ends = [pick.choice([None, None, pick.randint(-length - 1, length + 1)]) for _ in range(2)]
    return slice(*ends, pick.choice([None, 1, 2, -1, -2]))


def random_view(pick, tensor, array):
    """The same view of both, or None if there is none."""
    verb, shape = pick.choice(["index", "roi", "batch", "permute", "reshape", "formular"]), array.shape
    if verb == "index":
        key = [random_index(pick, length) for length in shape]
        first = pick.randint(0, len(key))
        key[first : pick.randint(first, len(key))] = [...]
        return tensor[tuple(key)], array[tuple(key)]
    if verb == "roi":
        start = [pick.randint(0, length // 2) for length in shape]
        extent = [pick.randint((n - a + 1) // 2, n - a) for n, a in zip(shape, start, strict=True)]
        return tensor.select_roi(start, extent), array[*map(slice, start, np.add(start, extent)), ...]
    if verb == "batch" and shape:
        index = random_index(pick, shape[0])
        view = array[index] if isinstance(index, slice) else array[index, ...][None]
        listed = isinstance(index, slice) and pick.random() < 0.5
        return tensor.select_batch(list(range(shape[0])[index]) if listed else index), view
    if verb == "permute":
        order = pick.sample(range(len(shape)), len(shape))
        return tensor.permute(order), array.transpose(order)
    if verb == "formular":
        view = tensor.as_formular()
        return view, np.reshape(array, view.shape, copy=False)
    wanted, left = [], array.size
    for _ in range(pick.randint(0, 3)):
        wanted.append(pick.choice([n for n in range(1, left + 1) if left % n == 0] or [2]))
        left //= wanted[-1]
    try:
        view = np.reshape(array, [*wanted, left], copy=False)
    except ValueError:
        with pytest.raises(tw.CopyRequiredError):
            tensor.reshape([*wanted, -1])
        return None
    return tensor.reshape([*wanted, -1]), view


@pytest.mark.parametrize("seed", range(8))
def test_chains_of_views_and_writes_agree_with_numpy(seed):
    pick = random.Random(seed)
    for trial in range(100):
        name = pick.choice(["uint8", "int16", "float32", "complex128"])
        ours = sample(name, [pick.randint(1, 6) for _ in range(pick.randint(1, 4))], trial)
        theirs = ours.copy()
        tensor, array = tw.as_tensor(ours), theirs
        for _ in range(5):
            tensor, array = random_view(pick, tensor, array) or (tensor, array)
            assert_same(tensor.numpy(), array)
            values, verb = sample(name, array.shape, pick.randrange(99)), pick.randrange(5)
            if verb == 0:
                tensor.set_zero()
                array[...] = 0
            elif verb == 1:
                tensor.set_data(values.reshape(-1))
                array[...] = values
            elif verb == 2:
                tw.as_tensor(values.real.astype(np.int64)).cast_to(tensor)
                array[...] = values.real
            elif verb == 3 and array.ndim:
                tensor[::-1].copy_to(tensor)
                array[...] = array[::-1].copy()
            assert_same(ours, theirs)


@pytest.mark.parametrize("target", TYPES)
def test_a_view_writes_through_to_every_framework(target):
    source = A.copy()
    poke(
        tw.convert(
            tw.as_tensor(source).select_batch(2).select_roi((0, 1, 0, 0), (1, 1, 5, 3)), target, copy=False
        )
    )
    assert np.argwhere(source != A).tolist() == [[2, 1, 0, 0]]


def test_labels_follow_the_axes():
    tensor = tw.as_tensor(A).reshape(A.shape, layout="NHWC")
    assert tensor[0, ..., 1].layout == "HW"
    assert tensor.permute((0, -1, 1, 2)).layout == tensor.permute("NCHW").layout == "NCHW"
    assert tensor.select_batch(1).layout == tensor.select_roi((0, 0, 0, 0), (1, 1, 1, 1)).layout == "NHWC"
    assert tensor[:1].reshape((2, 5, 3)).layout == tw.reshape(tensor[:1], (2, 5, 3)).layout == "HWC"
    assert tensor.reshape((2, 4, 5, 3)).layout is None
    assert tw.convert(tensor, "tensorway", layout="NCHW", dtype="float32").layout == "NCHW"
    assert_same(tensor.to_layout("NCHW").numpy(), A.transpose(0, 3, 1, 2))
    assert tw.as_tensor(A).to_layout("NHWC->NCHW").layout == "NCHW"
    for wrong in ("NCHW->NHWC", "NCHD", "NC"):
        with pytest.raises(tw.ArgumentError, match="NHWC"):
            tensor.to_layout(wrong)
    with pytest.raises(tw.ArgumentError, match="labels"):
        tw.as_tensor(A).to_layout("NCHW")


@pytest.mark.parametrize("axis", range(4))
def test_quantization_follows_the_axes_or_the_view_is_refused(axis):
    pick = random.Random(axis)
    scales, zeros = np.arange(1, A.shape[axis] + 1) / 4, np.arange(A.shape[axis])
    info = TensorInfo.create_nd(A.shape, "int16", quant=Quant(scales, zeros, axis - 4))
    real = np.moveaxis((np.moveaxis(A, axis, -1) - zeros) * scales, -1, axis).astype(np.float32, order="C")
    refusals = set()
    for _ in range(150):
        tensor, array = Tensor(info, A), real
        try:
            for _ in range(3):
                tensor, array = random_view(pick, tensor, array) or (tensor, array)
                assert_same(tensor.astype("float32").numpy(), array)
        except tw.UnsupportedError as error:
            refusals.add(str(error).partition(" is ")[2])
    assert len(refusals) == 1
    assert refusals.pop().startswith("quantized, and would be split or fused")


def test_reshape_with_a_dtype_reads_the_same_bytes():
    assert_same(
        tw.as_tensor(A).reshape((-1, 5), "int32").numpy(), A.reshape(-1).view(np.int32).reshape(-1, 5)
    )
    gapped = A.reshape(10, 12)[::2, :4]
    for dtype in (np.uint8, np.uint16, np.int64):
        assert_same(tw.as_tensor(gapped).reshape((5, -1), dtype).numpy(), gapped.view(dtype))
    assert tw.as_tensor(np.uint8([0x21, 0xF3])).reshape(4, "int4").tolist() == [1, 2, 3, -1]
    with pytest.raises(tw.ArgumentError, match="240 bytes"):
        tw.as_tensor(A).reshape(A.shape, "int32")
    with pytest.raises(tw.ArgumentError, match="whole number"):
        tw.zeros(3, "uint8").reshape(-1, "int16")
    with pytest.raises(tw.CopyRequiredError):
        tw.as_tensor(A[..., ::2]).reshape(-1, "int32")


def test_packed_elements_are_viewed_in_whole_bytes():
    values = sample("int4", (3, 4))
    tensor = tw.as_tensor(values)
    assert_same(tensor[1:].numpy(), values[1:])
    tensor[1, 2:].set_zero()
    values[1, 2:] = 0
    assert_same(tensor.numpy(), values)
    for key in (np.s_[:, :2], np.s_[0, 1:], np.s_[0, :3], np.s_[::-1]):
        with pytest.raises(tw.UnsupportedError, match="whole bytes"):
            tensor[key]
    with pytest.raises(tw.CopyRequiredError):
        tensor.permute((1, 0))


def test_view_relabels_within_the_storage():
    tensor = tw.as_tensor(A.copy())[2:]
    assert_same(
        tensor.view(tensor.info.replace(shape=[30, 4], dtype="uint8")).numpy(),
        A[2:].view(np.uint8).reshape(30, 4),
    )
    for info in (tensor.info.replace(dtype="int32"), TensorInfo.create_nd([62], "int16", [-2])):
        with pytest.raises(tw.OutOfRangeError, match="outside its storage"):
            tensor.view(info)


@pytest.mark.parametrize(
    ("view", "error"),
    [
        (lambda t: t[4], IndexError),
        (lambda t: t[2**70], IndexError),
        (lambda t: t[0, 0, 0, 0, 0], IndexError),
        (lambda t: t[..., 0, ...], IndexError),
        (lambda t: t[[0, 1]], TypeError),
        (lambda t: t[True], TypeError),
        (lambda t: t[None], TypeError),
        (lambda t: t[::0], ValueError),
        (lambda t: t.select_batch(-5), IndexError),
        (lambda t: t.select_batch([1, 4]), IndexError),
        (lambda t: t.select_batch([0, 1, 3]), ValueError),
        (lambda t: t.select_batch([1, 1]), ValueError),
        (lambda t: t.select_batch([False, True]), TypeError),
        (lambda t: t.select_batch(1.0), TypeError),
        (lambda t: t[0, 0, 0, 0].select_batch(0), IndexError),
        (lambda t: t.select_roi((0, 0, 3, 0), (1, 1, 3, 1)), IndexError),
        (lambda t: t.select_roi((-1, 0, 0, 0), (1, 1, 1, 1)), IndexError),
        (lambda t: t.select_roi((0, 0, 0, 0), (1, -1, 1, 1)), IndexError),
        (lambda t: t.select_roi((2**63 - 1, 0, 0, 0), (2**63 - 1, 1, 1, 1)), IndexError),
        (lambda t: t.select_roi((0, 0), (1, 1)), ValueError),
        (lambda t: t.select_roi(None, None), TypeError),
        (lambda t: t.permute((0, 1, 2, 2)), ValueError),
        (lambda t: t.reshape((2**62, 2**62)), ValueError),
        (lambda t: t.reshape((-1, -1)), ValueError),
    ],
)
@pytest.mark.parametrize("quant", [None, Quant([1, 2, 3, 4], axis=0)])
def test_a_bad_view_is_refused(view, error, quant):
    with pytest.raises(error) as caught:
        view(Tensor(TensorInfo.create_nd(A.shape, "int16", quant=quant), A))
    assert isinstance(caught.value, tw.TensorwayError)


def test_a_tensor_iterates_and_gives_its_one_value():
    assert [int(each) for each in tw.as_tensor(np.uint8([55, 49]))] == [55, 49]
    assert float(tw.as_tensor([1.5]).astype("int8", quant=Quant(0.5))) == 1.5
