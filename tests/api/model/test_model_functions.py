"""Model on a plain function of NumPy arrays."""

import collections
import functools

import numpy as np
import pytest
import torch

import tensorway as tw

from support import models

A = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_a_function_gets_arrays_by_its_parameters_and_answers_in_the_callers_framework():
    def scale(x, factor=2, *, shift=0):
        assert type(x) is np.ndarray
        return x * factor + shift

    model = tw.Model(scale)
    assert [(each.name, each.optional) for each in model.inputs] == [
        ("x", False),
        ("factor", True),
        ("shift", True),
    ]
    with tw.trace_copies() as copies:
        assert torch.equal(model(torch.ones(2), 3, shift=1).output, torch.full((2,), 4.0))
    assert (model.runtime, copies) == ("numpy", [])
    with pytest.raises(tw.InputError, match="missing input 'x'"):
        model(factor=1)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: (x + 1, x + 2), ["output_0", "output_1"]),
        (lambda x: {"low": x + 1, "high": x + 2}, ["low", "high"]),
        (lambda x: collections.namedtuple("R", "low high")(x + 1, x + 2), ["low", "high"]),
        (functools.partial(np.add, 2), ["output"]),
    ],
)
def test_outputs_are_named_as_a_modules_are(function, names):
    outputs = tw.Model(function)(A)
    assert (list(outputs.keys()), outputs[-1].tolist()) == (names, (A + 2).tolist())


@pytest.mark.parametrize("kept", [lambda: np.zeros(3), lambda: np.zeros(6)[::2], lambda: torch.zeros(3)])
@pytest.mark.parametrize("shown", [lambda state: state, lambda state: state[:]])
def test_state_is_never_an_output(kept, shown):
    state = kept()
    model = tw.Model(lambda x: shown(state.__iadd__(1)))
    first = model(A).output
    model(A)
    assert first.tolist() == [1, 1, 1]


def test_an_input_is_copied_if_returned_and_views_of_a_new_array_are_not():
    x = A.copy()
    with tw.trace_copies() as copies:
        flat, (first, second), total = tw.Model(lambda x: (x.ravel(), list(x + 1), x.sum()))(x)
    x[...] = 0
    assert (flat.tolist(), first[0], second[0], total) == (A.ravel().tolist(), 1, 4, 15)
    assert [each.nbytes for each in copies] == [24]


def test_text_passes_as_it_is():
    model = tw.Model(lambda words, end: words + end)
    assert model(np.array(["a", "b"], object), "!").output.tolist() == ["a!", "b!"]


def test_a_function_is_the_reference_for_a_model():
    assert tw.compare(lambda a, b: {"sum": a + b, "product": a * b}, models.sum_and_product()).ok
    assert not tw.compare(np.negative, models.unary("Abs"), A[0]).ok


def test_a_failure_shows_the_inputs_and_a_class_is_no_function():
    with pytest.raises(tw.ModelError, match=r"x: float32\[2, 3\].*ValueError"):
        tw.Model(lambda x: x @ x)(A)
    with pytest.raises(tw.UnsupportedError, match="not a model"):
        tw.Model(torch.nn.ReLU)
