"""The checks of `check_runtime`. Each raises if the runtime fails it."""

from __future__ import annotations

import gc
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from threading import Thread
from types import FrameType
from typing import Any

import numpy as np

from tensorway._model import Model
from tensorway.core import _native, frameworks
from tensorway.core.copy.tracing import no_copies
from tensorway.core.errors import ArgumentError, DeviceError, InputError, ModelError, TensorwayError
from tensorway.core.tensors.tensor import empty

Arrays = dict[str, np.ndarray[Any, Any]]
_PATIENCE = 60  # seconds


@dataclass
class Trial:
    load: Callable[..., Model]
    source: object
    cases: Sequence[tuple[Arrays, Arrays]]
    tolerance: float

    @cached_property
    def model(self) -> Model:
        return self.load(self.source)

    def inputs(self, case: int) -> Arrays:
        """New arrays, on memory that every framework can share."""
        return {name: _aligned(each) for name, each in self.cases[case][0].items()}

    def run(self, case: int, **keywords: Any) -> Any:
        return self.model.run(self.inputs(case), **keywords)

    def verify(self, outputs: Any, case: int, problem: str, names: Sequence[str] = ()) -> None:
        for name in names or self.cases[case][1]:
            found, wanted = np.asarray(outputs[name]), self.cases[case][1][name]
            is_alike = (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            _require(
                is_alike and self._agree(found, wanted),
                f"{problem}: {name!r} of case {case} is {found!r}, not {wanted!r}",
            )

    def _agree(self, found: Any, wanted: Any) -> bool:
        if wanted.dtype.kind in "biuO":
            return bool(np.array_equal(found, wanted))
        found, wanted = found.astype(np.complex128), wanted.astype(np.complex128)
        return np.allclose(found, wanted, self.tolerance, self.tolerance, equal_nan=True)


def _aligned(array: Any) -> Any:
    if array.dtype.kind in "OSUT":
        return array.copy()
    fresh = empty(array.shape, array.dtype).numpy()
    fresh[...] = array
    return fresh


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


@contextmanager
def _raises(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{what} must raise {kind.__name__}")


def _spoil(arrays: Any) -> None:
    for _, each in arrays.items():
        if isinstance(each, np.ndarray) and each.flags.writeable and each.dtype.kind not in "OSUT":
            each[...] = each == 0


def _in_thread(function: Callable[[], Any]) -> Future[Any]:
    """A daemon, so that a runtime that hangs fails the check and lets the process end."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=work, daemon=True).start()
    return future


def values(trial: Trial) -> None:
    for case in [*range(len(trial.cases)), 0]:
        outputs = trial.run(case)
        trial.verify(outputs, case, "wrong values")
        for info in trial.model.outputs:
            if info.dtype:
                view = _native.describe(outputs[info.name])[0]
                is_true = view.dtype is info.dtype and not _native.misfit(info, view.shape, {}, False)
                _require(is_true, f"it declares {info}, and gives {view.dtype}{list(view.shape)}")


def sharing(trial: Trial) -> None:
    inputs = trial.inputs(0)
    with no_copies():
        trial.verify(trial.model.run(inputs), 0, "wrong values from shared inputs")
    if not trial.model._runner.writes_inputs:
        for name, each in inputs.items():
            is_same = each.tobytes() == trial.cases[0][0][name].tobytes()
            _require(is_same, f"it wrote to the input {name!r}, and does not set writes_inputs")


def layouts(trial: Trial) -> None:
    def frozen(array: Any) -> Any:
        array.flags.writeable = False
        return array

    forms: dict[str, Callable[[Any], Any]] = {
        "read-only": frozen,
        "transposed": lambda array: array.T.copy().T,
        "reversed": lambda array: np.flip(np.flip(array).copy()) if array.ndim else array,
        "gapped": lambda array: np.stack([array, array], -1)[..., 0],
    }
    for label, form in forms.items():
        inputs = {name: form(each) for name, each in trial.inputs(0).items()}
        trial.verify(trial.model.run(inputs), 0, f"wrong values from {label} inputs")


def ownership(trial: Trial) -> None:
    model, kept = trial.load(trial.source), []
    for case in [*range(len(trial.cases))] * 2:
        inputs = trial.inputs(case)
        kept.append((case, model.run(inputs)))
        _spoil(inputs)
        trial.verify(kept[-1][1], case, "an output changed with the inputs' memory (see reuses_outputs)")
    for case, outputs in kept:
        trial.verify(outputs, case, "a later call overwrote an output (see reuses_outputs)")
    _spoil(model.run(trial.inputs(0)))
    last = model.run(trial.inputs(0))
    trial.verify(last, 0, "writing to an output changed the model")
    del model
    gc.collect()
    trial.run(1)
    trial.verify(last, 0, "an output did not outlive the model")


def selection(trial: Trial) -> None:
    for name, wanted in trial.cases[0][1].items():
        trial.verify(trial.run(0, outputs=[name]), 0, "wrong values with outputs=", [name])
        if wanted.dtype.kind in "OSUT":
            continue
        buffer = _aligned(np.zeros_like(wanted))
        trial.run(0, into={name: buffer})
        trial.run(1)
        trial.verify({name: buffer}, 0, "wrong values in a buffer of into=, after the next call", [name])
        large = _aligned(np.zeros([length + 1 for length in wanted.shape] or [2], wanted.dtype))
        with _raises(TensorwayError, "a buffer of the wrong shape"):
            trial.run(0, into={name: large})
        _require(not large.any(), f"it wrote {name!r} into a buffer of the wrong shape")


def threads(trial: Trial) -> None:
    ours = frameworks.packages_of(trial.model._runner) - {"builtins", "abc", "typing"}

    def give_way(frame: FrameType, *_: object) -> Any:
        """Other threads get to run between any two lines of the runner."""
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ours:
            return None
        time.sleep(1e-5)
        return give_way

    def work(first: int) -> None:
        sys.settrace(give_way)
        for turn in range(8):
            case = (first + turn) % len(trial.cases)
            outputs = trial.run(case)
            sys.settrace(None)
            trial.verify(outputs, case, "wrong values beside other threads (see thread_safe)")
            sys.settrace(give_way)

    trial.run(0)
    for future in [_in_thread(partial(work, first)) for first in range(4)]:
        future.result(_PATIENCE)


def interrupts(trial: Trial) -> None:
    """Ctrl-C on entry to each function of tensorway or of the runner's package, one call at a time."""
    ours = frameworks.packages_of(trial.model._runner) - {"builtins", "abc", "typing"}
    trial.run(0)
    for moment in itertools.count():
        entered, inputs = itertools.count(), trial.inputs(moment % 2)

        def interrupt(frame: FrameType, *_: object, moment: int = moment, entered: Any = entered) -> None:
            is_ours = str(frame.f_globals.get("__name__")).partition(".")[0] in ours
            is_generator = frame.f_code.co_flags & 0x20  # one that is being closed would only print the error
            if is_ours and not is_generator and next(entered) == moment:
                raise KeyboardInterrupt

        before, returned = sys.gettrace(), False
        with suppress(KeyboardInterrupt):
            try:
                sys.settrace(interrupt)
                trial.model.run(inputs)
                returned = True
            finally:
                sys.settrace(before)
        if next(entered) <= moment:
            return
        _require(not returned, "it swallowed a KeyboardInterrupt")
        case = (moment + 1) % 2
        later = _in_thread(partial(trial.run, case))
        try:
            trial.verify(later.result(_PATIENCE), case, "wrong values after an interrupt")
        except TimeoutError:
            raise AssertionError("a call hangs after an interrupt") from None


def timeouts(trial: Trial) -> None:
    if trial.model._runner.cancels:
        trial.verify(trial.run(0, timeout=_PATIENCE), 0, "wrong values with a timeout")
        with suppress(TimeoutError):
            trial.verify(trial.run(1, timeout=1e-6), 1, "wrong values from a late call")
        trial.verify(trial.run(0), 0, "wrong values after a timeout")


def errors(trial: Trial) -> None:
    with _raises(InputError, "a call without inputs"):
        trial.model.run({})
    with suppress(TensorwayError):  # a model may take these
        trial.model.run(
            {name: np.ones((3, 1, 5, 1, 7), each.dtype) for name, each in trial.inputs(0).items()}
        )
    trial.verify(trial.run(0), 0, "wrong values after a failed call")
    with _raises(DeviceError, "loading for a device that does not exist"):
        trial.load(trial.source, device="hexagon:63")
    with _raises(ArgumentError, "loading with an unknown option"):
        trial.load(trial.source, options={"no such option": 1})
    with _raises(TensorwayError, "loading what is no model"):
        trial.load(object())
    if isinstance(trial.source, str | os.PathLike) and (path := Path(trial.source)).is_file():
        with tempfile.TemporaryDirectory() as folder:
            other = Path(folder, path.name)
            with _raises(FileNotFoundError, "loading a missing file"):
                trial.load(other)
            other.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
            with _raises(ModelError, "loading half a file"):
                trial.load(other)


CHECKS: dict[str, Callable[[Trial], None]] = {
    each.__name__: each
    for each in (values, sharing, layouts, ownership, selection, threads, interrupts, timeouts, errors)
}
