"""Other frameworks' tensors as JAX takes them while its 64-bit mode is off."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from tensorway.adapters.jax.backend import BACKEND
from tensorway.core import _native
from tensorway.core.errors import InputError
from tensorway.core.exchange import foreign
from tensorway.core.models.text import holds_objects
from tensorway.core.types.device import Device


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
    if holds_objects(leaf) or (device is None and isinstance(leaf, jax.Array)):
        return leaf
    if foreign.is_capsule(leaf):  # which can be read only once
        leaf = _native.as_tensor(leaf)
    own = _native.describe(leaf)[0].dtype.numpy
    if own.itemsize < 8 or (narrow := canonical(own)) == own:
        return _native.hand_off(leaf, BACKEND, device=device)
    if not cast or narrow.kind in "iu":
        require_fit(_native.hand_off(leaf, "numpy", device="cpu"), narrow)
    return _native.hand_off(leaf, BACKEND, dtype=narrow, device=device)
