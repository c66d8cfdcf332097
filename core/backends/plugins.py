"""Finds third parties' backends through the `tensorway.backends` entry point, and loads each on first use."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorway.core import _native, frameworks
from tensorway.core.backends.base import BaseBackend
from tensorway.core.errors import PluginError, gist, type_name
from tensorway.core.locks import RLock

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "tensorway.backends"

PluginBackend = BaseBackend[Any]
_NOT_TENSORS: tuple[object, ...] = (None, 1, 1.0, "", b"", [], (), {}, object(), np.zeros(1))
_LOADED: dict[str, PluginBackend] = frameworks.PLUGINS
_MAKING: dict[str, RLock] = {}
_LOADING: ContextVar[tuple[str, ...]] = ContextVar("tensorway_loading_plugins", default=())
_NOT_PLUGINS = sys.stdlib_module_names | {"__main__", "numpy", "tensorway"}


@dataclass(frozen=True, slots=True)
class Entry:
    point: EntryPoint
    distribution: str
    version: str

    @property
    def label(self) -> str:
        return f"the plugin {self.point.name!r} ({self.point.value}, from {self.distribution} {self.version})"

    @property
    def packages(self) -> set[str]:
        """A value whose type one of these defines has the plugin loaded."""
        return {self.point.name, self.point.value.partition(":")[0].partition(".")[0].strip()}


@cache
def installed(group: str = GROUP) -> dict[str, list[Entry]]:
    """By name. It imports none of them."""
    from importlib.metadata import distributions  # it takes as long to import as tensorway

    found: dict[str, dict[str, Entry]] = {}
    for each in distributions():
        with suppress(Exception):  # one package's damaged metadata must not hide the others
            for point in each.entry_points.select(group=group):
                found.setdefault(point.name, {}).setdefault(
                    point.value, Entry(point, each.name, each.version)
                )
    return {name: list(entries.values()) for name, entries in sorted(found.items())}


def named(name: str) -> PluginBackend | None:
    if name not in _LOADED and name in installed():
        _load(name)
    return _LOADED.get(name)


def owner(value: object) -> PluginBackend | None:
    """The plugin that owns a value which no backend of ours does."""
    packages = frameworks.packages_of(value) - _NOT_PLUGINS
    for name, entries in installed().items() if packages else ():
        # A plugin may call tensorway while it is being imported.
        if name in _LOADING.get() or frameworks.is_built_in(name):
            continue
        if any(packages & each.packages for each in entries):
            named(name)
    return next((each for each in list(_LOADED.values()) if each.owns(value)), None)


def check_name(name: str) -> Entry:
    """The one entry of that name, if it may have it."""
    entry, *others = installed()[name]
    if others:
        raise PluginError(f"{entry.label} and {others[0].label} have the same name. Uninstall one of them.")
    if frameworks.is_built_in(name):
        raise PluginError(f"{entry.label} is ignored: that is the name of one of tensorway's own backends")
    return entry


def _load(name: str) -> None:
    entry = check_name(name)
    token = _LOADING.set((*_LOADING.get(), name))
    try:
        with _loading(entry.label):
            # Parents first, or the import locks cross with those of a thread that imports the package.
            for module in accumulate(entry.point.module.split("."), "{}.{}".format):
                importlib.import_module(module)
            given = entry.point.load()
        with _MAKING.setdefault(name, RLock()):  # a backend may open a device, so only one is made
            if name not in _LOADED:
                plugin = wrap(given, entry.label, entry.packages)
                if plugin.name != name:
                    raise PluginError(
                        f"{entry.label} calls itself {plugin.name!r}. The two names must agree."
                    )
                _add(plugin)
    finally:
        _LOADING.reset(token)


@contextmanager
def _loading(label: str) -> Iterator[None]:
    try:
        yield
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(f"cannot load {label}: {type(error).__name__}: {gist(error)}") from error


def wrap(given: Any, label: str, packages: set[str]) -> PluginBackend:
    """`given` is a definition, or its class."""
    with _loading(label):
        given = given.definition if isinstance(given, BaseBackend) else given
        plugin: PluginBackend = BaseBackend(given() if isinstance(given, type) else given, label, packages)
        for value in _NOT_TENSORS:
            if plugin._call("owns", value):
                raise PluginError(f"{label} claims to own a {type_name(value)}")
        plugin.devices()
    return plugin


def _add(plugin: PluginBackend) -> None:
    _LOADED.setdefault(plugin.name, plugin)
    _native.importers.clear()


@contextmanager
def trying(plugin: PluginBackend) -> Iterator[None]:
    """Makes a backend that is not installed known for a while."""
    if frameworks.is_built_in(plugin.name):
        raise PluginError(f"{plugin.name!r} is the name of one of tensorway's own backends")
    before = _LOADED.pop(plugin.name, None)
    _add(plugin)
    try:
        yield
    finally:
        del _LOADED[plugin.name]
        _native.importers.clear()
        if before:
            _add(before)
