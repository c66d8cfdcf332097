"""Forward and backward across PyTorch and JAX, beside the packages that do only that.

The peers are no dependencies: pip install jax2torch torch-jax-interop wrap-torch2jax ninja
"""

import copy
import logging
import warnings
from importlib import import_module
from itertools import cycle

import jax
import jax.numpy as jnp
import numpy as np
import torch
from timing import nanoseconds, print_machine, table

import tensorway as tw

SIZES = {"tiny: 8 × 16": (8, 16), "medium: 256 × 512": (256, 512)}


@jax.jit
def network(weights, x):
    return jnp.tanh(x @ weights[0]) @ weights[1]


def jax_in_torch(batch, width):
    """For each package, a maker of its forward pass and its training step."""
    weights = [(torch.randn(width, width) / width**0.5).requires_grad_() for _ in range(2)]
    batches = cycle([torch.randn(batch, width) for _ in range(3)])

    def passes(layer, parameters):
        def forward(x=None):
            with torch.no_grad():
                return layer(next(batches) if x is None else x)

        def step(x=None):
            return torch.autograd.grad(layer(next(batches) if x is None else x).square().sum(), parameters)[0]

        return forward, step

    def ours():
        layer = tw.Model(network).as_torch()
        return passes(lambda x: layer(weights, x), weights)

    def jax2torch():
        layer = import_module("jax2torch").jax2torch(jax.jit(lambda a, b, x: network([a, b], x)))
        return passes(lambda x: layer(*weights, x), weights)

    def interop():
        given = [jnp.array(each.detach().numpy()) for each in weights]
        layer = import_module("torch_jax_interop").WrappedJaxFunction(network, given)
        return passes(layer, list(layer.parameters()))

    return {"tensorway": ours, "jax2torch": jax2torch, "torch-jax-interop": interop}, next(batches)


def torch_in_jax(batch, width):
    linears = [torch.nn.Linear(width, width, bias=False) for _ in range(2)]
    module = torch.nn.Sequential(linears[0], torch.nn.Tanh(), linears[1]).eval()
    own = {name: each.detach() for name, each in module.named_parameters()}
    weights = {name: jnp.array(each.numpy()) for name, each in own.items()}
    batches = cycle([jnp.array(torch.randn(batch, width).numpy()) for _ in range(3)])

    def passes(apply, weights=weights):
        gradient = jax.grad(lambda weights, x: jnp.square(apply(weights, x)).sum())

        def timed(function):
            return lambda x=None: jax.tree.leaves(
                jax.block_until_ready(function(weights, next(batches) if x is None else x))
            )[0]

        return timed(jax.jit(apply)), timed(jax.jit(gradient))

    def wrap():
        twin = copy.deepcopy(module)

        def call(weights, x):
            return torch.func.functional_call(twin, weights, x)

        return passes(import_module("wrap_torch2jax").torch2jax(call, own, torch.ones(batch, width), depth=1))

    def interop():
        convert = import_module("torch_jax_interop").torch_module_to_jax
        return passes(*convert(copy.deepcopy(module), torch.ones(batch, width)))

    makers = {"tensorway": lambda: passes(tw.Model(module).as_jax().apply), "wrap-torch2jax": wrap}
    return makers | {"torch-jax-interop": interop}, next(batches)


def rows_of(label, makers, sample):
    working = {}
    for name, make in makers.items():
        try:
            passes = make()
            results = [np.asarray(each(sample)) for each in passes]
        except Exception as error:
            if name == "tensorway":
                raise
            print(f"{name} does not run here: {type(error).__name__}: {str(error).splitlines()[0][:100]}")
            continue
        for found, ours in zip(results, working.get("tensorway", passes), strict=True):
            np.testing.assert_allclose(found, ours(sample), rtol=1e-3, atol=1e-3)
        working[name] = passes
    for at, kind in enumerate(("forward", "forward and backward")):
        calls = {f"calls[{name!r}][{at}]()": name for name in working}
        (_, ours), *peers = nanoseconds(list(calls), {"calls": working}, rounds=60).items()
        others = ", ".join(f"{calls[each]} {time / 1000:.0f}" for each, time in peers)
        ratio = f"{ours / min(time for _, time in peers):.2f}×" if peers else "-"
        yield [label, kind, f"{ours / 1000:.0f}", others, ratio]


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print_machine()
    print(f"jax {jax.__version__}")
    torch.set_num_threads(1)
    for title, cases in (("`as_torch()`", jax_in_torch), ("`as_jax()`", torch_in_jax)):
        rows = [row for label, size in SIZES.items() for row in rows_of(label, *cases(*size))]
        table([title, "pass", "µs", "peers, µs", "to the fastest"], rows)


if __name__ == "__main__":
    main()
