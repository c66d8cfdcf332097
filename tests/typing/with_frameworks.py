"""What a type checker makes of the calls. `make lint` has mypy and pyright read this; it is never run."""

from typing import Any, assert_type

import jax
import numpy as np
import torch

import tensorway as tw

Array = np.ndarray[Any, Any]


def hand_offs(tensor: torch.Tensor, other: jax.Array, ours: tw.Tensor, name: str) -> None:
    assert_type(tw.convert(np.zeros(2), "torch"), torch.Tensor)
    assert_type(tw.convert(tensor, "numpy", dtype="float16", copy=True), Array)
    assert_type(tw.convert(ours, "jax"), jax.Array)
    assert_type(tw.convert(other, like=tensor), torch.Tensor)
    assert_type(tw.convert({"x": tensor}, "numpy"), Any)
    assert_type(tw.convert(tensor, name), Any)
    assert_type(ours.torch(), torch.Tensor)


def own_kinds(weight: torch.nn.Parameter, other: jax.Array, ours: tw.Tensor) -> None:
    assert_type(tw.cast(weight, "float16"), torch.Tensor)
    assert_type(tw.reshape(other, (2, -1)), jax.Array)
    assert_type(tw.to_device(ours, "cpu"), tw.Tensor)
    assert_type(tw.normalize(weight, 0, 1, scale=2), torch.Tensor)
    assert_type(tw.normalize(ours, 0, 1, returns="torch"), torch.Tensor)
    assert_type(tw.normalize(ours, 0, 1, out=weight), torch.nn.Parameter)
