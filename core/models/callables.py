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

HELD = Reason("the output shares memory with an input or with the model's state", "output", asked=True)


def parameters_of(function: Any) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # one written in C
        return [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


class CallableRunner(Runner):
    thread_safe = True
    positional: Sequence[str]

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        kinds = {each.kind for each in parameters}
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.inputs = tuple(ValueInfo(each.name, optional=each.default is not each.empty) for each in named)
        self.positional = tuple(each.name for each in named if each.kind is not each.KEYWORD_ONLY)
        self.takes_any_positional = Parameter.VAR_POSITIONAL in kinds
        self.takes_any_keyword = Parameter.VAR_KEYWORD in kinds

    def _arguments(self, feeds: dict[Any, Any]) -> tuple[list[Any], dict[str, Any]]:
        # PyTorch's forward hooks and jax.vmap see positional arguments only, so most go by position.
        keywords = dict(feeds)
        arguments = []
        for key in chain(self.positional, range(len(self.positional), len(feeds))):
            if key not in keywords:
                break
            arguments.append(keywords.pop(key))
        return arguments, keywords


def named_outputs(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping | Outputs):
        return {str(name): value for name, value in result.items()}
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, tuple | list):
        names = getattr(result, "_fields", None) or getattr(result, "__match_args__", ())
        return dict(zip(names or (f"output_{index}" for index in range(len(result))), result, strict=True))
    return {"output": result}
