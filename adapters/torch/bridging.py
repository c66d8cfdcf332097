"""What `bridge` and `tensorway convert` need of PyTorch, besides running and exporting a model."""

from typing import Any

from tensorway.adapters.torch.exported import load_program
from tensorway.adapters.torch.exporting import math_attention
from tensorway.adapters.torch.observing import Lookups, restored, same_values, settings
from tensorway.adapters.torch.stand_ins import Caller, refuse_scripts, with_forward, without_weights

__all__ = [
    "Caller",
    "Lookups",
    "math_attention",
    "program_and_example",
    "refuse_scripts",
    "restored",
    "same_values",
    "settings",
    "with_forward",
    "without_weights",
]


def program_and_example(path: str) -> tuple[Any, list[Any] | None]:
    """The program in a trusted file, and the inputs that it was saved with, by position."""
    program = load_program(path)
    if program.example_inputs is None:
        return program, None
    arguments, keywords = program.example_inputs
    return program, [*arguments, *keywords.values()]
