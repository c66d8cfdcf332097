"""Model: one way to call a model, whatever runs it and whatever framework the caller uses."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

from tensorway._files.identify import mistaken_identity
from tensorway._model.inputs import Signature, Symbols, describe
from tensorway._model.into import Destinations
from tensorway.core import _native
from tensorway.core._native import deliver
from tensorway.core.backends import registry
from tensorway.core.backends.base import BaseBackend
from tensorway.core.errors import (
    ArgumentError,
    InputError,
    ModelError,
    NoSuchOutputError,
    TensorwayError,
    UnsupportedError,
    located,
    type_name,
)
from tensorway.core.exchange import containers
from tensorway.core.models import runtimes
from tensorway.core.models.runtime import Runner, ValueInfo
from tensorway.core.types.device import Device, DeviceLike
from tensorway.core.types.outputs import Outputs


class Model:
    """A model that takes any framework's tensors and answers in the same framework.

    source: an ONNX path, bytes or ModelProto, an InferenceSession, a torch.nn.Module, an
        ExportedProgram or the path of its .pt2 file, or an OpenVINO model or the path of its .xml file.
    runtime: "ort", "torch" or "openvino"; by default the source's own.
    device: where it runs. One that the runtime cannot use is an error.
    returns: the outputs' framework; by default that of the first input.
    cast_inputs: cast inputs to the dtypes that the model declares, rather than refuse them.
    check_dims: require that one symbolic dimension has one length across the inputs.
    options: for the runtime. ONNX Runtime takes a SessionOptions or a dict, and OpenVINO a dict.
    trusted: allow a .pt2 file, whose loading can run any code that its author put in it.

    Calls are thread-safe, and each call's outputs are the caller's to keep.
    """

    __module__ = "tensorway"

    def __init__(
        self,
        source: object,
        runtime: str | None = None,
        device: DeviceLike = "cpu",
        returns: str | None = None,
        cast_inputs: bool = False,
        check_dims: bool = True,
        *,
        options: object = None,
        trusted: bool = False,
    ) -> None:
        is_program = runtimes.program_owner(source) is not None
        if is_program and trusted is not True:
            raise ModelError(
                f"{str(source)!r} was not opened, as loading such a program can run code from it. "
                "If you trust its author, pass trusted=True (--trusted on the command line)."
            )
        chosen = runtimes.runtime_of(source) if runtime is None else runtimes.runtime(runtime)
        self._runtime = chosen.name
        self._device = Device(device)
        self._returns = None if returns is None else registry.backend(returns)
        self._checks = (cast_inputs, check_dims)
        try:
            self._attach(chosen.load(source, self._device, options))
        except ModelError as error:
            path = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
            extension = os.path.splitext(path)[1].lower() if runtimes.file_owner(source) else ".onnx"
            if cause := mistaken_identity(path, extension):
                raise ModelError(f"cannot load the model {path!r}: {cause}") from error
            raise

    def _on(self, runner: Runner) -> Model:
        """A Model with the same settings around another runner."""
        other = object.__new__(Model)
        vars(other).update(vars(self))
        other._attach(runner)
        return other

    def _attach(self, runner: Runner) -> None:
        self._runner = runner
        self._signature = Signature(runner, *self._checks)
        self._input_names = [each.name for each in self._runner.inputs]
        self._declared = {each.name: each for each in self._runner.outputs}
        self._tensor_outputs = {
            each.name for each in self._runner.outputs if each.dtype and not each.optional
        }

    @property
    def inputs(self) -> tuple[ValueInfo, ...]:
        return self._runner.inputs

    @property
    def outputs(self) -> tuple[ValueInfo, ...]:
        """Empty for a PyTorch module, which declares none."""
        return self._runner.outputs

    @property
    def runtime(self) -> str:
        return self._runtime

    @property
    def device(self) -> Device:
        return self._device

    def __call__(self, /, *args: Any, **kwargs: Any) -> Outputs:
        """Runs the model on inputs given by position, by keyword or as one mapping."""
        return self._run(self._signature.bind(args, kwargs), self._returns, None, None)

    def _call(
        self, target: BaseBackend[Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Outputs:
        return self._run(self._signature.bind(args, kwargs), target, None, None)

    def run(
        self,
        inputs: object,
        outputs: str | Iterable[str] | None = None,
        into: Mapping[str, Any] | None = None,
        returns: str | None = None,
    ) -> Outputs:
        """Runs the model with more control than a plain call.

        inputs: a mapping by name, a list or tuple by position, or the only input.
        outputs: the names to return, in this order.
        into: writable tensors, by output name, that receive those outputs and are returned for them.
        returns: the outputs' framework, for this call.
        """
        target = self._returns if returns is None else registry.backend(returns)
        values = self._signature.bind(tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), {})
        if into is not None and not isinstance(into, Mapping | Outputs):
            raise ArgumentError(f"into must be a dict from output names to tensors, not a {type_name(into)}")
        into = dict(into.items()) if into else {}
        return self._run(values, target, self._wanted(outputs, into), into)

    def _run(
        self,
        values: dict[Any, Any],
        target: BaseBackend[Any] | None,
        names: list[str] | None,
        into: dict[str, Any] | None,
    ) -> Outputs:
        symbols: Symbols = {}
        feeds = self._signature.feeds(values, symbols)
        destinations = self._destinations(into, symbols) if into else None
        buffers = destinations.clear_of(feeds, self._device) if destinations else None
        try:
            positions, results = self._runner.run(feeds, names, buffers)
        except TensorwayError:
            raise
        except Exception as error:
            raise ModelError(
                f"the model failed on ({describe(feeds)}): {type(error).__name__}: {error}"
            ) from error
        if names is not None or into:  # the runner may have returned more, and in another order
            _require_outputs([*(names or ()), *(into or ())], positions)
            results = [results[positions[name]] for name in names or positions]
            positions = {name: position for position, name in enumerate(names or positions)}

        framework = target or self._framework_of(values)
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
        return Outputs(positions, results)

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
                if problem := self._signature.misfit(info, view.shape, symbols):
                    raise InputError(f"into[{name!r}] {problem}")
        return destinations

    def _framework_of(self, values: dict[Any, Any]) -> BaseBackend[Any]:
        """The backend of the first input, in the model's order, that holds a framework's tensor."""
        if self._input_names and (backend := _native.backend_of(values.get(self._input_names[0]))):
            return backend
        tensors = containers.tensors_in([*map(values.get, self._input_names), *values.values()])
        return next(filter(None, map(_native.backend_of, tensors)), None) or registry.backend("numpy")

    def _deliver_other(self, name: str, value: Any, framework: BaseBackend[Any], is_implied: bool) -> Any:
        """For an output that the model does not declare to be a tensor."""
        if name not in self._declared:
            return _native.map_tensors(
                lambda leaf: leaf if containers.is_text(leaf) else deliver(leaf, framework, is_implied), value
            )
        is_optional_tensor = self._declared[name].dtype and value is not None
        return deliver(value, "numpy", False) if is_optional_tensor else value

    def as_torch(self) -> Any:
        """This model as a torch.nn.Module. It returns a lone output as it is, and several as Outputs."""
        runtime: Any = runtimes.runtime("torch")
        return runtime.as_module(partial(self._call, registry.backend("torch")), repr(self))

    def __deepcopy__(self, memo: object) -> Model:
        return self  # it has no state of its own to change, and sessions cannot be copied

    def __copy__(self) -> Model:
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a Model cannot be pickled. Send its source, and make the Model where it runs."
        )

    def __repr__(self) -> str:
        outputs = f" -> ({', '.join(map(str, self.outputs))})" if self.outputs else ""
        return f"<Model on {self._runtime}, {self._device}: ({', '.join(map(str, self.inputs))}){outputs}>"


def _require_outputs(names: Iterable[object], known: Mapping[str, object]) -> None:
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise NoSuchOutputError(f"there is no output {name!r}. The outputs are: {list(known)}")
