"""Calls PyTorch's ONNX exporter."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from tensorway.adapters.torch.stand_ins import refuse_scripts, with_forward
from tensorway.core import frameworks
from tensorway.core.errors import ExportError, gist
from tensorway.core.exchange import nesting
from tensorway.core.models.runtime import Axes
from tensorway.core.models.trace import Trace


@contextmanager
def _without_noise() -> Iterator[None]:
    """Hides what PyTorch 2.13 says on every export, and that no caller can act on."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")

    def matters(record: logging.LogRecord) -> bool:
        return "torchvision is not installed" not in record.getMessage()

    logger.addFilter(matters)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*LeafSpec.*")
            warnings.filterwarnings("ignore", r"The tensor attributes? .*_flat_weights")
            warnings.filterwarnings("ignore", r"_check_is_size will be removed")
            yield
    finally:
        logger.removeFilter(matters)


@contextmanager
def _recurrence_as_loops() -> Iterator[None]:
    """PyTorch 2.13 keeps an LSTM's or GRU's time axis dynamic only in the first step of an export.

    The second unrolls the layer to find its shapes, and so declares the example's length for all after it.
    """
    from torch.export import _patches  # which PyTorch 2.6 lacks

    def forget() -> None:  # or the kernel of an earlier export is used
        for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            operator._dispatch_cache.clear()

    try:
        with (
            _patches.register_lstm_while_loop_decomposition(),
            _patches.register_gru_while_loop_decomposition(),
        ):
            forget()
            yield
    finally:
        forget()


@contextmanager
def math_attention() -> Iterator[None]:
    """In PyTorch 2.13 fused attention has other strides once decomposed, so a view of it may fail."""
    FakeTensorMode.cache_clear()  # which holds the strides that the other kernel gave
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        FakeTensorMode.cache_clear()


def export(
    model: Any,
    arguments: list[Any],
    keywords: dict[str, Any],
    inputs: Mapping[str, tuple[Any, Axes]],
    outputs: Mapping[str, Axes],
    opset: int | None,
    path: str,
) -> Trace:
    frameworks.require("onnxscript", "exporting to ONNX", "export")
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _, axes in inputs.values())
    if isinstance(model, torch.nn.Module):
        refuse_scripts(model)
        tensors = [tensor for tensor, _ in inputs.values()]
        model, arguments, keywords = _flat(model, (arguments, keywords), tensors), tensors, {}
    elif any(shapes):
        raise ExportError("a program's dynamic axes were fixed when it was made. Leave dynamic_axes out.")
    attempt = partial(
        torch.onnx.export,
        model,
        tuple(arguments),
        kwargs=keywords,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=shapes if any(shapes) else None,
        opset_version=opset,
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    with _without_noise(), _recurrence_as_loops(), ExitStack() as cleanup:
        program, notes = _with_remedies(attempt, cleanup)
        return Trace(_save(program, inputs, outputs, opset, path), notes)


def _save(
    program: Any,
    inputs: Mapping[str, tuple[Any, Axes]],
    outputs: Mapping[str, Axes],
    opset: int | None,
    path: str,
) -> dict[str, tuple[int, int | None]]:
    """Gives the range of each named axis."""
    # PyTorch 2.13 only logs a failed conversion, and keeps its own opset.
    if opset is not None and (written := program.model.opset_imports[""]) != opset:
        raise ExportError(f"PyTorch cannot convert the model to opset {opset}. It can write opset {written}.")
    passes, graph = (
        frameworks.require("onnx_ir.passes.common", "exporting to ONNX", "export"),
        program.model.graph,
    )
    # An input that is returned, or a result that is returned twice, is one value and so far has one name.
    passes.OutputFixPass()(program.model)
    for value, name in (*zip(graph.inputs, inputs, strict=False), *zip(graph.outputs, outputs, strict=False)):
        value.name = name
    names = _name_axes(graph, inputs)
    for value, axes in zip(graph.outputs, outputs.values(), strict=False):
        for axis, name in axes.items() if value.shape is not None else ():
            value.shape[axis] = name
    # PyTorch 2.13 lets an input or output take a name, such as "sum", that a value inside already has.
    passes.NameFixPass()(program.model)
    program.save(path)
    ranges = program.exported_program.range_constraints if program.exported_program else {}
    return {
        names[str(symbol)]: (int(span.lower), int(span.upper) if span.upper < 2**31 else None)
        for symbol, span in ranges.items()
        if str(symbol) in names
    }


def _flat(
    module: torch.nn.Module, call: tuple[list[Any], dict[str, Any]], tensors: list[Any]
) -> torch.nn.Module:
    """The module from tensors to tensors, as PyTorch 2.13 takes only classes that it knows."""
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}

    def forward(inner: torch.nn.Module, *given: Any) -> tuple[Any, ...]:
        arguments, keywords = nesting.rebuilt(
            call, lambda _, leaf: given[positions[id(leaf)]] if id(leaf) in positions else leaf
        )
        return tuple(nesting.tensors(inner(*arguments, **keywords)).values())

    return with_forward(module, forward, [f"tensor_{position}" for position in range(len(tensors))])


def _with_remedies(attempt: Callable[[], Any], cleanup: ExitStack) -> tuple[Any, tuple[str, ...]]:
    """The optimized program, and a note on each failure that was got around."""
    notes: list[str] = []
    plain_attention, optimize = False, True
    while True:
        program = None
        try:
            with math_attention() if plain_attention else nullcontext():
                program = attempt()
            if optimize:
                cleanup.enter_context(_releasing_weights(program.model.graph))
                program.optimize()
            return program, tuple(notes)
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ is not None:  # the outer errors only say which step failed
                cause = cause.__cause__
            failure = f"{type(cause).__name__}: {gist(cause)}"
            if program is not None:
                optimize, remedy = False, "without its graph optimizer"
            elif "Cannot view" in failure and not plain_attention:
                plain_attention, remedy = True, "with the math kernel for attention"
            else:
                raise ExportError(
                    " ".join([f"PyTorch cannot export the model: {failure}", *notes])
                ) from error
            notes.append(f"PyTorch's exporter failed ({failure}), so it was run again {remedy}.")


@contextmanager
def _releasing_weights(graph: Any) -> Iterator[None]:
    """The optimizer's rules in onnxscript 0.7 are global, and keep the last graph that they saw."""
    # onnx_ir 1.2 remembers each value that was ever an input, as even an unused weight was.
    weights = [*graph.initializers.values(), *getattr(graph.inputs, "_ref_counter", ())]
    for node in graph.all_nodes():
        node.meta.clear()  # it leads to the traced module
    try:
        yield
    finally:
        for value in (*weights, *graph.initializers.values()):
            value.const_value = None


def _name_axes(graph: Any, inputs: Mapping[str, tuple[Any, Axes]]) -> dict[str, str]:
    """PyTorch 2.13 would keep its own symbols, such as "s77", if any argument is not a tensor."""
    names: dict[str, str] = {}
    for value in graph.inputs:
        for axis, name in inputs[value.name][1].items() if value.name in inputs else ():
            length = value.shape[axis]
            if not isinstance(length, int) and (first := names.setdefault(str(length), name)) != name:
                raise ExportError(f"the model needs {first!r} and {name!r} to be equal. Give them one name.")
    for value in (*graph.inputs, *(each for node in graph.all_nodes() for each in node.outputs)):
        if value.shape is not None:
            value.shape = shape = value.shape.copy()  # values may share one
            for axis, length in enumerate(shape):
                if isinstance(symbol := getattr(length, "value", None), str):
                    shape[axis] = names.get(symbol) or re.sub(r"\w+", lambda s: names.get(s[0], s[0]), symbol)
    return names
