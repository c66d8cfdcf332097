import pickle
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorway as tw
from tensorway.serving import SharedPool, collate, split

from support import frameworks, models
from support.frameworks import DTYPES, TYPES, assert_same, sample


def test_sequences_of_mixed_frameworks_are_padded_and_come_back():
    requests = [torch.tensor([1, 2, 3]), np.array([4]), frameworks.make("ort", np.array([5, 6])), [7], []]
    batch = collate(requests, pad_value=-1)
    assert batch.inputs.tolist() == [[1, 2, 3], [4, -1, -1], [5, 6, -1], [7, -1, -1], [-1, -1, -1]]
    assert torch.equal(batch.mask, batch.inputs != -1)
    results = split(batch.inputs * 10, batch, trim=True)
    assert list(map(type, results)) == [TYPES[name] for name in ("torch", "numpy", "ort", "numpy", "numpy")]
    assert [frameworks.read(each).tolist() for each in results] == [[10, 20, 30], [40], [50, 60], [70], []]


@given(
    shapes=st.lists(st.tuples(*[st.integers(0, 3)] * 4), min_size=1, max_size=4),
    axes=st.sets(st.integers(1, 3)).map(sorted),
    side=st.sampled_from(["left", "right"]),
    step=st.integers(1, 3),
)
def test_a_batch_is_numpys_pad_and_concatenate(shapes, axes, side, step):
    shapes = [[n if axis in (0, *axes) else 2 for axis, n in enumerate(shape)] for shape in shapes]
    requests = [sample("int16", shape, seed)[:, ::-1] for seed, shape in enumerate(shapes)]
    full = {axis: -(-max(shape[axis] for shape in shapes) // step) * step for axis in axes}

    def padded(x):
        widths = [
            (0, full.get(axis, n) - n)[:: 1 if side == "right" else -1] for axis, n in enumerate(x.shape)
        ]
        return np.pad(x, widths, constant_values=-7)

    expected = np.concatenate(list(map(padded, requests)))
    batch = collate(requests, axis=axes, side=side, multiple_of=step, pad_value=-7)
    assert_same(batch.inputs, expected)
    assert_same(batch.mask, expected[tuple(slice(None) if a in (0, *axes) else 0 for a in range(4))] != -7)
    assert batch.rows == tuple(shape[0] for shape in shapes)
    for result, request in zip(split(batch.inputs, batch, trim=True), requests, strict=True):
        assert_same(result, request)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_keeps_its_bits(name):
    requests = [sample(name, (1, 3)), sample(name, (2, 1), 1)]
    batch = collate(requests, pad_value=1, returns="tensorway")
    for result, request in zip(split(batch.inputs, batch, trim=True), requests, strict=True):
        assert_same(result, request)


def test_named_inputs_share_one_mask_and_each_is_copied_once():
    requests = [
        {"ids": np.array([[1, 2]]), "types": np.array([[5, 5]]), "heat": np.array([0.5])},
        {"heat": torch.ones(2).double(), "types": torch.tensor([[6], [7]]), "ids": torch.tensor([[3], [4]])},
    ]
    with tw.no_copies(), tw.trace_copies() as copies:
        batch = collate(requests, pad_value={"ids": 9}, mask_dtype="int64")
    assert [each.nbytes for each in copies] == [48, 48, 24]
    assert {name: x.tolist() for name, x in batch.inputs.items()} == {
        "ids": [[1, 2], [3, 9], [4, 9]],
        "types": [[5, 5], [6, 0], [7, 0]],
        "heat": [0.5, 1, 1],
    }
    assert_same(batch.mask, np.array([[1, 1], [1, 0], [1, 0]]))


def test_ragged_names_the_inputs_to_pad():
    requests = [{"features": np.ones((1, 4)), "ids": np.ones((1, n))} for n in (2, 3)]
    batch = collate(requests, ragged="ids")
    assert (batch.inputs["features"].shape, batch.mask.sum(1).tolist()) == ((2, 4), [2, 3])


def test_stack_says_whether_requests_have_rows():
    assert collate([np.ones((3, 4)), np.ones((2, 4))], stack=True).inputs.shape == (2, 3, 4)
    assert collate([np.ones(3), np.ones(2)], stack=False).inputs.shape == (5,)
    batch = collate([1.5, 2])
    assert [each.tolist() for each in split(batch.inputs, batch)] == [1.5, 2]


def test_each_caller_gets_views_of_its_own_rows_from_a_model():
    model = tw.Model(models.sum_and_product())
    requests = [{"a": torch.ones(1, 3), "b": torch.ones(1, 3)}, dict.fromkeys("ab", np.full((2, 3), 3, "f4"))]
    batch = collate(requests)
    outputs = model(batch.inputs)
    with tw.no_copies():
        first, second = split(outputs, batch)
    assert (type(first.sum), first.sum.tolist()) == (torch.Tensor, [[2] * 3])
    assert (type(second.product), second.product.tolist()) == (np.ndarray, [[9] * 3] * 2)
    second.sum[0, 0] = -1
    assert outputs.sum[1, 0] == -1


def test_an_output_is_trimmed_only_if_named_though_its_width_is_the_padded_length():
    batch = collate([np.ones(2), np.ones(1)])
    outputs = {
        "tokens": np.eye(2),
        "pooled": np.eye(2),
        "label": np.array(["a", "b"], object),
        "map": [{}, {1: 2}],
    }
    second = split(outputs, batch, trim=["tokens"])[1]
    assert (second["tokens"].tolist(), second["pooled"].tolist()) == ([0], [0, 1])
    assert (second["label"], second["map"]) == ("b", {1: 2})
    pair = namedtuple("pair", "x y")(np.arange(2), np.eye(2))
    assert split(pair, batch, returns="torch")[1].y.tolist() == [0, 1]


def test_a_batch_built_in_a_pool_pickles_as_handles():
    with SharedPool(2**16) as pool:
        batch = collate([torch.ones(1000), torch.ones(2000)], pool=pool)
        data = pickle.dumps(batch)
        assert len(data) < 1000
        back = pickle.loads(data)
        assert back.inputs.address == batch.inputs.address
        assert [len(each) for each in split(back.inputs, back, trim=True)] == [1000, 2000]


def test_padding_values_are_exact():
    assert collate([np.ones(0, "f2"), np.ones(1, "f2")], pad_value=-np.inf).inputs[0, 0] == -np.inf
    assert collate([np.ones(0, "u8"), np.ones(1, "u8")], pad_value=2**64 - 1).inputs[0, 0] == 2**64 - 1


def test_strings_are_joined_and_padded_with_empty_ones():
    requests = [{"id": "é", "words": ["a", "b"], "ids": torch.tensor([1])}]
    requests.append({"id": np.str_("f"), "words": np.array(["c"]), "ids": torch.tensor([2, 3])})
    batch = collate(requests, pad_value=-1)
    assert {name: x.tolist() for name, x in batch.inputs.items()} == {
        "id": ["é", "f"],
        "words": [["a", "b"], ["c", ""]],
        "ids": [[1, -1], [2, 3]],
    }
    assert [type(each) for each in batch.inputs["id"]] == [str, np.str_]
    assert split(batch.inputs, batch, trim=["words", "ids"])[1]["words"].tolist() == ["c"]
    assert collate([["a"], []], pad_value="<pad>").inputs.tolist() == [["a"], ["<pad>"]]
    assert collate([b"ab", b"c"]).inputs.tolist() == [[97, 98], [99, 0]]


def test_tuples_with_labels_are_collated_as_pytorch_does():
    pair = namedtuple("pair", "image label")
    samples = [pair(torch.full((3, 2, 2), float(label)), label) for label in range(3)]
    batch = collate(samples)
    assert type(batch.inputs) is pair
    torch.testing.assert_close(batch.inputs, torch.utils.data.default_collate(samples))
    ids, labels = collate([([1, 2], "yes"), ([3], "no")], pad_value={0: 9}).inputs
    assert (ids.tolist(), labels.tolist()) == ([[1, 2], [3, 9]], ["yes", "no"])
    assert collate([(1, 2), (3,)]).inputs.tolist() == [[1, 2], [3, 0]]


def test_nested_inputs_have_lengths_and_masks_of_their_own():
    requests = [
        {"source": {"ids": [1, 2, 3], "types": [1, 1, 1]}, "target": [4], "weight": 0.5},
        {"source": {"ids": [5], "types": [2]}, "target": [6, 7], "weight": 1.0},
    ]
    batch = pickle.loads(pickle.dumps(collate(requests, pad_value={"source": 8, "source.types": 9})))
    assert batch.inputs["source"]["ids"].tolist() == [[1, 2, 3], [5, 8, 8]]
    assert batch.inputs["source"]["types"].tolist() == [[1, 1, 1], [2, 9, 9]]
    assert batch.masks["source"]["ids"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert (batch.masks["target"].tolist(), batch.masks["weight"]) == ([[1, 0], [1, 1]], None)
    assert batch.mask is batch.masks
    outputs = {"logits": batch.inputs["target"] * 10, "encoder": {"states": batch.inputs["source"]["ids"]}}
    first, second = split(outputs, batch, trim={"logits": "target", "encoder": "source"})
    assert (first["logits"].tolist(), second["encoder"]["states"].tolist()) == ([40], [5])
    with pytest.raises(tw.InputError, match=r"output 'logits'.*trim={output: input}"):
        split(outputs, batch, trim=["logits"])


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_large_batch_is_padded_as_a_small_one(side):
    requests = [sample("float32", (*size, 300)) for size in ((2, 9, 20), (1, 20, 7))]
    expected = np.full((3, 20, 20, 300), 5, np.float32)
    step = -1 if side == "left" else 1
    expected[:2, ::step, ::step][:, :9] = requests[0][:, ::step, ::step]
    expected[2:, ::step, ::step][:, :, :7] = requests[1][:, ::step, ::step]
    assert_same(collate(requests, axis=(1, 2), side=side, pad_value=5).inputs, expected)


@pytest.mark.parametrize(
    "bad", [np.ones((1, 2), "f4"), np.ones(2), np.ones((2, 2)), None, {"b": 1}, [[None]]]
)
def test_an_error_carries_its_requests_index(bad):
    good = {"a": np.ones((1, 2)), "b": np.ones((1, 2))}
    with pytest.raises(tw.TensorwayError, match="request 2") as caught:
        collate([good, good, good | {"b": bad}, good])
    assert pickle.loads(pickle.dumps(caught.value)).index == 2


def test_a_batch_pickled_without_masks_still_splits():
    batch = pickle.loads(Path(__file__).with_name("stored").joinpath("batch-1.pickle").read_bytes())
    assert (batch.rows, batch.mask.tolist()) == ((1, 2), [[1, 1, 1], [0, 0, 1], [0, 0, 1]])
    assert [each["ids"].tolist() for each in split(batch.inputs, batch, trim=True)] == [
        [[7, 8, 9]],
        [[4], [5]],
    ]


ONE = np.ones((1, 2), np.uint8)
QUANTIZED = tw.Tensor(tw.TensorInfo.create_nd((1, 2), "int8", quant=tw.Quant(0.5)))


@pytest.mark.parametrize(
    ("requests", "options", "words"),
    [
        ([], {}, "no requests"),
        ({"x": ONE}, {}, "list of"),
        ([ONE, ONE.astype("f4")], {}, "request 1 is float32"),
        ([ONE, [[300]]], {}, "request 1 is int64"),
        ([[2**63 + 1], [-1]], {}, "request 1 is int64"),
        ([ONE, ONE[0]], {}, "rank"),
        ([np.ones((1, 2, 3)), np.ones((1, 2, 4))], {}, "axis 2 is not padded"),
        ([{"a": ONE}, {"b": ONE}], {}, "request 1 has the inputs"),
        ([{"a": ONE}, ONE], {}, "request 1 is a numpy"),
        ([ONE, {"a": ONE}], {}, "request 1"),
        ([{"a": ONE, "b": np.ones((2, 2))}], {}, "rows"),
        ([{"a": np.array(["x", None], object)}], {}, r"request 0, input 'a'.* index \[1\].* not None"),
        ([{"a": [None, "x"]}], {}, r"input 'a'.* index \[0\].* not None"),
        ([["x"], [1]], {}, "request 1 holds int64, but another holds strings"),
        ([(ONE, 1), (ONE, 1, 2)], {}, "request 1 has 3 items"),
        ([{"a": ["x"]}], {"pad_value": {"a": 1}}, "must be a string"),
        ([QUANTIZED], {}, "quantized"),
        ([tw.zeros((1, 2, 2), layout=each) for each in ("NLC", "NCL")], {}, "layout"),
        ([ONE], {"pad_value": -1}, "fits uint8"),
        ([ONE], {"pad_value": 0.5}, "fits uint8"),
        ([ONE], {"pad_value": "0"}, "fits uint8"),
        ([{"a": ONE}], {"pad_value": {"b": 1}}, "'b'"),
        ([{"a": ONE}], {"ragged": ["b"]}, "'b'"),
        ([{"a": ONE}], {"ragged": ["a"], "axis": 2}, "no axis 2"),
        ([ONE], {"axis": 2}, "no axis 2"),
        ([ONE], {"axis": 0}, "axis must be"),
        ([ONE], {"side": "top"}, "side"),
        ([ONE], {"multiple_of": 0}, "multiple_of"),
        ([ONE], {"multiple_of": 2**60}, "bytes"),
    ],
)
def test_requests_that_do_not_fit_together_are_refused_by_name(requests, options, words):
    with pytest.raises(tw.TensorwayError, match=words):
        collate(requests, **options)


@pytest.mark.parametrize(
    ("outputs", "options", "words"),
    [
        (np.ones(3), {}, "2 rows"),
        ({"loss": np.float32(1)}, {}, "output 'loss'"),
        ({"x": None}, {}, "no rows"),
        (np.ones((2, 5)), {"trim": True}, "cannot trim"),
        (np.ones(2), {"trim": True}, "cannot trim"),
        ({"x": np.ones((2, 2))}, {"trim": "y"}, "'y'"),
    ],
)
def test_outputs_that_do_not_fit_the_batch_are_refused(outputs, options, words):
    with pytest.raises(tw.TensorwayError, match=words):
        split(outputs, collate([ONE, ONE]), **options)


def test_split_refuses_what_it_could_misread():
    batch = collate([np.ones((1, 2)), np.ones((1, 2))])
    outputs = [batch.inputs, -batch.inputs]
    for ambiguous in (outputs, {"a": outputs}):
        with pytest.raises(tw.InputError, match="list of tensors"):
            split(ambiguous, batch)
    with pytest.raises(tw.InputError, match="quantized"):
        split(tw.as_tensor(batch.inputs).astype("int8", quant=tw.Quant(0.5)), batch)


def test_a_tuple_that_stacks_into_one_tensor_is_one_and_a_warning_says_so():
    a, b = np.array([1, 2]), torch.tensor([3, 4])
    with pytest.warns(UserWarning, match="list for that, or a dict") as caught:
        batch = collate([(a, b), (a[:1], b[:1], [5])])
    assert (batch.inputs.tolist(), batch.rows) == ([[1, 2], [3, 4], [1, 0], [3, 0], [5, 0]], (2, 3))
    with pytest.warns(UserWarning, match="input 'x'") as nested:
        assert collate([{"x": (a, b)}, {"x": np.array([[7]])}]).inputs["x"].tolist() == [
            [1, 2],
            [3, 4],
            [7, 0],
        ]
    assert caught[0].filename == nested[0].filename == __file__
    source, target = collate([(a, b), (a, b[:1])]).inputs
    assert (source.tolist(), target.tolist()) == ([[1, 2], [1, 2]], [[3, 4], [3, 0]])


def test_a_dict_given_as_trim_is_a_list_of_names_where_there_is_one_mask():
    batch = collate([{"ids": [1, 2]}, {"ids": [3]}])
    assert split(batch.inputs, batch, trim={"ids": True})[1]["ids"].tolist() == [3]


def test_requests_and_outputs_are_read_by_value_whatever_their_encoding():
    swapped, lazy = np.array([1, 2j], ">c8"), torch.tensor([3j]).conj()
    assert_same(collate([swapped, lazy]).inputs, np.array([[1, 2j], [0 - 3j, 0]], "c8"))
    batch = collate([np.ones(2), np.ones(1)], side="left")
    outputs = np.array([[1, 2], [3, 4]], ">i4")[:, ::-1]
    assert [each.tolist() for each in split(outputs, batch, trim=True)] == [[2, 1], [3]]


@pytest.mark.parametrize("name", ["float16", "int4", "complex64"])
def test_a_mask_has_any_dtype(name):
    mask = collate([[1, 2], [3]], mask_dtype=name).mask
    assert (mask.dtype, mask.tolist()) == (tw.dtype(name).numpy, [[1, 1], [1, 0]])


def test_a_pools_earlier_contents_never_show_as_padding():
    with SharedPool(2**20) as pool:
        for length in (3, 50_000):
            pool.empty(2**20, "uint8").numpy()[:] = 255
            batch = collate([np.ones(length), np.ones(1)], pool=pool, returns="numpy")
            assert (batch.inputs.sum(), batch.mask.view("u1").sum()) == (length + 1, length + 1)
            del batch


@pytest.mark.parametrize(
    "fields", [{"lengths": ((3,), (1,))}, {"rows": (1, -1)}, {"axes": (0,)}, {"padded": ()}, {"rows": (2, 2)}]
)
def test_a_damaged_pickle_of_a_batch_is_refused(fields):
    restore, (version, kind, whole) = collate([[1, 2], [3]])._placement.__reduce__()
    with pytest.raises(tw.ArgumentError, match="batch"):
        restore(version, kind, whole | fields)
