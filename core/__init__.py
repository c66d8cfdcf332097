"""The neutral tensor and the planner. It imports no framework but NumPy. See docs/architecture.md."""

from tensorway.core import _native, callbacks

_native.connect(callbacks)
