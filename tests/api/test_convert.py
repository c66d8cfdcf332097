import asyncio
import collections
import dataclasses
import inspect
import pickle
import threading
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorway as tw

from support.frameworks import HAS, TYPES, address, assert_same, make, np_dtype, read, sample

A = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("framework", TYPES)
def test_a_plain_value_converts_to_its_own_framework_as_itself(framework):
    x = make(framework, A)
    assert tw.convert(x, framework) is x


def test_convert_looks_like_a_python_function():
    assert list(inspect.signature(tw.convert).parameters)[:3] == ["x", "target", "dtype"]
    assert "shares memory" in tw.convert.__doc__
    assert pickle.loads(pickle.dumps(tw.convert)) is tw.convert
    assert isinstance(tw.convert(x=A, target="torch"), torch.Tensor)


@pytest.mark.parametrize("target", TYPES)
def test_cast_layout_and_obstacles_together_take_one_copy(target):
    x = A.astype(">f8")[::-1]
    with tw.trace_copies() as trace:
        result = tw.convert(x, target, dtype="int16", layout="HWC->CHW")
    assert_same(read(result), np.ascontiguousarray(A[::-1].transpose(2, 0, 1)).astype(np.int16))
    assert [each.nbytes for each in trace] == [48]
    assert tw.explain(x, target, dtype="int16", layout="HWC->CHW").nbytes == 48


def test_a_layout_that_the_memory_already_has_is_shared():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    result = tw.convert(x, "ort", layout="NCHW->NHWC", copy=False)
    assert result.data_ptr() == x.data_ptr()
    assert_same(read(result), read(x.permute(0, 2, 3, 1)))


@st.composite
def strided(draw, names=("uint8", "int16", "float32", "complex128", "int4", "uint2")):
    shape = draw(st.lists(st.integers(0, 5), max_size=6))
    array = sample(draw(st.sampled_from(names)), tuple(2 * length for length in shape))
    steps = [slice(None, None, draw(st.sampled_from([1, 1, 2, -1, -2]))) for _ in shape]
    return array[(*steps, ...)].transpose(draw(st.permutations(range(len(shape)))))


@given(strided(), st.sampled_from(list(TYPES)), st.data())
def test_any_view_in_any_axis_order_arrives_dense(array, target, data):
    target = target if array.dtype.name in HAS[target] else "numpy"
    order = data.draw(st.permutations(range(array.ndim)))
    letters = "ABCDEF"[: array.ndim]
    layout = f"{letters}->{''.join(letters[axis] for axis in order)}"
    for source in (array, tw.as_tensor(array)):
        result = tw.convert(source, target, layout=layout)
        assert_same(read(result), array.transpose(order))
        assert tw.as_tensor(result).info.is_contiguous


@given(strided(), st.data())
def test_reshape_is_a_view_exactly_when_numpy_can_make_one(array, data):
    shape, left = [], array.size
    for _ in range(data.draw(st.integers(0, 4))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, 11) if left % n == 0])))
        left //= shape[-1]
    shape.insert(data.draw(st.integers(0, len(shape))), left)
    expected = array.reshape(shape)
    with tw.trace_copies() as trace:
        result = tw.reshape(array, shape)
    assert_same(result, expected)
    assert (not trace) == (np.shares_memory(expected, array) or not array.size)


def test_the_pairs_of_a_strided_torch_float4_follow_a_layout():
    for name in {"float4_e2m1fn"} & set(HAS["torch"]) or ["uint8"]:
        x = make("torch", sample(name, (4, 3, 8))).permute(1, 2, 0)
        assert_same(tw.convert(x, "numpy", layout="ABC->CAB"), read(x).transpose(2, 0, 1))
        assert_same(read(tw.reshape(x, (-1, 2))), read(x).reshape(-1, 2))


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    image: object
    label: str
    extra: object = dataclasses.field(init=False, default=None)


def test_containers_keep_their_types_and_their_other_leaves():
    marker = object()
    batch = {
        "list": [A, 1, None, "text", b"bytes", marker],
        "tuple": (A, 2.5),
        "pair": Pair(A, [A]),
        "record": Sample(A, "cat"),
        "ordered": collections.OrderedDict(x=A),
        "default": collections.defaultdict(list, x=A),
        "user": collections.UserDict(x=A),
        "proxy": types.MappingProxyType({"x": A}),
        "max": torch.max(torch.ones(2, 2), 0),
        "size": torch.Size([2, 3]),
    }
    result = tw.convert(batch, "ort")
    assert all(type(result[key]) is type(batch[key]) for key in batch if key != "proxy")
    assert result["list"][1:] == [1, None, "text", b"bytes", marker]
    assert result["default"].default_factory is list
    assert result["record"].label == "cat"
    leaves = [result["list"][0], result["tuple"][0], result["pair"].right[0], result["record"].image]
    leaves += [result[key]["x"] for key in ("ordered", "default", "user", "proxy")]
    assert {address(leaf) for leaf in leaves} == {address(A)}
    assert isinstance(result["max"].values, TYPES["ort"])
    assert batch["user"]["x"] is A
    assert batch["record"].image is A


def test_a_tensor_that_appears_twice_is_copied_once_and_stays_tied():
    x = A[::-1]
    with tw.trace_copies() as trace:
        first, second = tw.convert([x, x], "torch")
    assert first is second
    assert len(trace) == 1
    assert tw.explain([x, x, A], "torch").nbytes == A.nbytes


def test_an_error_in_a_container_says_where():
    with pytest.raises(tw.CopyRequiredError, match=r"at \['batch'\]\[1\]: .*axis 0 has a negative stride"):
        tw.convert({"batch": [A, A[::-1]]}, "torch", copy=False)


def test_a_container_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(tw.ArgumentError, match="contain themselves"):
        tw.convert(loop, "torch")
    with pytest.raises(tw.UnsupportedError, match="contains itself"):
        tw.as_tensor(loop)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"target": "tensorflow"}, ValueError, "unknown backend 'tensorflow'.*numpy, torch, ort"),
        ({"target": ["torch"]}, TypeError, "unknown backend"),
        ({"dtype": "float31"}, TypeError, "unknown dtype 'float31'"),
        ({"device": "gpu"}, ValueError, "unknown device 'gpu'"),
        ({"device": "cuda:63"}, RuntimeError, "cuda:63: torch has only cpu"),
        ({"layout": "HWC"}, ValueError, "cannot read the layout"),
        ({"layout": "HWC->CHH"}, ValueError, "cannot read the layout"),
        ({"layout": "HHC->HCH"}, ValueError, "cannot read the layout"),
        ({"layout": "NHWC->NCHW"}, ValueError, "names 4 axes, but the tensor has 3"),
        ({"copy": "never"}, TypeError, "copy must be True, False or None"),
        ({"dtype": "float16", "copy": False}, BufferError, "float32 to float16.*48 bytes"),
        ({"dtype": "int4"}, TypeError, "torch has no int4 tensors. Cast to one of: bool, int8"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, words):
    with pytest.raises(error, match=words) as caught:
        tw.convert(A, **{"target": "torch", **arguments})
    assert isinstance(caught.value, tw.TensorwayError)


@pytest.mark.parametrize("shape", [(5, 5), (-1, -1), (-2, 12), (0, -1), (2.0, 12), "24", None, (2**70,)])
def test_an_impossible_reshape_is_refused(shape):
    with pytest.raises(tw.ArgumentError, match="shape"):
        tw.reshape(A, shape)


def test_foreign_values_cast_and_reshape_to_tensors():
    assert tw.cast([1.5, -2.5], "int8").tolist() == [1, -2]
    assert tw.reshape(bytes(range(4)), (2, 2)).tolist() == [[0, 1], [2, 3]]
    assert_same(tw.cast(np.float32(3), "bfloat16"), np.array(3, np_dtype("bfloat16")))


def test_no_copies_allows_work_that_was_asked_for():
    with tw.no_copies(), tw.trace_copies() as trace:
        tw.cast(A, "float16")
        tw.convert(A[::-1], "torch", copy=True)
        tw.convert(A, "torch", layout="HWC->CHW")
        with pytest.raises(tw.CopyRequiredError, match="no view of shape"):
            tw.reshape(A.T, -1)
    assert len(trace) == 3


def test_the_trace_names_the_callers_line_and_nests():
    with tw.trace_copies() as outer:
        tw.as_tensor(A.T).ort()
        with tw.trace_copies() as inner:
            tw.convert({"x": A[::-1]}, "torch")
            line = inspect.currentframe().f_lineno - 1
    tw.convert(A[::-1], "torch")
    assert (len(outer), outer[1:]) == (2, inner)
    assert (inner[0].file, inner[0].line, inner[0].nbytes) == (__file__, line, 96)


def test_no_copies_binds_only_its_own_thread():
    results, entered = [], threading.Event()
    worker = threading.Thread(target=lambda: entered.wait() and results.append(tw.convert(A[::-1], "torch")))
    worker.start()
    with tw.no_copies():
        entered.set()
        worker.join()
    assert len(results) == 1


def test_no_copies_binds_only_its_own_task_and_ends_with_its_block():
    async def copy_later(go):
        await go.wait()
        return tw.convert(A[::-1], "torch")

    async def main():
        during, after = asyncio.Event(), asyncio.Event()
        sibling = asyncio.create_task(copy_later(during))
        with tw.no_copies():
            child = asyncio.create_task(copy_later(after))
            during.set()
            await sibling
            with pytest.raises(tw.CopyRequiredError):
                await copy_later(during)
        after.set()
        return await child

    assert_same(read(asyncio.run(main())), A[::-1])


def test_explain_reads_no_data_and_allocates_none():
    huge = np.broadcast_to(np.float32(1), (2**25, 2**25))
    assert tw.explain(huge, "ort").nbytes == 2**52
    with pytest.raises(MemoryError, match=str(2**52)) as caught:
        tw.convert(huge, "ort")
    assert isinstance(caught.value, tw.TensorwayError)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Couple(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


def test_subclasses_of_containers_keep_their_ways():
    assert isinstance(tw.convert(Attributes(a=A), "torch").a, torch.Tensor)
    immutable = torch.fx.immutable_collections
    for old in (Couple(A, 2), immutable.immutable_list([A, 2]), immutable.immutable_dict({0: A, 1: 2})):
        result = tw.convert(old, "torch")
        assert (type(result), type(result[0]), result[1], old[0] is A) == (
            type(old),
            torch.Tensor,
            2,
            True,
        )


@pytest.mark.parametrize("name", ["numpy", "torch", "ort", "jax", "arrow", "tensorway"])
def test_like_gives_the_framework_of_another_tensor(name):
    other = tw.convert(np.zeros(1, np.int8), name)
    found = tw.convert({"x": np.ones(2, np.float32)}, like=other)["x"]
    assert tw.backend_of(found) is tw.backend_of(other) is tw.backend(name)
    assert tw.as_tensor(found).dtype == "float32"
    assert not tw.explain(found, like=other).copies
    image = tw.normalize(np.full((1, 1, 3), 5, np.uint8), 1, 2, returns=name)
    assert tw.backend_of(image).name == name
    assert tw.as_tensor(image).tolist() == [[[2]]] * 3


def test_like_must_be_a_frameworks_tensor_and_stands_in_for_the_target():
    array = np.zeros((1, 1, 1))
    assert [tw.backend_of(each) for each in (None, [1], b"", {"x": array})] == [None] * 4
    for call in (
        lambda: tw.convert(array),
        lambda: tw.convert(array, "numpy", like=array),
        lambda: tw.convert(array, like=[1]),
        lambda: tw.normalize(array, 0, 1, returns="numpy", out=array),
    ):
        with pytest.raises(tw.ArgumentError, match=r"like|returns"):
            call()
