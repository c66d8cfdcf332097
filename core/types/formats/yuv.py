"""YUV frames: a plane of Y, then a plane of interleaved U and V, or a plane of each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

from tensorway.core.errors import ArgumentError, UnsupportedError
from tensorway.core.types.dtypes import DType
from tensorway.core.types.formats.regions import Axis, Region
from tensorway.core.types.shapes import Shape


class Sampling(NamedTuple):
    down: int
    across: int
    """The rows and the columns of Y that share one U and one V."""
    chroma: tuple[str, ...]
    """What each plane after the first holds."""


FORMATS: dict[str, Sampling] = {
    "YUV420SP": Sampling(2, 2, ("UV",)),
    "YUV422SP": Sampling(1, 2, ("UV",)),
    "YUV444SP": Sampling(1, 1, ("UV",)),
    "NV21": Sampling(2, 2, ("VU",)),
    "I420": Sampling(2, 2, ("U", "V")),
}
ALIASES = {"NV12": "YUV420SP", "NV16": "YUV422SP", "NV24": "YUV444SP", "YUV420P": "I420"}
WIDE = {"P010": "YUV420SP", "P010LE": "YUV420SP"}
"""The names of frames whose samples take 16 bits."""

Planes = tuple[tuple[int, int], ...]
"""Each plane's offset in its frame, and its pitch, in bytes."""


@dataclass(frozen=True)
class Frames:
    name: str
    shape: Shape
    columns: int
    """Of the storage. A row of 4:4:4 chroma runs across two rows of Y and the gap between them, so
    there the storage is as wide as the pitch."""
    planes: Planes | None = None
    """Only for planes that do not simply follow one another. The storage then has one row for each frame."""

    @property
    def scattered(self) -> bool:
        return self.planes is not None

    @property
    def plane_shapes(self) -> list[Shape]:
        (n, _, height, width), (down, across, chroma) = self.shape, FORMATS[self.name]
        pairs = (2,) * (len(chroma) == 1)
        return [(n, height, width), *[(n, height // down, width // across, *pairs)] * len(chroma)]

    @property
    def _rows(self) -> int:
        """Of a dense frame that is as wide as Y."""
        down, across, _ = FORMATS[self.name]
        return self.shape[2] + self.shape[2] * 2 // (down * across)

    @property
    def storage_shape(self) -> Shape:
        return (self.shape[0], self.columns) if self.planes else (self.shape[0], self._rows, self.columns)

    @property
    def samples(self) -> int:
        return self.shape[0] * self._rows * self.shape[3]

    @property
    def batched(self) -> bool:
        return True

    def usual_pitches(self, pitch: int) -> list[int]:
        """Of each plane, given that of Y."""
        _, across, chroma = FORMATS[self.name]
        return [pitch, *[pitch * 2 // across // len(chroma)] * len(chroma)]

    def in_a_row(self, pitches: Sequence[int]) -> Planes:
        """Planes that follow one another."""
        sizes = [pitch * shape[1] for pitch, shape in zip(pitches, self.plane_shapes, strict=True)]
        return tuple(zip(accumulate(sizes[:-1], initial=0), pitches, strict=True))

    def plane_steps(self, steps: Sequence[int]) -> list[tuple[int, Shape]]:
        """Each plane's offset and steps, given the storage's."""
        frame, item = steps[0], steps[-1]
        planes = self.planes or self.in_a_row(self.usual_pitches(steps[1]))
        return [
            (offset, (frame, pitch, 2 * item, item) if len(shape) == 4 else (frame, pitch, item))
            for (offset, pitch), shape in zip(planes, self.plane_shapes, strict=True)
        ]

    def regions(self, steps: Sequence[int]) -> list[Region]:
        (n, _, height, width), (down, across, chroma) = self.shape, FORMATS[self.name]
        found = []
        for holds, (offset, (frame, row, column, *_)) in zip(
            ("Y", *chroma), self.plane_steps(steps), strict=True
        ):
            channels = ["YUV".index(letter) for letter in holds]
            step = steps[-1] * (channels[-1] - channels[0])
            pixels = (Axis(row), Axis(column)) if holds == "Y" else (Axis(row, down), Axis(column, across))
            start, stop = (0, min(channels), 0, 0), (n, max(channels) + 1, height, width)
            found.append(Region(start, stop, (Axis(frame), Axis(step), *pixels), offset - step * channels[0]))
        return found

    def padding(self, steps: Sequence[int]) -> list[Region]:
        return []

    def with_batch(self, length: int) -> Frames:
        return replace(self, shape=(length, *self.shape[1:]))

    def astype(self, old: DType, new: DType) -> Frames:
        return frames(self.name, self.shape, new, None)


def frames(
    name: str, shape: Shape, dtype: DType, stride: Shape | None, planes: Planes | None = None
) -> Frames:
    down, across, chroma = FORMATS[name]
    if len(shape) != 4 or shape[1] != 3:
        raise ArgumentError(f"{name} frames have the shape [N, 3, H, W], not {shape}")
    height, width = shape[2:]
    if height % down or width % across:
        needs = "an even width and height" if down > 1 else "an even width"
        raise ArgumentError(f"{name} needs {needs}, not {width}×{height}")
    if dtype.bits < 8:
        raise UnsupportedError(f"{name} frames cannot hold {dtype}")
    item, dense = dtype.bits // 8, Frames(name, shape, width)
    if planes is not None:
        if stride is not None and (len(stride) != 2 or stride[1] != item):
            raise ArgumentError(f"the strides of planes that lie apart must be (frame, {item}), not {stride}")
        return Frames(name, shape, _extent(dense, planes, item) // item, planes)
    if stride is None:
        return dense
    if len(stride) != 3 or stride[2] != item or stride[1] % item:
        raise ArgumentError(f"the strides of {name} frames must be (frame, pitch, {item}), not {stride}")
    if stride[1] < width * item:
        raise ArgumentError(f"the pitch ({stride[1]} bytes) is less than a row of {width} pixels")
    if len(chroma) > 1 and stride[1] != width * item:
        raise ArgumentError(f"strides cannot describe {name} with padded rows. Pass pitch= to create_yuv.")
    return Frames(name, shape, stride[1] // item if across == 1 else width)


def plane_size(shape: Shape, pitch: int, item: int) -> int:
    """The bytes from a plane's first sample to the end of its last, in one frame."""
    return (shape[1] - 1) * pitch + prod(shape[2:]) * item if all(shape[1:]) else 0


def _extent(dense: Frames, planes: Planes, item: int) -> int:
    """Checks the planes, and gives the bytes up to the last sample of a frame."""
    shapes, spans = dense.plane_shapes, []
    if len(planes) != len(shapes):
        raise ArgumentError(f"{dense.name} has {len(shapes)} planes, not {len(planes)}")
    for index, ((offset, pitch), shape) in enumerate(zip(planes, shapes, strict=True)):
        if offset < 0 or offset % item or pitch % item:
            raise ArgumentError(
                f"plane {index} has the offset {offset} and the pitch {pitch}. Both must be whole samples of "
                f"{item} bytes, and offsets count from the plane that lies first in memory."
            )
        if pitch < (row := prod(shape[2:]) * item):
            raise ArgumentError(f"the pitch of plane {index} ({pitch} bytes) is less than its row of {row}")
        spans.append((offset, offset + plane_size(shape, pitch, item)))
    if any(start < end for (_, end), (start, _) in pairwise(sorted(spans))):
        raise ArgumentError(f"the planes overlap: they take the bytes {spans}")
    return max(end for _, end in spans)


def check_holds_chroma(source: object, destination: object) -> None:
    """Raises if the destination has fewer chroma samples than the source."""
    if not isinstance(destination, Frames):
        return
    have = FORMATS[source.name][:2] if isinstance(source, Frames) else (1, 1)
    if FORMATS[destination.name][:2] > have:
        raise UnsupportedError(
            f"{destination.name} would have to drop chroma samples, and tensorway does no resampling. "
            "Write the planes that split_yuv() gives instead."
        )
