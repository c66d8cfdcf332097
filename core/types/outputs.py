"""What a model call returns."""

from __future__ import annotations

from collections.abc import Iterator, KeysView, Mapping
from typing import Any

from tensorway.core import pickling
from tensorway.core.errors import NoSuchOutputError


class Outputs:
    """A model's results: `out["logits"]`, `out.logits`, `out[0]`, `out.items()` or `a, b = out`.

    Iterating gives the values, as with a named tuple. `dict(out)` gives them by name.
    """

    __slots__ = ("_positions", "_values")

    def __init__(self, positions: Mapping[str, int], values: list[Any]) -> None:
        self._positions = positions
        self._values = values

    @classmethod
    def from_items(cls, items: Mapping[str, Any]) -> Outputs:
        return cls({name: position for position, name in enumerate(items)}, list(items.values()))

    def __getitem__(self, key: str | int | slice) -> Any:
        try:
            return self._values[self._positions[key] if isinstance(key, str) else key]
        except (LookupError, TypeError):
            raise NoSuchOutputError(
                f"there is no output {key!r}. The outputs are: {list(self.keys())}"
            ) from None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in Outputs.__slots__:
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._positions

    def keys(self) -> KeysView[str]:
        return self._positions.keys()

    def values(self) -> list[Any]:
        return list(self._values)

    def items(self) -> list[tuple[str, Any]]:
        return list(zip(self._positions, self._values, strict=True))

    def get(self, name: str, default: Any = None) -> Any:
        return self._values[self._positions[name]] if name in self else default

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._positions]

    def __repr__(self) -> str:
        return f"Outputs({', '.join(f'{name}={value!r}' for name, value in self.items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce("Outputs", items=dict(self.items()))


pickling.restorer("Outputs")(Outputs.from_items)
