"""JAX: its arrays."""

from tensorway.adapters.jax.backend import BACKEND

__all__ = ["BACKEND"]
