import numpy as np
import pytest
import torch

import tensorway as tw
from tensorway import Quant, Tensor, TensorInfo

from support.frameworks import DTYPES, TYPES, assert_same, make, read, sample

A = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
PADDED = TensorInfo.create_nd((2, 3, 4), "float32", (128, 32, 4))


@pytest.mark.parametrize("framework", TYPES)
@pytest.mark.parametrize("verb", [Tensor.copy_to, Tensor.cast_to])
def test_any_frameworks_tensor_is_a_destination(framework, verb):
    for offset in (1, 2):
        destination = make(framework, np.zeros_like(A))
        verb(Tensor(PADDED, A + offset), destination)
        assert_same(read(destination), A + offset)


def test_cast_to_goes_by_label():
    source = Tensor(TensorInfo.create_nd((2, 3, 4), "float32", layout="HWC"), A)
    destination = Tensor(TensorInfo.create_nd((4, 2, 3), "int16", (64, 16, 2), layout="CHW"))
    source.cast_to(destination)
    assert_same(destination.numpy(), A.transpose(2, 0, 1).astype(np.int16))
    with pytest.raises(tw.ArgumentError, match="different axes"):
        source.cast_to(tw.empty((2, 3, 4), layout="NHW"))
    with pytest.raises(tw.ArgumentError, match="shape"):
        source.cast_to(tw.empty((4, 2, 3)))


@pytest.mark.parametrize("length", [10, 100_000])
@pytest.mark.parametrize(
    ("source", "destination"), [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:]), (np.s_[::-1], np.s_[:])]
)
def test_overlapping_memory_copies_as_through_a_temporary(length, source, destination):
    values = np.arange(length)
    tw.as_tensor(values.copy()[source]).copy_to(values.copy()[destination])
    expected = values.copy()
    expected[destination] = values[source]
    tw.as_tensor(values[source]).copy_to(values[destination])
    assert_same(values, expected)


def test_a_cast_may_widen_in_place():
    memory = np.zeros(1000, np.int32)
    memory.view(np.int8)[:1000] = np.arange(1000) % 100
    tw.as_tensor(memory.view(np.int8)[:1000]).cast_to(memory)
    assert memory.tolist() == [n % 100 for n in range(1000)]


def test_interleaved_views_need_no_temporary():
    values = np.arange(8)
    with tw.trace_copies() as trace:
        tw.as_tensor(values[::2]).copy_to(values[1::2])
    assert (values.tolist(), len(trace)) == ([0, 0, 2, 2, 4, 4, 6, 6], 1)


@pytest.mark.parametrize(
    ("destination", "words"),
    [
        (lambda: np.frombuffer(bytes(16), np.float32), "read-only"),
        (lambda: torch.zeros(1).expand(4), "overlap"),
        (lambda: np.lib.stride_tricks.as_strided(np.zeros(4, np.float32), (4,), (2,)), "overlap"),
    ],
)
@pytest.mark.parametrize(
    "write",
    [
        lambda t: tw.as_tensor(np.ones(4, np.float32)).copy_to(t),
        lambda t: tw.as_tensor(np.ones(4)).cast_to(t),
        lambda t: tw.as_tensor(t).set_data([1, 1, 1, 1]),
        lambda t: tw.as_tensor(t).set_zero(),
    ],
)
def test_what_cannot_be_written_is_refused_and_unchanged(destination, words, write):
    write(np.zeros(4, np.float32))
    value = destination()
    with pytest.raises(tw.ArgumentError, match=words):
        write(value)
    assert not value.any()


@pytest.mark.parametrize(
    "destination",
    [[0.0], None, np.float32(0), np.zeros(1, ">f4"), torch.zeros(1, dtype=torch.cfloat).conj().imag],
)
def test_a_write_that_would_be_lost_or_misread_is_refused(destination):
    with pytest.raises(tw.ArgumentError, match=r"written to|cannot write"):
        tw.zeros(1).cast_to(destination)


@pytest.mark.parametrize("name", DTYPES)
def test_set_data_takes_the_shape_or_a_flat_run(name):
    values = sample(name, (2, 4))
    for given in (values, values.reshape(-1), np.asfortranarray(values), tw.as_tensor(values).tolist()):
        tensor = tw.zeros((2, 4), name)
        tensor.set_data(given)
        assert_same(tensor.numpy(), values)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *[
            ("uint8", each)
            for each in ([1, 2, 3], [[1], [2]], 1, [1, 256], [1, -1], [1, 1.5], [1, np.nan], ["a", "b"])
        ],
        *[
            ("uint8", np.array([1, 300])),
            ("int4", [1, 8]),
            ("float8_e5m2", [1, np.inf]),
            ("float4_e2m1fn", [1, np.nan]),
            ("float8_e8m0fnu", [1, -2]),
            ("int8", np.broadcast_to(1.0, 2**44)),
            ("int8", tw.as_tensor([1000, 0.5]).astype("int16", quant=Quant(0.5))),
            ("int8", tw.as_tensor([300, 1]).to_format("FRACTAL_NZ", expand_dims="10")),
            ("float16", [1, 1e5]),
            ("float32", [1, 1j]),
            ("bool", [1, 2]),
        ],
    ],
)
def test_set_data_writes_nothing_unless_everything_fits(name, values):
    tensor = tw.zeros(2, name)
    with pytest.raises(tw.TensorwayError):
        tensor.set_data(values)
    assert not any(bytes(tensor.buffer))


def test_set_data_keeps_large_integers_exact():
    tensor = tw.zeros(2, "uint64")
    for values in ([2**63 + 5, 1], [2**53 + 1, 1.0]):
        tensor.set_data(values)
        assert tensor.tolist() == tw.as_tensor(values, dtype="uint64").tolist() == values


@pytest.mark.parametrize("fraction", [0.5, np.float32(-1.5), float("inf")])
def test_a_large_integer_does_not_hide_a_fraction_beside_it(fraction):
    tensor = tw.zeros(2, "int64")
    with pytest.raises(tw.ArgumentError, match="do not fit int64"):
        tensor.set_data([2**53 + 1, fraction])
    assert tensor.tolist() == [0, 0]
    assert tw.as_tensor([2**53 + 1, 1.5], dtype="int64").tolist() == [2**53 + 1, 1]


def test_set_zero_spares_the_padding():
    memory = np.full(256, 7, np.uint8)
    Tensor.from_buffer(PADDED, memory).set_zero()
    expected = np.full((2, 4, 32), 7, np.uint8)
    expected[:, :3, :16] = 0
    assert_same(memory, expected.reshape(-1))


def test_a_clone_has_the_same_info_on_new_memory():
    source = Tensor(PADDED.replace(layout="NWC"), A)
    clone = source.clone()
    source.set_zero()
    assert clone.info == source.info == source.clone(auto_copy=False).info
    assert_same(clone.numpy(), A)
    assert tw.as_tensor(np.broadcast_to(A, (2, 2, 3, 4))).clone().info.is_contiguous


def test_astype_and_cast_give_a_new_tensor():
    source = Tensor(PADDED, A)
    for dtype in ("float32", "int8"):
        for result in (source.astype(dtype), source.cast(dtype, True)):
            assert result.address != source.address
            assert_same(result.numpy(), A.astype(dtype))
    assert source.astype("int8", convert=False).info == TensorInfo.create_nd(A.shape, "int8")


def test_to_host_is_itself_where_it_can_be():
    padded, dense = Tensor(PADDED, A), tw.as_tensor(A)
    assert padded.to_host() is padded
    assert dense.to_host(True) is dense
    assert padded.to_host(to_contiguous=True).info == dense.info


def test_every_write_is_traced_and_none_is_forbidden():
    source = Tensor(PADDED.replace(layout="HWC"), A)
    verbs = [
        *(source.clone, lambda: source.astype("int8", quant=Quant(1)), lambda: source.to_layout("CHW")),
        *(
            lambda: source.to_format("FRACTAL_NZ"),
            lambda: source.copy_to(A.copy()),
            lambda: source.set_data(A),
        ),
        *(
            lambda: tw.cast(A, "int8"),
            lambda: tw.normalize(A, 0, 1),
            lambda: tw.convert(A, "torch", copy=True),
        ),
    ]
    for verb in verbs:
        verb()
        with tw.no_copies(), tw.trace_copies() as trace:
            verb()
        assert [each.file for each in trace] == [__file__]


def test_a_repeated_implicit_copy_is_still_forbidden():
    for _ in range(2):
        assert tw.convert(A[::-1], "torch").tolist() == A[::-1].tolist()
    with tw.no_copies(), pytest.raises(tw.CopyRequiredError):
        tw.convert(A[::-1], "torch")
    with pytest.raises(tw.CopyRequiredError):
        tw.convert(A[::-1], "torch", copy=False)


def test_labels_on_the_values_change_only_their_order():
    tensor = Tensor(TensorInfo.create_nd((1, 3), "int8", layout="NC", quant=Quant(0.5, 10)))
    for shape, layout in (((1, 3), None), ((1, 3), "NC"), ((3, 1), "CN"), (3, "C")):
        tensor.set_zero()
        tensor.set_data(tw.as_tensor(np.int8([1, 2, 3])).reshape(shape, layout=layout))
        assert tensor.tolist() == [[1, 2, 3]]


def test_a_stride_that_means_nothing_is_not_cloned():
    array = np.lib.stride_tricks.as_strided(np.ones(4, np.float32), (1, 4), (2**50, 4))
    assert tw.as_tensor(array).clone().mem_size == 16


def test_an_argument_that_is_changed_in_place_takes_effect():
    tensor, c0 = tw.zeros((2, 2)), np.array(8)
    assert tensor.to_format("FRACTAL_NZ", c0=c0).info.c0 == 8
    c0[...] = 32
    assert tensor.to_format("FRACTAL_NZ", c0=c0).info.c0 == 32
