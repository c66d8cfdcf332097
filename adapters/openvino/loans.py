"""The memory that tensorway has lent to OpenVINO, found again by tensor or by address.

An ov.Tensor takes no attribute that could name its Storage. And in OpenVINO 2026.5 only the Python object
keeps shared memory alive: a region of it, or the alias that a request gives back, does not.
"""

from tensorway import Storage
from tensorway.plugins import Marks, fork_safe_lock, mark


class Loans:
    def __init__(self) -> None:
        self._by_tensor: Marks = {}
        # A Storage of under 2**scale bytes is filed by its address in those units, so whatever it holds
        # lies in that cell or in the next.
        self._by_cell: dict[tuple[int, int], Marks] = {}
        self._scales: tuple[int, ...] = ()
        self._adding = fork_safe_lock()

    def add(self, tensor: object, storage: Storage) -> None:
        """Notes the loan until the tensor is gone."""
        scale = storage.size.bit_length() | 3
        with self._adding:
            if scale not in self._scales:
                self._scales += (scale,)
            if len(self._by_cell) > 2 * len(self._by_tensor) + 64:
                self._by_cell = {cell: loans for cell, loans in self._by_cell.copy().items() if loans}
            mark(tensor, storage, self._by_tensor)
            mark(tensor, storage, self._by_cell.setdefault((scale, storage.address >> scale), {}))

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
                    for storage, _ in loans.copy().values():  # a loan may end at any moment
                        if storage.address <= start and end <= storage.address + storage.size:
                            if not storage.readonly:
                                return storage
                            found = storage
        return found
