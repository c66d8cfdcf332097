"""Keeps torch.compile out of tensorway's Python, so that a call is one graph break.

PyTorch 2.13 would trace our NumPy calls as its own, fail on a read-only array, and miscall native methods.
"""

import sys


class _Watch:
    """The compiler takes seconds to import, so this waits for someone else to do that. It finds no module."""

    is_done = False

    def find_spec(self, *_: object) -> None:
        add = None if self.is_done else getattr(sys.modules.get("torch._dynamo.trace_rules"), "add", None)
        if add and hasattr(sys.modules["torch._dynamo.trace_rules"], "check"):
            self.is_done = True
            add("tensorway")


def exclude_tensorway() -> None:
    watch = _Watch()
    watch.find_spec()
    if not watch.is_done:
        sys.meta_path.insert(0, watch)
