"""The memory that tensorway has lent to OpenVINO, found again by tensor or by address.

An ov.Tensor takes no attribute that could name its Storage. And in OpenVINO 2026.5 only the Python object
keeps shared memory alive: a region of it, or the alias that a request gives back, does not.
"""

import weakref
from collections.abc import Callable

from tensorway.core._native import Storage


class Loans:
    def __init__(self) -> None:
        self._by_tensor: dict[int, tuple[Storage, object]] = {}
        # A Storage of under 2**scale bytes is filed by its address in those units, so whatever it holds
        # lies in that cell or in the next.
        self._by_cell: dict[tuple[int, int], dict[int, Storage]] = {}
        self._scales: tuple[int, ...] = ()

    def add(self, tensor: object, storage: Storage) -> None:
        """Notes the loan until the tensor is gone."""
        key, scale = id(tensor), storage.size.bit_length() | 3
        cell = (scale, storage.address >> scale)
        if scale not in self._scales:
            self._scales += (scale,)
        self._by_tensor[key] = (storage, weakref.ref(tensor, self._ending(key, cell)))
        while key not in self._by_cell.get(cell, ()):  # another thread drops a cell when its last loan ends
            self._by_cell.setdefault(cell, {})[key] = storage

    def _ending(self, key: int, cell: tuple[int, int]) -> Callable[[object], None]:
        def end(_: object) -> None:
            loans = self._by_cell.get(cell, {})
            loans.pop(key, None)
            if not loans:
                self._by_cell.pop(cell, None)
            del self._by_tensor[key]

        return end

    def to(self, tensor: object) -> Storage | None:
        """What was lent to this very tensor."""
        loan = self._by_tensor.get(id(tensor))
        return loan[0] if loan else None

    def around(self, start: int, end: int) -> Storage | None:
        """A Storage on loan that holds these addresses; a writable one if there is one."""
        found = None
        for scale in self._scales:
            for unit in (start >> scale, (start >> scale) - 1):
                if loans := self._by_cell.get((scale, unit)):
                    for storage in loans.copy().values():  # a loan may end at any moment
                        if storage.address <= start and end <= storage.address + storage.size:
                            if not storage.readonly:
                                return storage
                            found = storage
        return found
