"""Containers that only JAX knows."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import torch
from flax import nnx
from flax.training.train_state import TrainState

import tensorway as tw


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, first, second, name):
        self.first, self.second, self.name = first, second, name

    def tree_flatten(self):
        return (self.first, self.second), self.name

    @classmethod
    def tree_unflatten(cls, name, children):
        return cls(*children, name)


def leaf_types(tree):
    return {type(leaf) for leaf in jax.tree.leaves(tree)}


def test_a_registered_class_comes_back_around_converted_leaves():
    weight, key = jnp.ones(2), jax.random.key(0)
    pair = tw.convert(Pair(weight, Pair({"tied": weight}, key, "inner"), "outer"), "torch")
    assert (pair.name, pair.first.tolist(), type(pair.first)) == ("outer", [1, 1], torch.Tensor)
    assert pair.second.first["tied"] is pair.first
    assert pair.second.second is key
    empty = Pair(None, "text", "empty")
    assert tw.convert([empty], "torch")[0] is empty


def test_flax_states_and_modules_are_converted():
    layer = nn.Dense(2)
    params = layer.init(jax.random.key(0), jnp.ones(3))
    state = TrainState.create(apply_fn=layer.apply, params=params, tx=optax.adam(0.1))
    assert leaf_types(tw.convert(state, "torch")) == {int, torch.Tensor}
    module = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    for tree in (module, nnx.state(module)):
        assert leaf_types(tw.convert(tree, "torch")) == {torch.Tensor}
    assert isinstance(module.kernel[...], jax.Array)
