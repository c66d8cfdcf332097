"""Two backends that are no framework's, so that the one planner serves Tensor and DLPack too."""

from __future__ import annotations

from collections.abc import Sequence

from tensorway.core import frameworks
from tensorway.core._native import Exporter, Importer, Trait, View
from tensorway.core.backends.base import BaseBackend
from tensorway.core.copy.reasons import Reason, reasons_for
from tensorway.core.devices import drivers
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import dtypes
from tensorway.core.types.device import CPU, Device


class TensorBackend(BaseBackend[Tensor]):
    name = "tensorway"
    dtypes = frozenset(dtypes.ALL)
    refuses = Trait.ENCODINGS & ~Trait.LOOSE_BOOLS
    exporter = Exporter(Tensor, dtypes)

    def owns(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def importer(self, kind: type) -> Importer:
        return Importer(Tensor, self)

    def obstacles(self, tensor: View) -> Sequence[Reason]:
        return reasons_for(View(tensor), self.refuses)

    def admit(self, view: View, writes: bool) -> None:
        """A Tensor stays on the stream of its source."""

    def devices(self) -> Sequence[Device]:
        return (CPU, *drivers.devices())

    def reaches(self, device: Device) -> bool:
        return True


class _AnyConsumer(BaseBackend[View]):
    name = "a DLPack consumer"
    dtypes = frozenset(dtypes.ALL)
    # The consumer may be PyTorch, which in 2.13 aborts the process on a negative stride.
    refuses = Trait.ENCODINGS | Trait.NEGATIVE_STRIDE | Trait.FRACTIONAL_STRIDE | Trait.UNALIGNED
    exporter = Exporter(View, dtypes)

    def admit(self, view: View, writes: bool) -> None:
        """The consumer names its stream to `__dlpack__`."""

    def reaches(self, device: Device) -> bool:
        return True


TENSORS = TensorBackend()
DLPACK_CONSUMER = _AnyConsumer()
frameworks.register(TENSORS)
