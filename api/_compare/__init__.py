"""compare: do two models, or two sets of tensors, agree, and if not, where do they part?"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from tensorway._compare import calls, halves
from tensorway._compare.difference import Array, Difference, Tolerance, absent, as_array, measure
from tensorway._compare.layers import compare_layers
from tensorway._compare.report import Report
from tensorway._compare.sides import Side
from tensorway._files import formats
from tensorway._files.contents import Contents, as_path
from tensorway._model import Model
from tensorway._names import some
from tensorway.core import _native
from tensorway.core.errors import (
    ArgumentError,
    DeviceError,
    NoSuchOutputError,
    TensorwayError,
    located,
    type_name,
)
from tensorway.core.models import runtimes

__all__ = ["Report", "compare"]

Values = Mapping[str, Callable[[], Array]]
"""Each is read when its turn comes, so that two large files are never in memory whole."""


def compare(
    reference: object,
    candidate: object,
    inputs: object = None,
    rtol: float | None = None,
    atol: float | None = None,
    layers: bool = False,
    *,
    outputs: str | Iterable[str] | None = None,
    check_dtype: bool = True,
) -> Report:
    """Compares two models on the same inputs, or two sets of tensors.

    reference, candidate: Models or their sources; or dicts of tensors, tensors, or tensor files.
    inputs: a mapping by name, a list or tuple by position, or the only input. Seeded random ones by default.
    rtol, atol: an element passes within atol + rtol * |reference|. The defaults depend on the dtype.
    layers: also compare every layer, and name the first that diverges. A quantized model's layers are
        ranked by the error that each causes at the output.
    outputs: compare only these, by the reference's names.
    check_dtype: False lets two dtypes differ. The coarser one's tolerance applies either way.
    """
    tolerance = Tolerance(rtol, atol, check_dtype)
    if outputs is not None and not isinstance(outputs, Iterable):
        raise ArgumentError(f"outputs must be a list of names, not a {type_name(outputs)}")
    wanted = None if outputs is None else [outputs] if isinstance(outputs, str) else list(outputs)
    if holds_tensors(reference) != holds_tensors(candidate):
        raise ArgumentError(
            f"cannot compare {describe(reference)} with {describe(candidate)}: pass two models, or two sets "
            "of tensors. To check a model against stored results, run it and compare its outputs."
        )
    if not holds_tensors(reference):
        report = _compare_models(reference, candidate, inputs, tolerance, layers, wanted)
    elif inputs is not None or layers:
        raise ArgumentError("inputs and layers are for comparing models, and these are tensors")
    else:
        report = _compare_tensors(reference, candidate, tolerance, wanted)
    return replace(report, reference=describe(reference), candidate=describe(candidate))


def all_nan(report: Report) -> list[str]:
    """The outputs in which no number was compared."""
    return [
        name
        for name, each in report.outputs.items()
        if 0 < each.shared_nans == prod(each.reference_shape or ())
    ]


def holds_tensors(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        path = as_path(source)
        return path.is_dir() or formats.format_of(path) not in (None, formats.ONNX)
    if isinstance(source, memoryview) or runtimes.object_owner(source):  # a JAX model may be a container
        return False
    return isinstance(source, Contents) or _native.is_container(source) or _native.is_tensor(source)


def describe(source: object) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    return repr(source) if isinstance(source, Model) else f"a {type_name(source)}"


def as_model(source: Any) -> Model:
    """A module whose weights are on a GPU runs there."""
    if isinstance(source, Model):
        return source
    try:
        return Model(source)
    except DeviceError:
        weights = getattr(source, "parameters", None)
        first = next(iter(weights()), None) if callable(weights) else None
        if first is None or getattr(first, "is_meta", False):
            raise
        return Model(source, device=_native.describe(first)[0].device)


def _at_hand(arrays: Mapping[str, Array]) -> Values:
    return {name: array.view for name, array in arrays.items()}


def _stored(source: object, notes: list[str]) -> tuple[Values, bool]:
    """The tensors, and whether they are one without a name of its own."""
    if isinstance(source, str | os.PathLike):
        source = formats.read(as_path(source))
    if not isinstance(source, Contents):
        return _at_hand(calls.arrays(source, notes)), not _native.is_container(source)
    if source.left_out:
        kind = "readable as tensors" if source.skipped else "tensors"
        notes.append(f"Not {kind}, and so not compared: {source.described(source.left_out)}.")
    entries = source.entries
    return {
        name: partial(lambda n: as_array(n, entries[n].read()), name) for name in entries
    }, source.anonymous


def _compare_tensors(
    reference: object, candidate: object, tolerance: Tolerance, wanted: list[str] | None
) -> Report:
    notes: list[str] = []
    (ours, lone), (theirs, other_lone) = _stored(reference, notes), _stored(candidate, notes)
    pairs = {name: name for name in ours if name in theirs}
    if (lone or other_lone) and len(ours) == len(theirs) == 1:
        pairs = dict(zip(ours, theirs, strict=True))
    return Report(_differences(ours, theirs, pairs, tolerance, wanted), notes=tuple(dict.fromkeys(notes)))


def _differences(
    ours: Values, theirs: Values, pairs: Mapping[str, str], tolerance: Tolerance, wanted: list[str] | None
) -> dict[str, Difference]:
    if unknown := [name for name in wanted or () if name not in ours]:
        raise NoSuchOutputError(f"the reference has no output {some(unknown)}. It has: {some(ours, 20)}")
    found = {}
    for name in ours if wanted is None else wanted:
        if name in pairs:
            found[name] = measure(name, ours[name](), theirs[pairs[name]](), tolerance)
        else:
            found[name] = absent(name, ours[name](), None)
    if wanted is None:
        paired = set(pairs.values())
        found |= {name: absent(name, None, read()) for name, read in theirs.items() if name not in paired}
    if not found:
        raise ArgumentError("there are no tensors to compare")
    return found


def _compare_models(
    reference: object,
    candidate: object,
    inputs: object,
    tolerance: Tolerance,
    layers: bool,
    wanted: list[str] | None,
) -> Report:
    notes: list[str] = []
    models = [as_model(reference), as_model(candidate)]
    if inputs is None:
        inputs = calls.random_inputs(next(filter(calls.is_declared, models), models[0]))
        notes.append("The inputs were random, with seed 0.")
    sides = list(map(Side, models, calls.share_inputs(models, inputs, notes)))
    results = []
    for at, side in enumerate(sides):
        with _blamed(at):
            declared = [each.name for each in models[1 - at].outputs]
            results.append(calls.arrays(calls.call(side.model, side.inputs), notes, declared))
    ours, theirs = results

    pairs = {name: name for name in ours if name in theirs}
    left, right = ([name for name in side if name not in pairs] for side in (ours, theirs))
    if len(left) == len(right):
        pairs |= dict(zip(left, right, strict=True))
        if len(left) > 1 or (left and len(pairs) > 1):
            notes.append(
                f"Outputs were paired by position: {', '.join(f'{a} with {pairs[a]}' for a in left)}."
            )
    report = Report(_differences(_at_hand(ours), _at_hand(theirs), pairs, tolerance, wanted))
    if blank := all_nan(report):
        notes.append(f"Nothing but NaN on both sides, which proves nothing: {some(blank)}. Try other inputs.")
    if tolerance.rtol is None and tolerance.atol is None:
        failed = (
            name for name, each in report.outputs.items() if {"values", "nan", "inf"} & {*each.problems}
        )
        notes += halves.explain(sides, results, {name: (ours[name], theirs[pairs[name]]) for name in failed})

    if layers:
        for at, source in enumerate((reference, candidate)):
            if not isinstance(source, str | os.PathLike):  # a path was loaded just now
                with _blamed(at):
                    notes += sides[at].check_file(results[at], tolerance)
        compared = {name: pairs[name] for name in report.outputs if name in pairs}
        found, unmatched = compare_layers(sides[0], sides[1], tolerance, compared, notes)
        report = replace(report, layers=tuple(found), unmatched=unmatched)
        notes += _unlike_the_real_run(report, compared)
        if not found:
            notes.append("No layer could be matched, so only the outputs were compared.")
        elif not report.ok and not report.first_divergence:
            notes.append(
                "No matched layer diverges: the outputs part after the last of them, in a layer that was not "
                "matched, or in an optimization that the runtime skips while layers are read."
            )
    return replace(report, notes=tuple(dict.fromkeys(notes)))


def _unlike_the_real_run(report: Report, pairs: Mapping[str, str]) -> Iterator[str]:
    """A runtime may choose other kernels for a quantized model while its layers are read."""
    errors = {each.onnx_name: each.error for each in report.layers if each.effect is not None}
    for name, other in pairs.items():
        real, read = report.outputs[name], errors.get(name, errors.get(other))
        if not real.ok and real.error and read is not None and not 0.5 < read / real.error < 2:
            yield (
                f"The error of {name!r} is {real.error:.1e}, but {read:.1e} while layers are read. The "
                "ranking leaves out what the runtime's own optimizations do."
            )


@contextmanager
def _blamed(side: int) -> Iterator[None]:
    try:
        yield
    except TensorwayError as error:
        raise located(error, f"the {halves.ROLES[side]}") from error.__cause__
