"""NumPy, with ml_dtypes for the dtypes that it lacks."""

from typing import Any

import numpy as np

from tensorway.core import dtypes, sources
from tensorway.core._native import Exporter, Importer, Trait, View
from tensorway.core.backend import BaseBackend
from tensorway.core.errors import UnsupportedError
from tensorway.core.shapes import ENCODINGS

Array = np.ndarray[Any, Any]

_SCALARS: tuple[type, ...] = (np.longlong, np.ulonglong, *(each.numpy.type for each in dtypes.ALL))


class NumpyBackend(BaseBackend[Array]):
    name = "numpy"
    dtypes = frozenset(dtypes.ALL)
    # ml_dtypes holds sub-byte elements one in each byte.
    refuses = ENCODINGS & ~Trait.UNPACKED | Trait.PACKED
    exporter: Exporter = Exporter(np.ndarray, dtypes, refuses)
    importers = {np.ndarray: Importer(np.ndarray, exporter)}  # noqa: RUF012

    def owns(self, value: object) -> bool:
        return isinstance(value, (np.ndarray, *_SCALARS))

    def borrow(self, value: Array) -> View:
        if sources.is_masked(type(value)):
            raise UnsupportedError(
                "a masked array means more than its memory. Pass x.filled(value), or x.data to drop the mask."
            )
        return sources.from_array(np.asarray(value))

    def adopt(self, view: View) -> Array:
        array: Array = self.exporter.adopt(view)
        return array

    def is_plain(self, value: Array) -> bool:
        return type(value) is np.ndarray


BACKEND = NumpyBackend()
