"""What JAX would change in a value: 64-bit dtypes while that mode is off, and the order of dicts."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import tensorway as tw
from tensorway import Device, InputError
from tensorway.plugins import dtype_of


def canonical(dtype: Any) -> np.dtype[Any]:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def require_fit(array: Any, dtype: np.dtype[Any]) -> None:
    """64-bit integers are other frameworks' default, and are narrowed where that changes no value."""
    advice = "Call jax.config.update('jax_enable_x64', True)"
    if dtype.kind not in "iu":
        raise InputError(f"JAX would narrow {array.dtype} to {dtype}. {advice}, or cast to {dtype}.")
    limits = np.iinfo(dtype)
    for value in (array.min(), array.max()) if array.size else ():
        if not limits.min <= value <= limits.max:
            raise InputError(f"it holds {value}, which JAX's {dtype} cannot. {advice}.")


def to_jax(leaf: Any, cast: bool = False, device: Device | None = None) -> Any:
    if (device is None and isinstance(leaf, jax.Array)) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUT"
    ):
        return leaf
    if not tw.backend_of(leaf):  # a capsule can be read only once
        leaf = tw.as_tensor(leaf)
    own = dtype_of(leaf).numpy
    if own.itemsize < 8 or (narrow := canonical(own)) == own:
        return tw.convert(leaf, "jax", None, device)
    if not cast or narrow.kind in "iu":
        require_fit(tw.convert(leaf, "numpy", device="cpu"), narrow)
    return tw.convert(leaf, "jax", narrow, device)


@jax.tree_util.register_static
@dataclass(frozen=True)
class KeyOrder:
    """The order of each dict in a pytree. JAX sorts the keys of those that it rebuilds."""

    keys: tuple[tuple[Any, ...], ...]

    @classmethod
    def of(cls, tree: object) -> KeyOrder:
        return cls(tuple(map(tuple, _dicts_in(tree))))

    def restore(self, rebuilt: object) -> None:
        for each, keys in zip(_dicts_in(rebuilt), self.keys, strict=True) if self.keys else ():
            if tuple(each) != keys:
                for key in keys:
                    each[key] = each.pop(key)


def _dicts_in(tree: object) -> list[Any]:
    found = []

    def note(node: object) -> bool:
        if type(node) in (dict, defaultdict):
            found.append(node)
        return False

    jax.tree.leaves(tree, is_leaf=note)
    return found
