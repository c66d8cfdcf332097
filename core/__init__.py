"""The neutral tensor and the decision to share or copy. It imports no framework but NumPy."""

# Importing these fills the native dtype table and registers Tensor as a backend.
from tensorway.core import dtypes, tensor

__all__ = ["dtypes", "tensor"]
