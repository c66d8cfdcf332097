"""Keeps pickles that name a function or a class working, wherever its code moves.

A pickled `functools.partial(tensorway.normalize, ...)`, for one, holds the name of a module.
"""

import sys
from types import ModuleType
from typing import Any

from tensorway.core.backends.neutral import TensorBackend

# The modules under tensorway.core that pickles from release 0.2 name.
_MOVED = "backend copies device dtypes info memory normalize outputs quant reasons runtime tensor threads"


def keep(public: dict[str, Any]) -> None:
    classes = [each for each in public.values() if isinstance(each, type)]
    static = [each.__func__ for kind in classes for each in vars(kind).values() if type(each) is staticmethod]
    for value in (*public.values(), *static):
        # core/errors.py never moves, and a dtype pickles as a value.
        if callable(value) and value.__module__ not in ("tensorway", "tensorway.core.errors"):
            value.__module__ = "tensorway"
    moved = ModuleType("tensorway._moved")
    vars(moved).update(public, TensorBackend=TensorBackend)
    sys.modules.update({f"tensorway.core.{name}": moved for name in _MOVED.split()})
