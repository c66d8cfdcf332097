"""Model: one way to call a model, whatever runs it and whatever framework the caller uses."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from tensorway._files.identify import mistaken_identity
from tensorway._inputs import Signature, describe
from tensorway._into import Destinations
from tensorway.core import borrowing, containers, handoff, registry
from tensorway.core.backend import BaseBackend
from tensorway.core.device import CPU, Device, DeviceLike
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
from tensorway.core.outputs import Outputs
from tensorway.core.runtime import Runner, ValueInfo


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
        is_program = registry.program_owner(source) is not None
        if is_program and trusted is not True:
            raise ModelError(
                f"{str(source)!r} was not opened, as loading such a program can run code from it. "
                "If you trust its author, pass trusted=True (--trusted on the command line)."
            )
        chosen = registry.runtime_of(source) if runtime is None else registry.runtime(runtime)
        self._runtime = chosen.name
        self._device = Device(device)
        self._returns = None if returns is None else registry.backend(returns)
        self._checks = (cast_inputs, check_dims)
        try:
            self._attach(chosen.load(source, self._device, options))
        except ModelError as error:
            path = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
            extension = os.path.splitext(path)[1].lower() if registry.file_owner(source) else ".onnx"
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
        return self._call(self._returns, args, kwargs)

    def _call(
        self, target: BaseBackend[Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Outputs:
        values = self._signature.bind(args, kwargs)
        feeds, _ = self._signature.feeds(values)
        positions, results = self._execute(feeds, None, None)
        return self._deliver(positions, results, target or self._framework_of(values), target is None)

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
            raise ArgumentError(f"into is a dict from output names to tensors, not a {type_name(into)}")
        into = dict(into.items()) if into else {}
        names = self._wanted(outputs, into)
        feeds, shapes = self._signature.feeds(values)
        destinations = Destinations(into)
        self._check_destinations(destinations, shapes)

        positions, results = self._execute(
            feeds, names, destinations.clear_of(feeds, self._device) if into else None
        )
        _require_outputs([*(names or ()), *into], positions)
        by_name = {name: results[positions[name]] for name in names or positions}
        others = Outputs.from_items({name: value for name, value in by_name.items() if name not in into})
        delivered = self._deliver(
            others._positions, others._values, target or self._framework_of(values), target is None
        )
        destinations.fill(by_name)
        return Outputs.from_items(by_name | dict(delivered.items()) | into)

    def _wanted(self, outputs: str | Iterable[str] | None, into: dict[str, Any]) -> list[str] | None:
        names = None
        if outputs is not None:
            if not isinstance(outputs, Iterable):
                raise ArgumentError(f"outputs is a list of names, not a {type_name(outputs)}")
            names = [outputs] if isinstance(outputs, str) else list(outputs)
            if not names and not into:
                raise ArgumentError("outputs is empty. Pass None to get all of them.")
        if self._declared:
            _require_outputs([*(names or ()), *into], self._declared)
        return None if names is None else list(dict.fromkeys([*names, *into]))

    def _check_destinations(self, destinations: Destinations, shapes: dict[str, tuple[int, ...]]) -> None:
        for name, view in destinations.views.items():
            if info := self._declared.get(name):
                if info.dtype is not view.dtype:
                    raise InputError(f"into[{name!r}] is {view.dtype}, but the output is {info}")
                if problem := self._signature.misfit(info, view.shape, self._signature.symbols(shapes)):
                    raise InputError(f"into[{name!r}] {problem}")

    def _execute(
        self, feeds: dict[Any, Any], names: Sequence[str] | None, into: Any
    ) -> tuple[Mapping[str, int], list[Any]]:
        try:
            return self._runner.run(feeds, names, into)
        except TensorwayError:
            raise
        except Exception as error:
            raise ModelError(
                f"the model failed on ({describe(feeds)}): {type(error).__name__}: {error}"
            ) from error

    def _framework_of(self, values: dict[Any, Any]) -> BaseBackend[Any]:
        """The backend of the first input, in the model's order, that holds a framework's tensor."""
        if self._input_names and (backend := registry.backend_of(values.get(self._input_names[0]))):
            return backend
        tensors = containers.tensors_in([*map(values.get, self._input_names), *values.values()])
        return next(filter(None, map(registry.backend_of, tensors)), None) or registry.backend("numpy")

    def _deliver(
        self, positions: Mapping[str, int], results: list[Any], target: BaseBackend[Any], is_implied: bool
    ) -> Outputs:
        share = target.exporter.share if target.exporter else None
        for name, position in positions.items():
            value = results[position]
            try:
                if name in self._tensor_outputs:
                    shared = share(value, False) if share else None
                    results[position] = _in_framework(target, is_implied, value) if shared is None else shared
                elif name not in self._declared:
                    results[position] = containers.map_tensors(
                        partial(_in_framework, target, is_implied), value
                    )
                elif self._declared[name].dtype and value is not None:  # an optional tensor
                    results[position] = _in_framework(registry.backend("numpy"), False, value)
            except TensorwayError as error:
                raise located(
                    error, f"output {name!r} (returns= picks another framework)"
                ) from error.__cause__
        return Outputs(positions, results)

    def as_torch(self) -> Any:
        """This model as a torch.nn.Module. It returns a lone output as it is, and several as Outputs."""
        runtime: Any = registry.runtime("torch")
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


def _in_framework(target: BaseBackend[Any], is_implied: bool, leaf: object) -> object:
    """An output stays where it is, unless the caller's framework holds nothing there."""
    if containers.is_text(leaf):
        return leaf
    if target.exporter and (shared := target.exporter.share(leaf, False)) is not None:
        return shared
    source = borrowing.describe(leaf)
    here = source.view.device
    if is_implied:
        target = handoff.implied(target, source.view.dtype, source.view.shape)
    return handoff.hand_off(source, target, device=None if here.on_host or target.reaches(here) else CPU)


def _require_outputs(names: Iterable[object], known: Mapping[str, object]) -> None:
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise NoSuchOutputError(f"there is no output {name!r}. The outputs are: {list(known)}")
