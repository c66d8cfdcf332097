"""Opens JAX's models: functions, exports and Flax modules."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from inspect import Parameter, Signature
from typing import Any

import jax
import jax.export  # JAX 0.7 does not import it itself

import tensorway as tw
from tensorway import ArgumentError, Device, DeviceError, Runner, Runtime, UnsupportedError, ValueInfo
from tensorway.adapters.jax.backend import BACKEND
from tensorway.adapters.jax.layer import ModelFunction
from tensorway.adapters.jax.runner import JaxRunner
from tensorway.adapters.jax.values import to_jax
from tensorway.plugins import Layer, map_tensors, named_outputs, type_name


def _is_flax(source: object, api: str) -> bool:
    return isinstance(source, getattr(sys.modules.get(f"flax.{api}"), "Module", ()))


class JaxRuntime(Runtime):
    name = "jax"

    def accepts(self, source: object) -> bool:
        if isinstance(source, jax.export.Exported):
            return True
        packages = {str(base.__module__).partition(".")[0] for base in type(source).__mro__}
        return not packages.isdisjoint(("jax", "jaxlib", "flax")) and callable(source)

    def load(self, source: Any, device: Device, options: object) -> Runner:
        if device not in BACKEND.devices():
            raise DeviceError(
                f"cannot run on {device}: jax has only {', '.join(map(str, BACKEND.devices()))} here"
            )
        if _is_flax(source, "linen"):
            return _linen(source, device, options)
        if options is not None:
            raise ArgumentError("the jax runtime takes options only for a Flax Linen module")
        if isinstance(source, jax.export.Exported):
            return _exported(source, device)
        if not callable(source) or isinstance(source, type):
            raise UnsupportedError(
                f"the jax runtime runs a function, an export or a Flax module, not a {type_name(source)}"
            )
        if _is_flax(source, "nnx"):
            return _nnx(source, device)
        return JaxRunner(source, source, device, isinstance(source, jax.stages.Wrapped))

    def as_layer(self, layer: Layer) -> ModelFunction:
        if layer.runtime == self.name:  # JAX can deadlock if one of its callbacks computes with JAX
            raise UnsupportedError("the model runs on JAX already. Call its source.")
        return ModelFunction(layer)


def _nnx(module: Any, device: Device) -> Runner:
    nnx = sys.modules["flax.nnx"]

    def call(parts: Any, /, *args: Any, **kwargs: Any) -> Any:
        twin = nnx.merge(*parts)  # so the module keeps its mode and its statistics
        twin.eval()
        return twin(*args, **kwargs)

    return JaxRunner(call, module, device, True, lambda: nnx.split(module))


def _linen(module: Any, device: Device, options: object) -> Runner:
    if options is None and module.scope is not None:
        module, variables = module.unbind()
    elif isinstance(options, Mapping) and options.keys() == {"variables"}:
        variables = map_tensors(to_jax, options["variables"])
    else:
        raise ArgumentError(
            "a Flax Linen module holds no weights. Pass module.bind(variables), or "
            "options={'variables': variables}."
        )
    return JaxRunner(module.apply, module.__call__, device, True, lambda: variables)


def _describe(name: str, aval: Any) -> ValueInfo:
    if not isinstance(aval, jax.core.ShapedArray) or jax.numpy.issubdtype(aval.dtype, jax.dtypes.extended):
        return ValueInfo(name)
    dtype = tw.dtype(aval.dtype)
    return ValueInfo(name, dtype, tuple(n if isinstance(n, int) else str(n) for n in aval.shape), dtype.name)


def _exported(exported: Any, device: Device) -> Runner:
    """It declares its types, but keeps the names of keyword arguments only."""
    arguments, keywords = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    named = {f"input_{at}": each for at, each in enumerate(arguments)}
    parameters = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in named]
    parameters += [Parameter(name, Parameter.KEYWORD_ONLY) for name in keywords]
    runner = JaxRunner(jax.jit(exported.call), Signature(parameters), device, True)
    runner.inputs = [_describe(name, each) for name, each in (named | keywords).items()]
    results = named_outputs(jax.tree.unflatten(exported.out_tree, exported.out_avals))
    runner.outputs = [_describe(name, each) for name, each in results.items()]
    return runner


RUNTIME = JaxRuntime()
