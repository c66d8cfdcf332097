"""PyTorch: its tensors, its modules and programs, and its checkpoints."""

from tensorway.adapters.torch.backend import BACKEND
from tensorway.adapters.torch.checkpoints import CHECKPOINTS
from tensorway.adapters.torch.compiling import exclude_tensorway
from tensorway.adapters.torch.runtime import RUNTIME

__all__ = ["BACKEND", "CHECKPOINTS", "RUNTIME"]

exclude_tensorway()
