"""What a comparison found. Report adds the ways to show and store it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorway._compare.difference import Difference, Layer


@dataclass(frozen=True, repr=False)
class Findings:
    outputs: Mapping[str, Difference]
    layers: tuple[Layer, ...] = ()
    """In the order in which they run."""
    unmatched: Mapping[str, str] = field(default_factory=dict)
    """The layers that could not be compared, each with the reason."""
    notes: tuple[str, ...] = ()
    reference: str = "reference"
    candidate: str = "candidate"

    @property
    def ok(self) -> bool:
        return all(each.ok for each in (*self.outputs.values(), *self.layers))

    @property
    def first_divergence(self) -> Layer | None:
        return next((each for each in self.layers if not each.ok), None)

    @property
    def ranking(self) -> tuple[Layer, ...]:
        """The layers that add error, worst first: by `effect` in a quantized model, or else by `growth`."""
        by_effect = any(each.effect is not None for each in self.layers)

        def harm(layer: Layer) -> float:
            return (layer.effect or 0.0) if by_effect else layer.growth

        return tuple(sorted((each for each in self.layers if harm(each) > 0), key=harm, reverse=True))
