"""Every call takes the one native route, whatever its options and however new its shape."""

import itertools
import sys
import traceback

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorway as tw
from tensorway.adapters.arrow import arrays

from support import models
from support.frameworks import ORT_VERSION, TYPES, make

LENGTHS = itertools.count(2)
# Older releases give too little through DLPack, so a hook in Python reads their tensors.
OLD_HOOKS = {"_to_capsule"} if torch.__version__ < "2.13" else set()
OLD_HOOKS |= {"_describe"} if ORT_VERSION < (1, 32) else set()


def new_array(dtype=np.float32):
    """Of a shape that no call has seen."""
    return np.ones((next(LENGTHS), 2, 3), dtype)


def frames(call, new_value):
    """The names of tensorway's Python functions that run when `call` meets a new shape."""
    call(new_value())  # this one may load an adapter
    value, names = new_value(), []

    def note(frame, event, _):
        in_hook = any(each.f_code.co_name in OLD_HOOKS for each, _ in traceback.walk_stack(frame))
        if event == "call" and frame.f_globals["__name__"].startswith("tensorway") and not in_hook:
            names.append(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        call(value)
    finally:
        sys.setprofile(None)
    return names


class Image(torch.Tensor):
    pass


class Samples(np.ndarray):
    pass


def read_only():
    array = new_array()
    array.flags.writeable = False
    return array


SOURCES = {
    **{name: lambda name=name: make(name, new_array()) for name in TYPES},
    "Tensor": lambda: tw.as_tensor(new_array()),
    "reversed": lambda: new_array()[::-1],
    "big-endian": lambda: new_array(">f4"),
    "read-only": read_only,
    "transposed": lambda: torch.tensor(new_array()).transpose(0, 2),
    "parameter": lambda: torch.nn.Parameter(torch.tensor(new_array())),
    "negated": lambda: torch.tensor(new_array(np.complex64)).conj().imag,
    "torch subclass": lambda: torch.tensor(new_array()).as_subclass(Image),
    "numpy subclass": lambda: new_array().view(Samples),
}
OPTIONS = [
    {},
    {"dtype": "float16"},
    {"dtype": np.float32},
    {"dtype": torch.int32},
    {"dtype": tw.float64, "layout": "HWC->CHW"},
    {"layout": "ABC->CBA"},
    {"device": "cpu"},
    {"device": torch.device("cpu")},
    {"copy": True},
    {"will_not_write": True},
]
# PyTorch's own numpy() cannot freeze the storage of a tensor that requires grad.
FREEZING = {"_freeze_storage"}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("target", [*TYPES, "tensorway"])
def test_convert_enters_no_python_frame_with_any_option(source, target):
    tw.backend("torch")
    for options in OPTIONS:
        entered = frames(lambda x: tw.convert(x, target, **options), SOURCES[source])  # noqa: B023
        assert set(entered) <= (FREEZING if source == "parameter" else set()), options


@pytest.mark.parametrize("source", TYPES)
@pytest.mark.parametrize("target", [*TYPES, "onnxruntime", "tensorway"])
def test_a_hand_off_that_must_share_enters_no_python_frame(source, target):
    assert frames(lambda x: (tw.convert(x, target, copy=False), tw.as_tensor(x)), SOURCES[source]) == []


VERBS = {
    "cast": lambda x: tw.cast(x, "int8"),
    "cast with copy": lambda x: tw.cast(x, "float32", copy=True),
    "reshape": lambda x: tw.reshape(x, (-1, 2)),
    "to_device": lambda x: tw.to_device(x, "cpu"),
    "as_tensor": lambda x: tw.as_tensor(x, dtype="float16"),
    "containers": lambda x: tw.convert({"a": [x, (x, 1)], "b": "text"}, "torch", dtype="float16"),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("verb", VERBS)
def test_the_other_verbs_enter_no_python_frame(source, verb):
    assert frames(VERBS[verb], SOURCES[source]) == []


def into(method):
    return lambda x: getattr(x, method)(np.empty(x.shape, np.float32))


# Each call, and the most frames that it may take: a method, and the checks of its arguments.
THIN = {
    "numpy": (tw.Tensor.numpy, 1),
    "torch": (lambda x: x.torch(copy=True), 1),
    "to": (lambda x: x.to("cpu"), 1),
    "astype": (lambda x: x.astype("float16"), 3),
    "clone": (tw.Tensor.clone, 3),
    "copy_to": (into("copy_to"), 4),
    "cast_to": (into("cast_to"), 4),
    "set_zero": (tw.Tensor.set_zero, 1),
    "to_layout": (lambda x: x.to_layout("HWC->CHW"), 10),
    "__dlpack__": (np.from_dlpack, 4),
    "from_dlpack": (tw.from_dlpack, 1),
    "empty": (lambda x: tw.empty(x.shape), 3),
    "normalize": (lambda x: tw.normalize(x, [1, 2, 3], 2, reverse_channels=True), 2),
}


@pytest.mark.parametrize("name", THIN)
@pytest.mark.parametrize("source", ["Tensor", "reversed"])
def test_a_method_is_a_thin_call_of_the_planner(name, source):
    call, most = THIN[name]
    assert 0 < len(frames(call, lambda: tw.as_tensor(SOURCES[source]()))) <= most


@pytest.mark.parametrize("source", SOURCES)
def test_a_model_enters_the_same_few_frames_for_any_input(source):
    model = tw.Model(models.unary("Relu", ("a", "b", "c")))
    usual = frames(model, new_array)
    assert frames(model, SOURCES[source]) == usual
    assert len(usual) <= 7


def test_a_backend_in_python_pays_for_its_own_hooks_alone():
    def column():
        return pa.array(new_array().ravel())

    bare = frames(lambda x: tw.convert(x, "numpy"), column)
    assert frames(lambda x: tw.convert(x, "torch", dtype="float16"), column) == bare
    # Old releases of pyarrow do not export their memory as read-only, and take the longer hook.
    assert 0 < len(bare) <= (9 if arrays.exports_read_only() else 11)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tw.cast(1), "missing the argument 'dtype'"),
        (lambda: tw.cast(1, "int8", True), "at most 2 positional"),
        (lambda: tw.as_tensor(1, layout="A->A"), "unexpected keyword argument 'layout'"),
        (lambda: tw.reshape(1, (), x=1), "multiple values for argument 'x'"),
        (lambda: tw.convert(1, "numpy", why="no"), "unexpected keyword argument 'why'"),
    ],
)
def test_a_verb_refuses_arguments_that_do_not_fit_its_signature(call, words):
    with pytest.raises(TypeError, match=words):
        call()


def test_a_verb_takes_keywords_that_were_made_at_run_time():
    keywords = {"".join(["tar", "get"]): "numpy", "".join(["d", "type"]): "int8"}
    assert tw.convert(np.ones(2), **keywords).dtype == np.int8


@given(st.data())
def test_reshaping_a_torch_tensor_shares_exactly_when_numpy_can(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4]), min_size=1, max_size=4))
    steps = tuple(slice(None, None, data.draw(st.sampled_from([1, 1, 2]))) for _ in shape)
    base = torch.arange(float(np.prod(shape))).reshape(shape)
    x = base[steps].permute(data.draw(st.permutations(range(len(shape)))))
    first = data.draw(st.sampled_from([n for n in range(1, x.numel() + 1) if x.numel() % n == 0]))
    wanted = (first, 1, -1)
    with tw.trace_copies() as copies:
        result = tw.reshape(x, wanted)
    assert result.tolist() == x.reshape(wanted).tolist()
    shares = np.shares_memory(x.numpy().reshape(wanted), base.numpy())
    result.fill_(-1)
    assert bool((x == -1).all()) == shares == (not copies)


@pytest.mark.parametrize(
    "view", [lambda x: tw.reshape(x, (2, 2)), lambda x: tw.convert(torch.nn.Parameter(x), "torch")]
)
def test_a_view_in_torch_follows_a_storage_that_grows(view):
    x = torch.ones(4)
    result = view(x)
    x.resize_(1_000_000).fill_(2)
    assert result.flatten().tolist() == [2] * 4


def test_a_subclass_gets_its_torch_function_back_after_a_refusal():
    x = torch.ones(2, device="meta").as_subclass(Image)
    with pytest.raises(tw.UnsupportedError, match="meta"):
        tw.convert(x, "numpy")
    assert type(x + 1) is Image
