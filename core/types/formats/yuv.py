"""Semi-planar YUV frames: a plane of Y, then a plane of interleaved U and V."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorway.core.errors import ArgumentError, UnsupportedError
from tensorway.core.types.dtypes import DType
from tensorway.core.types.formats.regions import Axis, Region
from tensorway.core.types.shapes import Shape

SUBSAMPLING: dict[str, tuple[int, int]] = {"YUV420SP": (2, 2), "YUV422SP": (1, 2), "YUV444SP": (1, 1)}
"""The rows and the columns of Y that share one U and one V."""
ALIASES = {"NV12": "YUV420SP", "NV16": "YUV422SP", "NV24": "YUV444SP"}


@dataclass(frozen=True)
class Frames:
    name: str
    shape: Shape
    columns: int
    """Of the storage. A row of 4:4:4 chroma runs across two rows of Y and the gap between them, so
    there the storage is as wide as the pitch."""

    @property
    def chroma_shape(self) -> Shape:
        (n, _, height, width), (down, across) = self.shape, SUBSAMPLING[self.name]
        return n, height // down, width // across, 2

    @property
    def _chroma_pitch(self) -> int:
        """In rows of Y."""
        return 2 // SUBSAMPLING[self.name][1]

    @property
    def storage_shape(self) -> Shape:
        return self.shape[0], self.shape[2] + self.chroma_shape[1] * self._chroma_pitch, self.columns

    @property
    def samples(self) -> int:
        return self.shape[0] * self.storage_shape[1] * self.shape[3]

    @property
    def batched(self) -> bool:
        return True

    def chroma_steps(self, steps: Sequence[int]) -> tuple[int, Shape]:
        """The offset of the UV plane, and its steps."""
        frame, pitch, item = steps
        return self.shape[2] * pitch, (frame, pitch * self._chroma_pitch, 2 * item, item)

    def regions(self, steps: Sequence[int]) -> list[Region]:
        (n, _, height, width), (down, across) = self.shape, SUBSAMPLING[self.name]
        offset, (frame, row, pair, item) = self.chroma_steps(steps)
        luma = (Axis(frame), Axis(0), Axis(steps[1]), Axis(item))
        chroma = (Axis(frame), Axis(item), Axis(row, down), Axis(pair, across))
        return [
            Region((0, 0, 0, 0), (n, 1, height, width), luma),
            Region((0, 1, 0, 0), self.shape, chroma, offset - item),
        ]

    def padding(self, steps: Sequence[int]) -> list[Region]:
        return []

    def with_batch(self, length: int) -> Frames:
        return replace(self, shape=(length, *self.shape[1:]))

    def astype(self, old: DType, new: DType) -> Frames:
        return frames(self.name, self.shape, new, None)


def frames(name: str, shape: Shape, dtype: DType, stride: Shape | None) -> Frames:
    down, across = SUBSAMPLING[name]
    if len(shape) != 4 or shape[1] != 3:
        raise ArgumentError(f"{name} frames have the shape [N, 3, H, W], not {shape}")
    height, width = shape[2:]
    if height % down or width % across:
        needs = "an even width and height" if down > 1 else "an even width"
        raise ArgumentError(f"{name} needs {needs}, not {width}×{height}")
    if dtype.bits < 8:
        raise UnsupportedError(f"{name} frames cannot hold {dtype}")
    if stride is None:
        return Frames(name, shape, width)
    item = dtype.bits // 8
    if len(stride) != 3 or stride[2] != item or stride[1] % item:
        raise ArgumentError(f"the strides of {name} frames must be (frame, pitch, {item}), not {stride}")
    if stride[1] < width * item:
        raise ArgumentError(f"the pitch ({stride[1]} bytes) is less than a row of {width} pixels")
    return Frames(name, shape, stride[1] // item if across == 1 else width)


def check_holds_chroma(source: object, destination: object) -> None:
    """Raises if the destination has fewer chroma samples than the source."""
    if not isinstance(destination, Frames):
        return
    have = SUBSAMPLING[source.name] if isinstance(source, Frames) else (1, 1)
    if SUBSAMPLING[destination.name] > have:
        raise UnsupportedError(
            f"{destination.name} would have to drop chroma samples, and tensorway does no resampling. "
            "Write the planes that split_yuv() gives instead."
        )
