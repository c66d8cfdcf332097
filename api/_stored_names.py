"""Keeps pickles that name a function or a class working, wherever its code moves.

A pickled `functools.partial(tensorway.normalize, ...)`, for one, holds the name of a module.
"""

import sys
from types import ModuleType
from typing import Any

from tensorway.core.backends.base import BaseBackend
from tensorway.core.backends.neutral import TENSORS

# The modules under tensorway.core that pickles from release 0.2 name.
_MOVED = "backend copies device dtypes info memory normalize outputs quant reasons runtime tensor threads"

# It pickled a backend as an empty instance of these classes, under tensorway.adapters.
_BACKENDS = {
    "numpy": "numpy.NumpyBackend",
    "torch": "torch.backend.TorchBackend",
    "ort": "ort.backend.OrtBackend",
    "jax": "jax.JaxBackend",
    "openvino": "openvino.backend.OpenVinoBackend",
    "arrow": "arrow.ArrowBackend",
    "cupy": "cupy.CupyBackend",
}


def _acting_as(backend: BaseBackend[Any]) -> type:
    return type("Backend", (type(backend),), vars(backend))


def keep_backend(backend: BaseBackend[Any]) -> None:
    """Called while its adapter is being imported."""
    module, _, name = f"tensorway.adapters.{_BACKENDS.get(backend.name)}".rpartition(".")
    if backend.name in _BACKENDS and module in sys.modules:
        vars(sys.modules[module]).setdefault(name, _acting_as(backend))


def keep(public: dict[str, Any]) -> None:
    classes = [each for each in public.values() if isinstance(each, type)]
    static = [each.__func__ for kind in classes for each in vars(kind).values() if type(each) is staticmethod]
    for value in (*public.values(), *static):
        # core/errors.py never moves, and a dtype pickles as a value.
        if callable(value) and value.__module__ not in ("tensorway", "tensorway.core.errors"):
            value.__module__ = "tensorway"
    moved = ModuleType("tensorway._moved")
    vars(moved).update(public, TensorBackend=_acting_as(TENSORS))
    sys.modules.update({f"tensorway.core.{name}": moved for name in _MOVED.split()})
