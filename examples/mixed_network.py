"""Trains one network, half PyTorch and half JAX, from either side: python examples/mixed_network.py"""

import jax
import jax.numpy as jnp
import numpy as np
import torch

import tensorway as tw

STEPS, RATE = 300, 0.2
random = np.random.default_rng(0)
X = random.uniform(-1, 1, (128, 2)).astype(np.float32)
Y = X[:, :1] * X[:, 1:]  # which no linear model can learn
HEAD = {"w": random.normal(0, 0.3, (16, 1)).astype(np.float32), "b": np.zeros(1, np.float32)}


def new_body():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.GELU())


@jax.jit
def head(weights, hidden):
    return hidden @ weights["w"] + weights["b"]


def train_in_pytorch():
    body, layer = new_body(), tw.Model(head).as_torch()
    weights = {name: torch.nn.Parameter(torch.tensor(each)) for name, each in HEAD.items()}
    optimizer = torch.optim.SGD([*body.parameters(), *weights.values()], RATE)
    for _ in range(STEPS):
        loss = torch.nn.functional.mse_loss(layer(weights, body(torch.tensor(X))), torch.tensor(Y))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def train_in_jax():
    module = new_body()
    body = tw.Model(module).as_jax()

    def loss_of(weights):
        return jnp.mean((head(weights["head"], body.apply(weights["body"], X)) - Y) ** 2)

    @jax.jit
    def step(weights):
        loss, gradients = jax.value_and_grad(loss_of)(weights)
        return loss, jax.tree.map(lambda weight, gradient: weight - RATE * gradient, weights, gradients)

    weights = {"body": body.parameters(), "head": HEAD}
    for _ in range(STEPS):
        loss, weights = step(weights)
        yield loss.item()
    module.load_state_dict(tw.convert(weights["body"], "torch"))  # the trained weights go back


for name, train in (("PyTorch", train_in_pytorch), ("JAX", train_in_jax)):
    losses = list(train())
    print(f"Trained by {name}: the loss fell from {losses[0]:.5f} to {losses[-1]:.5f}")
