"""What the runners of modules and functions share: inputs named by parameters, outputs by the result."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from inspect import Parameter
from itertools import chain
from typing import Any

from tensorway.core.copy.reasons import Reason
from tensorway.core.models.runtime import Runner, ValueInfo
from tensorway.core.types.outputs import Outputs


def _parameters(function: Any) -> list[Parameter]:
    try:
        signature = function if isinstance(function, inspect.Signature) else inspect.signature(function)
        return list(signature.parameters.values())
    except (TypeError, ValueError):  # one written in C
        return [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


class CallableRunner(Runner):
    """A runner whose model is called as a Python function is."""

    HELD = Reason("the output shares memory with an input or with the model's state", "output", asked=True)
    """Why such a runner copies an output."""

    thread_safe = True
    positional: Sequence[str]

    def __init__(self, function: object) -> None:
        """The inputs are the parameters of this callable, or of this inspect.Signature."""
        parameters = _parameters(function)
        kinds = {each.kind for each in parameters}
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.inputs = tuple(ValueInfo(each.name, optional=each.default is not each.empty) for each in named)
        self.positional = tuple(each.name for each in named if each.kind is not each.KEYWORD_ONLY)
        self.takes_any_positional = Parameter.VAR_POSITIONAL in kinds
        self.takes_any_keyword = Parameter.VAR_KEYWORD in kinds

    def arguments(self, feeds: dict[Any, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The inputs as positional and keyword arguments."""
        # PyTorch's forward hooks and jax.vmap see positional arguments only, so most go by position.
        keywords = dict(feeds)
        arguments = []
        for key in chain(self.positional, range(len(self.positional), len(feeds))):
            if key not in keywords:
                break
            arguments.append(keywords.pop(key))
        return arguments, keywords


def named_outputs(result: Any) -> dict[str, Any]:
    """A function's result as outputs: by its keys or fields, as output_0 and so on, or as "output"."""
    if isinstance(result, Mapping | Outputs):
        return {str(name): value for name, value in result.items()}
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, tuple | list):
        names = getattr(result, "_fields", None) or getattr(result, "__match_args__", ())
        return dict(zip(names or (f"output_{index}" for index in range(len(result))), result, strict=True))
    return {"output": result}
