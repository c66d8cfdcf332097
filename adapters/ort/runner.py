"""Runs an InferenceSession: through `run` where that is faithful, and an IOBinding where it is not."""

from collections.abc import Sequence
from threading import Timer
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import InferenceSession, OrtValue, SessionOptions, SparseTensor

import tensorway as tw
from tensorway import Device, DType, ModelError, Runner, RunOptions, UnsupportedError, ValueInfo
from tensorway.adapters.ort.backend import BACKEND, detached
from tensorway.plugins import NUMPY_DTYPES

# ONNX Runtime 1.32 takes a fifth of a tiny call to read None in its place.
_DEFAULTS = onnxruntime.RunOptions()
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def _inner(type_string: str, wrapper: str) -> str:
    """ "T" for "wrapper(T)"; anything else unchanged."""
    return type_string[len(wrapper) + 1 : -1] if type_string.startswith(f"{wrapper}(") else type_string


def _dtype(type_string: str) -> DType | None:
    try:
        return tw.dtype(type_string)
    except UnsupportedError:
        return None


def _describe(argument: Any, optional: bool = False) -> ValueInfo:
    inner = _inner(argument.type, "optional")
    shape = None
    if inner.startswith("tensor("):
        shape = tuple(argument.shape)
    return ValueInfo(argument.name, _dtype(inner), shape, argument.type, optional or inner != argument.type)


def _is_on_device(value: object) -> bool:
    return isinstance(value, OrtValue) and value.is_tensor() and value.device_name() != "cpu"


class SessionRunner(Runner):
    backend = BACKEND
    thread_safe = cancels = True
    takes_as_arrays = NUMPY_DTYPES  # which `run` takes faster than an OrtValue
    takes_host_inputs = True  # it wants some inputs, such as shapes, on the host

    def __init__(self, session: Any, device: Device) -> None:
        self._session = session
        self.device = device
        self._is_on_host = device.on_host
        # The Python `run` repeats our checks, and falls back to the CPU when a provider fails.
        self._direct = type(session) is InferenceSession and "run" not in vars(session)
        self.inputs = tuple(map(_describe, session.get_inputs()))
        self.outputs = tuple(map(_describe, session.get_outputs()))
        self.keyword_inputs = tuple(_describe(each, True) for each in session.get_overridable_initializers())
        self._inputs = {each.name: each for each in (*self.inputs, *self.keyword_inputs)}
        self._outputs = {each.name: each for each in self.outputs}
        self._names = list(self._outputs)
        # `run` in 1.32 fails on these dtypes, or returns them as uint8.
        self._exotic = {each.name for each in self.outputs if each.dtype and each.dtype not in NUMPY_DTYPES}
        self.reuses_outputs = self._echoed = {
            each.name for each in self.outputs if each.dtype and each.name in self._inputs
        }
        self._is_plain = self._direct and self._is_on_host and not self._exotic and not self._echoed

    def prepare(self, info: ValueInfo, value: object, cast: bool) -> Any:
        if isinstance(value, SparseTensor):
            return OrtValue.ort_value_from_sparse_tensor(value)
        return value

    def run(self, inputs: dict[Any, Any], options: RunOptions) -> list[Any] | dict[str, Any]:
        if self._is_plain and not (options.outputs or options.into or options.timeout):
            values: list[Any] = self._session._sess.run(self._names, inputs, _DEFAULTS)
            return values
        names = options.outputs or self._names
        if options.timeout is None:
            values = self._values(inputs, names, options, _DEFAULTS)
        else:
            values = self._values_in_time(inputs, names, options, options.timeout)
        # An IOBinding, and `run` in 1.22, return the input's own memory without keeping it alive.
        echoes = {name: inputs[name] for name in self._echoed if name in inputs and name in names}
        return dict(zip(names, values, strict=True)) | echoes

    def _values_in_time(
        self, feeds: dict[Any, Any], names: Sequence[str], options: RunOptions, timeout: float
    ) -> list[Any]:
        settings = onnxruntime.RunOptions()
        timer = Timer(timeout, setattr, (settings, "terminate", True))  # which is read between operators
        timer.daemon = True
        try:
            timer.start()
            return self._values(feeds, names, options, settings)
        except Exception as error:
            if settings.terminate and "terminate flag" in str(error):
                raise TimeoutError from error
            raise
        finally:
            timer.cancel()

    def _values(
        self, feeds: dict[Any, Any], names: Sequence[str], options: RunOptions, settings: Any
    ) -> list[Any]:
        exotic = self._exotic and not self._exotic.isdisjoint(names)
        stays = not self._is_on_host and any(map(_is_on_device, feeds.values()))
        if (options.into or exotic or stays) and self._can_bind(feeds):
            return self._run_bound(feeds, names, options, stays, settings)
        if exotic:
            return self._run_unbound(feeds, names, settings)
        values: list[Any] = (self._session._sess if self._direct else self._session).run(
            names, feeds, settings
        )
        return values

    def onnx_source(self) -> str | bytes | None:
        source: str | bytes | None = self._session._model_path or self._session._model_bytes
        return source

    def with_graph(self, model: bytes, data_folder: str | None) -> Runner:
        options = given = self._session.get_session_options()
        if data_folder is not None or given.optimized_model_filepath:
            # The options are the caller's, and cannot be copied whole.
            options = SessionOptions()
            for name in ("graph_optimization_level", "execution_mode", "intra_op_num_threads"):
                setattr(options, name, getattr(given, name))
            if data_folder is not None:
                options.add_session_config_entry(_DATA_FOLDER, data_folder)
        settings = self._session.get_provider_options()
        providers = [(name, settings.get(name, {})) for name in self._session.get_providers()]
        try:
            return SessionRunner(InferenceSession(model, options, providers, enable_fallback=0), self.device)
        except Exception as error:
            raise ModelError(f"cannot load the model with its layers as outputs: {error}") from error

    def _can_bind(self, feeds: dict[str, Any]) -> bool:
        """Python has no way to bind strings, sequences or maps."""
        return all(self._inputs[name].dtype or isinstance(value, OrtValue) for name, value in feeds.items())

    def _run_bound(
        self,
        feeds: dict[str, Any],
        names: Sequence[str],
        options: RunOptions,
        stays: bool,
        settings: Any,
    ) -> list[Any]:
        """With `stays`, tensors are returned on the device. The run ends by waiting for its own stream."""
        # A fresh binding for each call: a reused one overwrites the results of the call before.
        binding = self._session.io_binding()
        inputs = {
            n: tw.convert(v, "ort", will_not_write=True) if isinstance(v, np.ndarray) else v
            for n, v in feeds.items()
        }
        targets = options.into_as(BACKEND)
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        for name in names:
            if name in targets:
                binding.bind_ortvalue_output(name, targets[name])
            elif stays and self._outputs[name].dtype:
                binding.bind_output(name, self.device.kind, self.device.index)
            else:
                binding.bind_output(name)
        self._session.run_with_iobinding(binding, *() if settings is _DEFAULTS else [settings])
        results = binding.get_outputs_as_ortvaluevector()
        return [self._result(name, OrtValue(detached(results[at]))) for at, name in enumerate(names)]

    def _result(self, name: str, value: Any) -> Any:
        if not value.has_value():
            return None
        if self._outputs[name].dtype:
            return value
        if value.is_tensor():  # of strings, which copy_outputs_to_cpu corrupts in 1.32
            return value.numpy()
        if value.is_sparse_tensor():
            return value.as_sparse_tensor()
        # Only a binding turns a sequence or a map into the Python value that `run` would give.
        reader = self._session.io_binding()
        reader.bind_ortvalue_output(name, value)
        return reader.copy_outputs_to_cpu()[0]

    def _run_unbound(self, feeds: dict[str, Any], names: Sequence[str], settings: Any) -> list[Any]:
        exotic = {name: self._outputs[name].dtype for name in names if name in self._exotic}
        for name, dtype in exotic.items():
            if dtype is not tw.float8_e4m3fn:
                raise UnsupportedError(
                    f"ONNX Runtime cannot return the {dtype} output {name!r} from a call that takes strings, "
                    "sequences or maps. Cast it in the model, or leave it out with outputs=."
                )
        values = self._session.run(names, feeds, settings)
        return [
            value.view(tw.float8_e4m3fn.numpy) if name in exotic and value is not None else value
            for name, value in zip(names, values, strict=True)
        ]
