"""tensorway doctor"""

from __future__ import annotations

import platform
import sys
from importlib import metadata, util
from itertools import permutations
from typing import Any

import click
import numpy as np

from tensorway._cli import options
from tensorway._cli.terminal import Exit, progress, say, show_json, show_table
from tensorway._convert import convert, explain
from tensorway.core.backends import plugins, registry
from tensorway.core.devices import drivers
from tensorway.core.errors import TensorwayError, UnsupportedError, gist
from tensorway.core.frameworks import ADAPTERS, DRIVERS, Adapter
from tensorway.core.tensors.tensor import empty
from tensorway.core.types import dtypes
from tensorway.core.types.device import Device

# each package that is no backend, and the extra that brings it
_LIBRARIES = {
    "safetensors": "safetensors",
    "onnx": "onnx",
    "onnxscript": "export",
    "ai-edge-litert": "litert",
}
# Each framework's builds, which all install into one folder and overwrite each other.
_BUILDS = {
    "onnxruntime": ("onnxruntime", *(f"onnxruntime-{each}" for each in ("gpu", "openvino", "directml"))),
    "cupy": ("cupy", "cupy-cuda12x", "cupy-cuda13x"),
}
_CASES = ("float32", "bfloat16", "transposed", "reversed", "read-only")


@click.command()
@options.as_json
def doctor(as_json: bool) -> None:
    """Show the frameworks and devices, and try each hand-off."""
    with progress("Trying each framework"):
        frameworks = [_framework(adapter) for adapter in ADAPTERS]
        frameworks += map(_plugin, plugins.installed())
        working = [each["name"] for each in frameworks if each["devices"] and not each["error"]]
        gpus = {kind: _gpus(kind) for kind in DRIVERS}
        hand_offs = [
            {
                "source": source,
                "target": target,
                "results": {case: _try(source, target, case) for case in _CASES},
            }
            for source, target in permutations(working, 2)
        ]
    libraries = {name: _version(name) for name in _LIBRARIES}
    outcomes = [result or "" for each in hand_offs for result in each["results"].values()]
    ok = not (
        any(each["error"] for each in frameworks)
        or any(each["faults"] for each in gpus.values())
        or any(each.startswith("fails") for each in outcomes)
    )
    versions = {
        "tensorway": _version("tensorway"),
        "python": platform.python_version(),
        "platform": platform.platform(),
    }
    if as_json:
        show_json(
            {
                "ok": ok,
                **versions,
                "frameworks": frameworks,
                "libraries": libraries,
                "drivers": gpus,
                "hand_offs": hand_offs,
            }
        )
    else:
        say(f"tensorway {versions['tensorway']}, Python {versions['python']}, {versions['platform']}", "")
        rows = [
            (
                each["package"],
                each["version"] or "-",
                each["error"]
                or ", ".join(each["devices"])
                or ("none" if each["version"] else _advice(each["name"])),
            )
            for each in frameworks
        ]
        rows += [
            (name, found or "-", "" if found else _advice(_LIBRARIES[name]))
            for name, found in libraries.items()
        ]
        show_table(("package", "version", "devices"), rows)
        say(
            *(f"{kind}: {found['missing'] or ', '.join(found['devices'])}" for kind, found in gpus.items()),
            *(f"{fault}." for found in gpus.values() for fault in found["faults"]),
            "",
        )
        if hand_offs:
            tried = (
                [f"{h['source']} -> {h['target']}", *(r or "-" for r in h["results"].values())]
                for h in hand_offs
            )
            show_table(("hand-off", *_CASES), tried)
        say("No fault found." if ok else "Something is broken: see above.", fg="green" if ok else "red")
    if not ok:
        raise click.exceptions.Exit(Exit.MISMATCH)


def _advice(extra: str) -> str:
    return f"not installed; the extra is tensorway[{extra}]"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _framework(adapter: Adapter) -> dict[str, Any]:
    found: dict[str, Any] = {
        "name": adapter.name,
        "package": adapter.framework,
        "version": None,
        "devices": [],
        "error": None,
    }
    if util.find_spec(adapter.framework):
        try:
            found["devices"] = list(map(str, registry.backend(adapter.name).devices()))
            found["version"] = str(sys.modules[adapter.framework].__version__)
        except Exception as error:  # a broken install raises anything, and is what a doctor is for
            found["error"] = f"broken: {gist(error.__cause__ or error)}"
    if len(builds := list(filter(_version, _BUILDS.get(adapter.framework, ())))) > 1:
        found["error"] = (
            f"broken: {' and '.join(builds)} overwrite each other. Uninstall them all, then install one"
        )
    return found


def _plugin(name: str) -> dict[str, Any]:
    entry = plugins.installed()[name][0]
    found: dict[str, Any] = {"name": name, "package": entry.distribution, "version": entry.version}
    try:
        plugins.check_name(name)
        return found | {"devices": list(map(str, registry.backend(name).devices())), "error": None}
    except TensorwayError as error:
        return found | {"devices": [], "error": f"broken: {gist(error)}"}


def _gpus(kind: str) -> dict[str, Any]:
    devices = [each for each in drivers.devices() if each.kind == kind]
    faults = (drivers.require(each, "check it").kernel_obstacle(each) for each in devices)
    return {
        "devices": list(map(str, devices)),
        "missing": drivers.absence(Device(kind)),
        "faults": list(filter(None, faults)),
    }


def _try(source: str, target: str, case: str) -> str | None:
    """Writes to the source's memory and looks for it in the result. None if the source has no such tensor."""
    memory = empty((2, 3), dtypes.bfloat16 if case == "bfloat16" else dtypes.float32).numpy()  # aligned
    memory[...] = [[0, 1, 2], [3, 4, 5]]
    array = {"transposed": memory.T, "reversed": memory[::-1]}.get(case, memory.view())
    array.flags.writeable = case != "read-only"
    try:
        if explain(array, source).copies:
            return None
        result = convert(convert(array, source), target)
        if not np.array_equal(convert(result, "numpy", device="cpu"), array):
            return "fails: wrong values"
        memory += 1
        return "shares" if np.array_equal(convert(result, "numpy", device="cpu"), array) else "copies"
    except UnsupportedError:
        return "unsupported"
    except Exception as error:
        return f"fails: {gist(error)}"
