"""Two backends that are no framework's, so that the one planner serves Tensor and DLPack too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorway.core import frameworks
from tensorway.core._native import View
from tensorway.core.backends.base import BaseBackend
from tensorway.core.backends.definition import BackendDefinition, Exporter, Importer
from tensorway.core.copy.reasons import Reason
from tensorway.core.devices import drivers
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import dtypes
from tensorway.core.types.device import CPU, Device


class _Tensors(BackendDefinition):
    name = "tensorway"
    dtypes = dtypes.ALL
    refuses: Sequence[str] = ()
    takes_any_bool_byte = True
    exporter = Exporter(Tensor, dtypes)

    def owns(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def importer(self, kind: type) -> Importer:
        return Importer(Tensor)

    def devices(self) -> Sequence[Device]:
        return (CPU, *drivers.devices())


class _AnyConsumer(_Tensors):
    name = "a DLPack consumer"
    # The consumer may be PyTorch, which in 2.13 aborts the process on a negative stride.
    refuses = ("negative_stride", "fractional_stride", "unaligned")
    takes_any_bool_byte = False
    exporter = Exporter(View, dtypes.ALL)


class _Neutral(BaseBackend[Any]):
    """It describes memory on any device, also where nothing can work on it."""

    def admit(self, view: View, writes: bool) -> None:
        """A Tensor stays on the stream of its source, and a consumer names its stream to `__dlpack__`."""

    def reaches(self, device: Device) -> bool:
        return True

    def obstacles(self, tensor: View) -> Sequence[Reason]:
        return [each for each in super().obstacles(tensor) if each.kind != "planes"]


DLPACK_CONSUMER = _Neutral(_AnyConsumer())
TENSORS = _Neutral(_Tensors())
frameworks.register(TENSORS)
