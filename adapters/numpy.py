"""NumPy, with ml_dtypes for the dtypes that it lacks."""

from typing import Any, NoReturn

import numpy as np

from tensorway.core._native import Exporter, Importer, Trait
from tensorway.core.backends.base import BaseBackend
from tensorway.core.errors import UnsupportedError
from tensorway.core.exchange.array_protocols import MASK_WOULD_BE_LOST, is_masked
from tensorway.core.types import dtypes

Array = np.ndarray[Any, Any]

_SCALARS: tuple[type, ...] = (np.longlong, np.ulonglong, *(each.numpy.type for each in dtypes.ALL))


class NumpyBackend(BaseBackend[Array]):
    name = "numpy"
    dtypes = frozenset(dtypes.ALL)
    # ml_dtypes holds sub-byte elements one in each byte. NumPy takes any byte but 0 for True.
    refuses = Trait.ENCODINGS & ~(Trait.UNPACKED | Trait.LOOSE_BOOLS) | Trait.BIT_PACKED
    exporter = Exporter(np.ndarray, dtypes)

    def owns(self, value: object) -> bool:
        return isinstance(value, (np.ndarray, *_SCALARS))

    def importer(self, kind: type) -> Importer:
        if is_masked(kind):
            return Importer((_refuse_masked,), self)
        return Importer(
            np.ndarray if issubclass(kind, np.ndarray) else (np.asarray,), self, plain=kind is np.ndarray
        )


def _refuse_masked(value: Array) -> NoReturn:
    raise UnsupportedError(MASK_WOULD_BE_LOST)


BACKEND = NumpyBackend()
