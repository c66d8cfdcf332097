"""Model: one way to call a model, whatever runs it and whatever framework the caller uses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from numbers import Real
from typing import Any

from tensorway._model import nested, sources
from tensorway._model.inputs import Signature, Symbols
from tensorway._model.into import Destinations
from tensorway._model.layer import ModelLayer
from tensorway._model.turns import Turns, failure
from tensorway.core import _native, pickling
from tensorway.core._native import deliver
from tensorway.core.backends import registry
from tensorway.core.backends.base import BaseBackend
from tensorway.core.errors import (
    ArgumentError,
    InputError,
    NoSuchOutputError,
    TensorwayError,
    UnsupportedError,
    located,
    type_name,
)
from tensorway.core.exchange import tables
from tensorway.core.models import runtimes
from tensorway.core.models.runtime import Runner, RunOptions, Runtime, ValueInfo
from tensorway.core.models.text import holds_objects
from tensorway.core.models.trees import map_tensors, tensors_in
from tensorway.core.types.device import Device, DeviceLike
from tensorway.core.types.info import TensorInfo
from tensorway.core.types.natives import Nulls
from tensorway.core.types.outputs import Outputs

_LONGEST = 1_000_000


class Model:
    """A model that takes any framework's tensors and answers in the same framework.

    source: a model's file or bytes, a ModelProto, an InferenceSession, a torch.nn.Module or ExportedProgram,
        an OpenVINO model, a jitted or exported JAX function, a Flax module, or a function of NumPy arrays.
    runtime: "ort", "torch", "openvino", "jax", "litert", "numpy", a plugin's name or a Runtime; by default
        the source's own.
    device: where it runs. One that the runtime cannot use is an error.
    returns: the outputs' framework; by default that of the first input.
    cast_inputs: cast or quantize inputs to the dtypes that the model declares, rather than refuse them.
    check_dims: require that one symbolic dimension has one length across the inputs.
    options: for the runtime. ONNX Runtime takes a SessionOptions or a dict; OpenVINO and LiteRT a dict.
    trusted: allow a .pt2 or TorchScript file, which can run any code that its author put in it.
    ignore_extra: drop the named inputs that the model lacks, such as a tokenizer's, rather than refuse them.
    nulls: "nan" or a number, which fills the nulls in a table's numeric columns.

    Calls are thread-safe, and each call's outputs are the caller's to keep.
    """

    __module__ = "tensorway"

    def __init__(
        self,
        source: object,
        runtime: str | Runtime | None = None,
        device: DeviceLike = "cpu",
        returns: str | None = None,
        cast_inputs: bool = False,
        check_dims: bool = True,
        *,
        options: object = None,
        trusted: bool = False,
        ignore_extra: bool = False,
        nulls: Nulls = None,
    ) -> None:
        chosen = sources.runtime_for(source, runtime, trusted)
        if isinstance(source, bytearray | memoryview):
            source = bytes(source)
        registry.backend("numpy")  # now, as a fork during an import by the first call would hang the child
        self._runtime = chosen.name
        self._device = Device(device)
        self._returns = None if returns is None else registry.backend(returns)
        self._checks = (
            cast_inputs,
            check_dims,
            ignore_extra,
            None if nulls is None else tables.filler(nulls),
        )
        self._attach(sources.load(chosen, source, self._device, options))
        self._origin = sources.origin_of(source, self._runner)
        self._settings = {
            "runtime": runtime or chosen.name,
            "device": str(self._device),
            "returns": returns,
            "cast_inputs": cast_inputs,
            "check_dims": check_dims,
            "options": dict(options) if isinstance(options, Mapping) else options,
            "trusted": trusted,
            "ignore_extra": ignore_extra,
            "nulls": nulls,
        }

    def _on(self, runner: Runner) -> Model:
        """A Model with the same settings around another runner."""
        other = object.__new__(Model)
        vars(other).update(vars(self))
        other._attach(runner)
        return other

    def _attach(self, runner: Runner) -> None:
        self._runner = runner
        self._is_nested = nested.is_nested(runner)
        self._signature = (nested.NestedSignature if self._is_nested else Signature)(runner, *self._checks)
        self._turns = Turns(runner, self._signature.backend)
        self._invoke = self._turns.run
        self._input_names = [each.name for each in runner.inputs]
        self._first_input = next(iter(self._input_names), None)
        self._declared = {each.name: each for each in runner.outputs}
        self._positions = {name: position for position, name in enumerate(self._declared)}
        self._tensor_outputs = {
            each.name for each in runner.outputs if each.dtype and not each.optional and not each.quant
        }

    @property
    def inputs(self) -> tuple[ValueInfo, ...]:
        return tuple(self._runner.inputs)

    @property
    def outputs(self) -> tuple[ValueInfo, ...]:
        """Empty for a module or a function, which declares none."""
        return tuple(self._runner.outputs)

    @property
    def runtime(self) -> str:
        return self._runtime

    @property
    def device(self) -> Device:
        return self._device

    def __call__(self, /, *args: Any, **kwargs: Any) -> Outputs:
        """Runs the model on inputs given by position, by keyword, or as one mapping or table."""
        return self._run(self._signature.bind(args, kwargs), self._returns)

    def _call(
        self, target: BaseBackend[Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Outputs:
        return self._run(self._signature.bind(args, kwargs), target)

    def run(
        self,
        inputs: object,
        outputs: str | Iterable[str] | None = None,
        into: Mapping[str, Any] | None = None,
        returns: str | None = None,
        *,
        timeout: float | None = None,
    ) -> Outputs:
        """Runs the model with more control than a plain call.

        inputs: a mapping by name, a list or tuple by position, or the only input.
        outputs: the names to return, in this order.
        into: writable tensors, by output name, that receive those outputs and are returned for them.
        returns: the outputs' framework, for this call.
        timeout: seconds after which the run is stopped with ModelTimeoutError, if the runtime can cancel.
        """
        if timeout is not None:
            timeout = self._checked(timeout)
        target = self._returns if returns is None else registry.backend(returns)
        values = self._signature.bind(tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), {})
        if into is not None and not isinstance(into, Mapping | Outputs):
            raise ArgumentError(f"into must be a dict from output names to tensors, not a {type_name(into)}")
        into = dict(into.items()) if into else {}
        return self._run(values, target, self._wanted(outputs, into), into, timeout)

    def _run(
        self,
        values: dict[Any, Any],
        target: BaseBackend[Any] | None,
        names: list[str] | None = None,
        into: dict[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Outputs:
        symbols: Symbols = {}
        feeds = self._signature.feeds(values, symbols)
        framework = target or _native.backend_of(values.get(self._first_input)) or self._framework_of(values)
        destinations = self._destinations(into, symbols) if into else None
        if destinations:
            options = RunOptions(framework.name, names, destinations.clear_of(feeds, self._device), timeout)
            destinations.mark_written()  # before the run, which may fail after it has written
        elif names or timeout:
            options = RunOptions(framework.name, names, timeout=timeout)
        else:
            options = _plain(framework.name)
        try:
            results = self._invoke(feeds, options)
        except TensorwayError:
            raise
        except Exception as error:
            raise failure(error, feeds, timeout) from error

        positions = self._positions
        if names or into or type(results) is not list or len(results) != len(positions):
            found = self._turns.by_name(results)
            _require_outputs([*(names or ()), *(into or ())], found)
            positions = {name: position for position, name in enumerate(names or found)}
            results = [found[name] for name in positions]
        for name, position in positions.items():
            if into and name in into:
                continue
            try:
                if name in self._tensor_outputs:
                    results[position] = deliver(results[position], framework, target is None)
                else:
                    results[position] = self._deliver_other(
                        name, results[position], framework, target is None
                    )
            except TensorwayError as error:
                raise located(
                    error, f"output {name!r} (returns= picks another framework)"
                ) from error.__cause__
        if destinations:
            destinations.fill(positions, results)
        if self._is_nested:
            return nested.answer(self._input_names, values, positions, results)
        return Outputs(positions, results)

    def _checked(self, timeout: object) -> float:
        if isinstance(timeout, bool) or not isinstance(timeout, Real) or not 0 < float(timeout) <= _LONGEST:
            raise ArgumentError(f"timeout must be above 0 and at most {_LONGEST:,} seconds, not {timeout!r}")
        if not self._runner.cancels:
            raise UnsupportedError(
                f"{self._runtime} cannot stop a run of this model, so it takes no timeout. "
                "Run it in a process that can be ended."
            )
        return float(timeout)

    def _wanted(self, outputs: str | Iterable[str] | None, into: dict[str, Any]) -> list[str] | None:
        names = None
        if outputs is not None:
            if not isinstance(outputs, Iterable):
                raise ArgumentError(f"outputs must be a list of names, not a {type_name(outputs)}")
            names = [outputs] if isinstance(outputs, str) else list(outputs)
            if not names and not into:
                raise ArgumentError("outputs is empty. Pass None to get all of them.")
        if self._declared:
            _require_outputs([*(names or ()), *into], self._declared)
        return None if names is None else list(dict.fromkeys([*names, *into]))

    def _destinations(self, into: dict[str, Any], symbols: Symbols) -> Destinations:
        destinations = Destinations(into)
        for name, view in destinations.views.items():
            if info := self._declared.get(name):
                if info.dtype is not view.dtype:
                    raise InputError(f"into[{name!r}] is {view.dtype}, but the output is {info}")
                destinations.require_quant(name, info.quant)
                if problem := self._signature.misfit(info, view.shape, symbols):
                    raise InputError(f"into[{name!r}] {problem}")
        return destinations

    def _framework_of(self, values: dict[Any, Any]) -> BaseBackend[Any]:
        """The backend of the first input, in the model's order, that holds a framework's tensor."""
        given = [*map(values.get, self._input_names), *values.values()]
        tensors = tensors_in(given, self._runner.takes_pytrees)
        return next(filter(None, map(_native.backend_of, tensors)), None) or registry.backend("numpy")

    def _deliver_other(self, name: str, value: Any, framework: BaseBackend[Any], is_implied: bool) -> Any:
        """For an output that the model does not declare to be a plain tensor."""
        info = self._declared.get(name)
        if info is None or not (info.dtype or info.type):
            return map_tensors(
                lambda leaf: leaf if holds_objects(leaf) else deliver(leaf, framework, is_implied),
                value,
                False,
                self._runner.takes_pytrees,
            )
        if not info.dtype or value is None:
            return value
        if not info.quant:
            return deliver(value, "numpy", False)
        tensor = _native.as_tensor(value)  # only a Tensor keeps the Quant
        quantized = tensor.view(
            TensorInfo.create_nd(tensor.shape, info.dtype, tensor.stride, quant=info.quant)
        )
        return deliver(quantized, framework, is_implied)

    def as_torch(self) -> Any:
        """This model as a torch.nn.Module. It returns a lone output as it is, and several as Outputs.

        `backward` flows through a JAX model. ONNX Runtime, OpenVINO and PyTorch models give detached
        outputs, and `backward` through any other is an error.
        """
        return runtimes.runtime("torch").as_layer(ModelLayer(self))

    def as_jax(self) -> Any:
        """This model as a function that works under jax.jit and, for a PyTorch module, under jax.grad.

        Its `parameters()` copies the module's weights, and `apply(parameters, ...)` runs with others.
        """
        return runtimes.runtime("jax").as_layer(ModelLayer(self))

    def __deepcopy__(self, memo: object) -> Model:
        return self  # it has no state of its own to change, and sessions cannot be copied

    def __copy__(self) -> Model:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce("Model", **sources.pickled(self._origin, self._settings))

    def __repr__(self) -> str:
        outputs = f" -> ({', '.join(map(str, self.outputs))})" if self.outputs else ""
        return f"<Model on {self._runtime}, {self._device}: ({', '.join(map(str, self.inputs))}){outputs}>"


@pickling.restorer("Model")
def _restore(source: str | bytes, digest: str | None, **settings: Any) -> Model:
    sources.require_same(source, digest)
    return Model(source, **settings)


@cache
def _plain(returns: str) -> RunOptions:
    return RunOptions(returns)


def _require_outputs(names: Iterable[object], known: Mapping[str, object]) -> None:
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise NoSuchOutputError(f"there is no output {name!r}. The outputs are: {list(known)}")
