"""Model on JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx

import tensorway as tw

A = np.arange(6, dtype=np.float32).reshape(2, 3)


def scale(x, factor=2):
    return {"scaled": jnp.multiply(x, factor)}


def test_a_jitted_function_takes_and_gives_pytorch_tensors_without_a_copy():
    model = tw.Model(jax.jit(scale))
    with tw.no_copies(), tw.trace_copies() as copies:
        scaled = model(torch.ones(4), factor=3).scaled
    assert (model.runtime, [each.name for each in model.inputs], copies) == ("jax", ["x", "factor"], [])
    assert torch.equal(scaled.add_(1), torch.full((4,), 4.0))
    assert isinstance(model(jnp.ones(2)).scaled, jax.Array)


def test_a_plain_function_runs_as_it_is_written():
    model = tw.Model(lambda x: x.at[0].set(9) if x.sum() > 0 else x, runtime="jax")
    assert model(A[0]).output.tolist() == [9, 1, 2]


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
@pytest.mark.parametrize("returns", ["torch", "numpy", "jax"])
def test_inputs_constants_and_twins_are_each_the_callers(wrap, returns):
    constant, x = jnp.ones(4), torch.ones(4)

    def function(x):
        twin = x * 1
        return x, x.reshape(2, 2), constant, twin, twin

    model = tw.Model(wrap(function), "jax", returns=returns)
    for _ in range(2):
        outputs = model(x.fill_(1))
        x.fill_(7)
        for each in outputs:
            assert each.sum() == 4
            if returns == "torch":
                each.zero_()
    assert constant.sum() == 4


def test_an_array_that_a_plain_function_keeps_is_copied_in_sight():
    with tw.trace_copies() as copies:
        found = tw.Model(lambda: A, "jax")().output
    assert not np.shares_memory(found, A)
    assert [each.nbytes for each in copies] == [A.nbytes]


def test_a_donated_input_stays_the_callers():
    x = torch.ones(4)
    y = tw.Model(jax.jit(lambda x: x + 1, donate_argnums=0))(x).output
    assert (x.tolist(), y.tolist()) == ([1] * 4, [2] * 4)


def test_wide_inputs_are_narrowed_only_if_no_value_changes_or_on_request():
    double = jax.jit(lambda x: x * 2)
    assert tw.Model(double)(torch.tensor([1, 2])).output.tolist() == [2, 4]
    for value, words in ((np.array([2**40]), f"holds {2**40}"), (np.ones(1), "narrow float64")):
        with pytest.raises(tw.InputError, match=f"input 'x'.*{words}"):
            tw.Model(double)(value)
    assert tw.Model(double, cast_inputs=True)(np.ones(1)).output.dtype == np.float32
    with jax.enable_x64(True):
        assert tw.Model(double)(np.array([2**40])).output == 2**41


def test_an_export_declares_and_checks_its_inputs():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), np.float32)
    exported = jax.export.export(jax.jit(scale))(rows, factor=np.ones(3, np.float32))
    model = tw.Model(jax.export.deserialize(exported.serialize()))
    assert repr(model) == (
        "<Model on jax, cpu: (input_0: float32[batch, 3], factor: float32[3]) -> (scaled: float32[batch, 3])>"
    )
    assert model(torch.from_numpy(A), factor=[1, 0, 2]).scaled.tolist() == [[0, 0, 4], [3, 0, 10]]
    assert tw.compare(exported, lambda input_0, factor: input_0 * factor).ok
    with pytest.raises(tw.InputError, match="axis 1 must have length 3"):
        model(A.T, factor=[1, 0, 2])
    with pytest.raises(tw.ModelError, match="VJP"):
        model.as_torch()(torch.ones(1, 3, requires_grad=True), factor=torch.ones(3)).sum().backward()


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.dropout = nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.9, rngs=rngs)

    def __call__(self, x, activation="tanh"):
        return getattr(jnp, activation)(self.dropout(self.linear(x)))


def test_a_flax_module_is_checked_against_its_pytorch_port_in_one_call():
    network, port = Network(), torch.nn.Sequential(torch.nn.Linear(3, 2, bias=False), torch.nn.Tanh())
    port[0].weight.data = torch.tensor(np.asarray(network.linear.kernel[...]).T)
    model = tw.Model(network, runtime="jax")
    assert tw.compare(network, port, A).ok
    assert tw.compare(model, port, A).ok
    assert not network.dropout.deterministic
    network.linear.kernel[...] *= 0
    assert not tw.compare(model, port, A).ok
    assert model(A, "cos").output.tolist() == [[1, 1]] * 2


def test_a_linen_module_needs_its_variables():
    dense = linen.Dense(2, use_bias=False)
    variables = {"params": {"kernel": jnp.ones((3, 2))}}
    for model in (tw.Model(dense.bind(variables)), tw.Model(dense, "jax", options={"variables": variables})):
        assert model(inputs=A).output.tolist() == [[3, 3], [12, 12]]
    assert tw.compare(dense.bind(variables), lambda inputs: inputs @ np.ones((3, 2), np.float32), A).ok
    with pytest.raises(tw.ArgumentError, match="bind"):
        tw.Model(dense)
