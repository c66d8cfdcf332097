"""export_onnx: an export that gets its name only if it gives the module's results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tensorway._compare import Report, calls, describe
from tensorway._compare.difference import Tolerance
from tensorway._export.axes import Dimensions, DynamicAxes
from tensorway._export.check import Check
from tensorway._export.example import Example, model_of
from tensorway._export.files import kept_if_rejected, write
from tensorway._files.atomic import check_writable, staged
from tensorway._files.contents import PathLike, as_path
from tensorway.core.errors import ArgumentError, type_name
from tensorway.core.models import runtimes


def export_onnx(
    module: object,
    example_inputs: object,
    path: PathLike,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    other_examples: Sequence[object] = (),
    check: bool = True,
    check_lengths: Mapping[str, Iterable[int]] | None = None,
    opset: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Exports a PyTorch module or program, and writes the file only if ONNX Runtime gives the same results.

    example_inputs: a mapping by name, a list or tuple by position, or the only input.
    input_names, output_names: one for each tensor. By default they are the names that Model uses.
    dynamic_axes: {"ids": {0: "batch", 1: "seq"}, "mask": {0: "batch", 1: "past+seq"}}, or {0: "batch"} for
        every input that has the axis. A key is an input, an output or the prefix of nested ones, and its
        value may be a list of axes.
    other_examples: a list of further example_inputs. Each is checked, and an axis that differs is dynamic.
    check: False writes the file without running it.
    check_lengths: the lengths at which to check a dynamic dimension; by default one above and one below.
    rtol, atol: as in `compare`.

    It returns the comparison on the example. A failed check raises an ExportError that has it as `.report`,
    and leaves the export beside the path, as NAME.rejected.onnx.
    """
    file, tolerance = as_path(path), Tolerance(rtol, atol)
    if file.suffix.lower() != ".onnx":
        raise ArgumentError(f"an ONNX model's path ends in .onnx, and {str(file)!r} does not")
    check_writable(file)
    lengths = {
        symbol: list(each) if isinstance(each, Iterable) else [each]
        for symbol, each in (check_lengths or {}).items()
    }
    if not all(type(length) is int and length > 0 for each in lengths.values() for length in each):
        raise ArgumentError(f"check_lengths holds positive integers, not {check_lengths!r}")
    if not isinstance(other_examples, list | tuple):
        raise ArgumentError(f"other_examples must be a list of examples, not a {type_name(other_examples)}")
    if check:
        runtimes.runtime("ort")  # if it is missing, say so before the export takes its time
    elif lengths or rtol is not None or atol is not None:
        raise ArgumentError("check_lengths, rtol and atol are for the check, which check=False leaves out")

    model = model_of(module, example_inputs)
    example = Example(model, calls.bind(model, example_inputs), input_names, output_names)
    others = [example.like(calls.bind(model, each)) for each in other_examples]
    dimensions = Dimensions(example, dynamic_axes, others)
    with staged(file, alone=False) as temporary:
        trace = write(example, dimensions, opset, temporary)
        report = Report({}, notes=("The export was not checked.",))
        if check:
            with kept_if_rejected(temporary, file):
                report = Check(example, dimensions, str(temporary), tolerance).run(trace, lengths, others)
    return replace(report, notes=trace.notes + report.notes, reference=describe(module), candidate=str(file))
