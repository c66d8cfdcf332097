"""Calls PyTorch's ONNX exporter."""

import copy
import inspect
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch

from tensorway.core import frameworks
from tensorway.core.errors import ExportError, gist
from tensorway.core.models.runtime import Axes, Bounds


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
            yield
    finally:
        logger.removeFilter(matters)


def export(
    model: Any,
    arguments: list[Any],
    keywords: dict[str, Any],
    inputs: Mapping[str, tuple[Any, Axes]],
    outputs: Sequence[str],
    opset: int | None,
    path: str,
) -> Bounds:
    frameworks.require("onnxscript", "exporting to ONNX", "export")
    if isinstance(model, torch.nn.Module):
        model = _with_keywords_named(model, keywords)
    try:
        with _without_noise():
            program = torch.onnx.export(
                model,
                tuple(arguments),
                kwargs=keywords,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=_dynamic_shapes(model, arguments, keywords, inputs),
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:  # the outer errors only say which step failed
            cause = cause.__cause__
        raise ExportError(
            f"PyTorch cannot export the model: {type(cause).__name__}: {gist(cause)}"
        ) from error
    assert program is not None
    # PyTorch 2.13 only logs a failed conversion, and keeps its own opset.
    if opset is not None and (written := program.model.opset_imports[""]) != opset:
        raise ExportError(f"PyTorch cannot convert the model to opset {opset}. It can write opset {written}.")
    names = _name_axes(program.model.graph, inputs)
    # PyTorch 2.13 lets an input or output take a name, such as "sum", that a value inside already has.
    frameworks.require("onnx_ir.passes.common", "exporting to ONNX", "export").NameFixPass()(program.model)
    program.save(path)
    ranges = program.exported_program.range_constraints if program.exported_program else {}
    return {
        names[str(symbol)]: (int(span.lower), int(span.upper) if span.upper < 2**31 else None)
        for symbol, span in ranges.items()
        if str(symbol) in names
    }


def _with_keywords_named(module: torch.nn.Module, keywords: dict[str, Any]) -> torch.nn.Module:
    """PyTorch 2.13 fails on dynamic axes if an argument lands in **kwargs, so a stand-in declares each."""
    signature = inspect.signature(module.forward)
    named = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    extra = [name for name in keywords if name not in {each.name for each in named}]
    if not extra:
        return module
    stand_in = copy.copy(module)
    forward: Any = partial(vars(module).get("forward") or MethodType(type(module).forward, stand_in))
    declared = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in extra)
    forward.__signature__ = signature.replace(parameters=[*named, *declared])
    stand_in.forward = forward
    return stand_in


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


def _dynamic_shapes(
    model: Any, arguments: list[Any], keywords: dict[str, Any], inputs: Mapping[str, tuple[Any, Axes]]
) -> Any:
    if not any(axes for _, axes in inputs.values()):
        return None
    if not isinstance(model, torch.nn.Module):
        raise ValueError("a program's dynamic axes were fixed when it was made. Leave dynamic_axes out.")
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor, axes in inputs.values():
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    return shapes.dynamic_shapes(model, tuple(arguments), keywords)
