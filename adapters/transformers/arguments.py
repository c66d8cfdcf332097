"""The many ways in which transformers' callers spell one call, and a module that is exported as one graph."""

import inspect
from collections.abc import Callable
from typing import Any

from transformers.utils import ModelOutput

from tensorway.core.errors import ModelError
from tensorway.core.exchange import nesting
from tensorway.core.models.bridging import Arguments, Forward, Workshop

_FLAGS = ("output_attentions", "output_hidden_states", "use_cache")


class Conventions:
    def __init__(self, module: Any) -> None:
        config = getattr(module, "config", None)
        self.parameters = set(inspect.signature(module.forward).parameters)
        self.defaults = {name: bool(getattr(config, name, False)) for name in _FLAGS}
        self._return_dict = getattr(config, "return_dict", True)

    def read(self, arguments: Arguments) -> tuple[Arguments, bool]:
        """The arguments that ask for more than the configuration does, and `return_dict`."""
        given = {name: value for name, value in arguments.items() if value is not None}
        if "past_key_values" in given and "cache" in self.parameters and "cache" not in given:
            given["cache"] = given.pop("past_key_values")
        for name, default in self.defaults.items():
            if given.get(name) is default:
                del given[name]
        return given, given.pop("return_dict", self._return_dict)


def agree(workshop: Workshop, module: Any, ours: Callable[[Any], Any], theirs: Callable[[Any], Any]) -> bool:
    """Whether two uses of the module both work, and give the same tensors."""
    try:
        a, b = (nesting.tensors(workshop.run(module, each)) for each in (ours, theirs))
    except ModelError:
        return False
    return a.keys() == b.keys() and all(
        a[name].shape == b[name].shape and a[name].allclose(b[name], 1e-4, 1e-4) for name in a
    )


def ignores_mask(workshop: Workshop, module: Any, example: Arguments) -> bool:
    """Whisper is passed a mask that it never reads. A module that read this one would fail on it."""
    bare = {name: value for name, value in example.items() if name != "attention_mask"}
    return agree(workshop, module, lambda it: it(**bare), lambda it: it(**bare, attention_mask=object()))


def _no_mask_means_ones(workshop: Workshop, module: Any, example: Arguments) -> bool:
    """A few models, such as XLM, find the padding themselves."""
    ids = example["input_ids"].clone()
    if (padding := getattr(getattr(module, "config", None), "pad_token_id", None)) is not None:
        ids[..., 0] = padding
    bare = {name: value for name, value in example.items() if name != "attention_mask"} | {"input_ids": ids}
    ones = ids.new_ones(ids.shape)
    return agree(workshop, module, lambda it: it(**bare), lambda it: it(**bare, attention_mask=ones))


def whole(
    name: str, module: Any, given: Arguments, axes: object, workshop: Workshop
) -> tuple[Forward, Arguments]:
    """The new `forward` of a module that is one graph, and the example that it was exported with."""
    conventions, example = Conventions(module), dict(given)
    drops_mask = fills_mask = False
    if "attention_mask" in conventions.parameters and "cache" not in given:
        if "input_ids" not in given:
            if drops_mask := ignores_mask(workshop, module, given):
                example.pop("attention_mask", None)
        # Axes that name the inputs one by one would leave a new mask fixed.
        elif axes is None or "attention_mask" in given:
            ids = given["input_ids"]
            mask = given.get("attention_mask", ids.new_ones(ids.shape))
            if fills_mask := mask.shape == ids.shape and _no_mask_means_ones(workshop, module, given):
                example["attention_mask"] = mask
    mask_dtype = example["attention_mask"].dtype if fills_mask else None
    part = workshop.export(name, module, example, axes)
    if not conventions.read({})[1]:
        return part, example  # its configuration asks for tuples, from which nothing else can be made

    def forward(arguments: Arguments) -> Any:
        given, return_dict = conventions.read(arguments)
        if drops_mask:
            given.pop("attention_mask", None)
        elif fills_mask and "attention_mask" not in given and hasattr(given.get("input_ids"), "new_ones"):
            ids = given["input_ids"]
            given["attention_mask"] = ids.new_ones(ids.shape, dtype=mask_dtype)
        result = part(given)
        return result.to_tuple() if not return_dict and isinstance(result, ModelOutput) else result

    return forward, example
