"""Tiled formats, which the API calls packed. Each pads some axes, splits them, and reorders the parts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from tensorway.core.errors import ArgumentError
from tensorway.core.types.dtypes import DType
from tensorway.core.types.formats.regions import Axis, Region
from tensorway.core.types.shapes import Shape

C0 = None
"""In a format's `blocks`, the length that depends on the dtype."""


@dataclass(frozen=True)
class Tiling:
    axes: str
    """The origin's labels; after "...", names for its last axes, whatever their labels."""
    blocks: Mapping[str, int | None]
    """The axes to split. X is padded to whole blocks, and becomes X1 blocks of X0."""
    storage: str
    """The storage's axes. "*" fuses several into one."""


FORMATS: dict[str, Tiling] = {
    "NC1HWC0": Tiling("NCHW", {"C": C0}, "N C1 H W C0"),
    "NDC1HWC0": Tiling("NCDHW", {"C": C0}, "N D C1 H W C0"),
    "FRACTAL_NZ": Tiling("...MN", {"M": 16, "N": C0}, "... N1 M1 M0 N0"),
    "FRACTAL_Z": Tiling("NCHW", {"N": 16, "C": C0}, "C1*H*W N1 N0 C0"),
}


def default_c0(dtype: DType) -> int:
    return 32 if dtype.bits == 8 else 16


@dataclass(frozen=True)
class Tiled:
    name: str
    shape: Shape
    roles: tuple[str, ...]
    """The format's name for each axis of `shape`."""
    all_roles: tuple[str, ...]
    """With those of the unit axes that `expand_dims` inserts."""
    c0: int
    scattered = False

    @cached_property
    def _blocks(self) -> dict[str, int]:
        return {role: block or self.c0 for role, block in FORMATS[self.name].blocks.items()}

    @cached_property
    def _lengths(self) -> dict[str, int]:
        """Of every role and part."""
        lengths = dict.fromkeys(self.all_roles, 1) | dict(zip(self.roles, self.shape, strict=True))
        for role, block in self._blocks.items():
            lengths |= {f"{role}1": -(-lengths[role] // block), f"{role}0": block}
        return lengths

    @cached_property
    def _storage(self) -> list[list[str]]:
        leading = " ".join(role for role in self.all_roles if role.startswith("."))
        return [axis.split("*") for axis in FORMATS[self.name].storage.replace("...", leading).split()]

    @cached_property
    def storage_shape(self) -> Shape:
        return tuple(prod(self._lengths[part] for part in parts) for parts in self._storage)

    @property
    def samples(self) -> int:
        return prod(self.shape)

    @property
    def batched(self) -> bool:
        return self._storage[0] == list(self.roles[:1])

    def _axes(self, steps: Sequence[int], roles: Sequence[str]) -> tuple[Axis, ...]:
        found = {}
        for parts, step in zip(self._storage, steps, strict=True):
            for part in reversed(parts):
                found[part] = step
                step *= self._lengths[part]
        return tuple(
            Axis(found[f"{role}1"], self._blocks[role], found[f"{role}0"])
            if role in self._blocks
            else Axis(found[role])
            for role in roles
        )

    def regions(self, steps: Sequence[int]) -> list[Region]:
        return [Region((0,) * len(self.shape), self.shape, self._axes(steps, self.roles))]

    def padding(self, steps: Sequence[int]) -> list[Region]:
        axes = self._axes(steps, self.all_roles)
        stop = {role: self._lengths[role] for role in self.all_roles}
        regions = []
        for padded, block in self._blocks.items():
            start = tuple(stop[role] if role == padded else 0 for role in stop)
            stop[padded] = self._lengths[f"{padded}1"] * block
            regions.append(Region(start, tuple(stop.values()), axes))
        return regions

    def with_batch(self, length: int) -> Tiled:
        return replace(self, shape=(length, *self.shape[1:]))

    def astype(self, old: DType, new: DType) -> Tiled:
        return replace(self, c0=default_c0(new)) if self.c0 == default_c0(old) else self


def tile(name: str, shape: Shape, layout: str | None, mask: str | None, c0: int) -> tuple[Tiled, str | None]:
    """The format applied to a shape, and the shape's labels. `layout` and `mask` are already checked."""
    axes = FORMATS[name].axes
    mask = mask or "0" * len(shape)
    if c0 < 1:
        raise ArgumentError(f"c0 must be 1 or more, not {c0}")
    if axes.startswith("..."):
        last = axes.removeprefix("...")
        if len(mask) < len(last):
            raise ArgumentError(
                f"{name} needs rank {len(last)} or more, but the shape is {shape}. "
                "expand_dims inserts unit axes."
            )
        all_roles = (*(f".{axis}." for axis in range(len(mask) - len(last))), *last)
        roles = tuple(role for role, bit in zip(all_roles, mask, strict=True) if bit == "0")
        return Tiled(name, shape, roles, all_roles, c0), layout
    if len(mask) != len(axes):
        raise ArgumentError(
            f"{name} needs the {len(axes)} axes {axes}, but the shape {shape} has {len(mask)}. "
            "expand_dims inserts unit axes."
        )
    if layout is None:
        layout = "".join(role for role, bit in zip(axes, mask, strict=True) if bit == "0")
    if not set(layout) <= set(axes):
        raise ArgumentError(f"{name} packs the axes {axes}, in any order, but the layout is {layout}")
    return Tiled(name, shape, tuple(layout), tuple(axes), c0), layout
