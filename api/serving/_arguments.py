"""Checks of the arguments that several parts of serving take."""

import numbers

from tensorway.core.errors import ArgumentError


def seconds(value: object, what: str) -> float:
    if not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise ArgumentError(
            f"{what} must be a number of seconds, 0 or more (math.inf for no end), not {value!r}"
        )
    return float(value)
