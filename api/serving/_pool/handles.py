"""A slot as memory under tensors, and the handle that those tensors pickle as."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from tensorway.core import _native, pickling
from tensorway.core._native import View
from tensorway.core.tensors import memory, pickles
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import device
from tensorway.core.types.info import TensorInfo, create, stored_fields
from tensorway.serving import _pickling
from tensorway.serving._pool import segment as _segment
from tensorway.serving._pool.segment import Segment, Slot
from tensorway.serving._pool.shared_file import Address

_CPU = device.to_dlpack(device.CPU)


@dataclass(frozen=True, slots=True)
class Lease(pickles.SharedOwner):
    """One hold on a slot. It ends with the last view of its storage, in any framework."""

    segment: Segment
    slot: Slot

    def handle(self, view: View, info: TensorInfo) -> tuple[Any, ...] | None:
        ticket = self.segment.issue(self.slot)
        return ticket and _pickling.reduce(
            "SharedTensor",
            pool=tuple(self.segment.address),
            slot=tuple(self.slot),
            ticket=ticket,
            offset=view.address - self.segment.base - self.slot.start,
            readonly=view.readonly,
            **stored_fields(info),
        )


def slot_bytes(segment: Segment, slot: Slot, readonly: bool = False) -> View:
    address, size = segment.base + slot.start, slot.stop - slot.start
    release = partial(segment.release, slot.span)
    return _native.whole(_native.borrow_storage(address, size, _CPU, readonly, Lease(segment, slot), release))


@pickling.restorer("SharedTensor")
def _open(
    pool: tuple[Any, ...],
    slot: tuple[int, int, int],
    ticket: tuple[int, int],
    offset: int,
    readonly: bool,
    **fields: Any,
) -> Tensor:
    segment = _segment.attach(Address(*pool))
    raw = segment.redeem(Slot(*slot), *ticket, partial(slot_bytes, readonly=readonly))
    return _native.to_tensor(memory.place(raw, create(**fields), offset))
