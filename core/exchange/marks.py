"""The Storage under a value that tensorway exported, for values that cannot take `_native.MARK`."""

import weakref
from functools import partial

from tensorway.core._native import Storage

Marks = dict[int, tuple[Storage, object]]
"""By the value's id: its Storage, and the weak reference that removes the entry."""


def mark(marks: Marks, value: object, storage: Storage) -> None:
    # The callback runs no Python, in which an interrupt would leave the entry to the id's next owner.
    marks[id(value)] = storage, weakref.ref(value, partial(marks.pop, id(value)))
