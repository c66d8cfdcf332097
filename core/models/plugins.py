"""Third parties' runtimes, from the `tensorway.runtimes` entry point. Each is loaded on first use."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from tensorway.core.backends import plugins
from tensorway.core.errors import PluginError, gist, type_name
from tensorway.core.models.runtime import Runtime

_LOADED: dict[str, Runtime] = {}


def installed() -> dict[str, list[plugins.Entry]]:
    return plugins.installed("tensorway.runtimes")


def named(name: str) -> Runtime:
    if name in _LOADED:
        return _LOADED[name]
    entry, *others = installed()[name]
    if others:
        raise PluginError(f"{entry.label} and {others[0].label} have the same name. Uninstall one of them.")
    try:
        given = entry.point.load()
        found = given() if isinstance(given, type) else given
    except (Exception, SystemExit) as error:
        raise PluginError(f"cannot load {entry.label}: {type(error).__name__}: {gist(error)}") from error
    if not isinstance(found, Runtime):
        raise PluginError(f"{entry.label} is a {type_name(found)}, which is no tensorway.Runtime")
    if getattr(found, "name", None) != name:
        raise PluginError(f"{entry.label} must have the name of its entry point, {name!r}")
    return _LOADED.setdefault(name, found)


def candidates(packages: set[str] | None) -> Iterator[Runtime]:
    """Those that belong to one of these packages, or all. A broken one must not hide the others."""
    for name, entries in installed().items():
        if packages is None or name in _LOADED or any(packages & each.packages for each in entries):
            try:
                yield named(name)
            except PluginError as error:
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)
