"""JAX: its arrays, and its functions as models."""

from tensorway.adapters.jax.backend import BACKEND
from tensorway.adapters.jax.runtime import RUNTIME

__all__ = ["BACKEND", "RUNTIME"]
