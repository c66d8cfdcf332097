"""PyTorch: its tensors and its modules."""

from tensorway.adapters.torch.backend import BACKEND
from tensorway.adapters.torch.runtime import RUNTIME

__all__ = ["BACKEND", "RUNTIME"]
