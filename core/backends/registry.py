"""Finds a backend by its name, and the way to import a value by its type."""

from __future__ import annotations

from typing import Any

from tensorway.core import _native, frameworks, pickling
from tensorway.core._native import Importer
from tensorway.core.backends import plugins
from tensorway.core.backends.base import BaseBackend
from tensorway.core.errors import ArgumentError
from tensorway.core.exchange import foreign, python_values

_MAX_TYPES = 1024


def unknown(name: object, what: str) -> ArgumentError:
    names = [*(adapter.name for adapter in frameworks.ADAPTERS), *frameworks.BACKENDS, *plugins.installed()]
    return ArgumentError(f"unknown {what} {name!r}. The backends are: {', '.join(dict.fromkeys(names))}.")


@pickling.restorer("Backend")
def backend(name: str) -> BaseBackend[Any]:
    if isinstance(name, str):
        found: BaseBackend[Any] | None = frameworks.BACKENDS.get(name) or frameworks.PLUGINS.get(name)
        if found is None:
            adapter = frameworks.find(name)
            found = frameworks.load(adapter).BACKEND if adapter else plugins.named(name)
        if found is not None:
            return found
    raise unknown(name, "backend")


def importer_of(value: object) -> Importer:
    """Called for the first value of each type. The answer serves all later ones."""
    kind = type(value)
    frameworks.adapter_of(value)
    ours = (each for each in list(frameworks.BACKENDS.values()) if each.owns(value))
    if owner := next(ours, None) or plugins.owner(value):
        importer: Importer = owner.importer(kind)
    elif issubclass(kind, python_values.PYTHON_VALUES):
        importer = Importer((python_values.to_array,), builds=True)
    else:
        importer = foreign.importer(kind)
    if len(_native.importers) > _MAX_TYPES:  # classes made on the fly must not pile up
        _native.importers.clear()
    _native.importers[kind] = importer
    return importer
