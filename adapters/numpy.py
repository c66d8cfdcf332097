"""NumPy, with ml_dtypes for the dtypes that it lacks."""

import sys
from typing import Any, NoReturn

import numpy as np

from tensorway import UnsupportedError, plugins
from tensorway.plugins import BackendDefinition, Exporter, Importer

_SCALARS: tuple[type, ...] = (np.longlong, np.ulonglong, *(each.numpy.type for each in plugins.DTYPES))


class NumpyDefinition(BackendDefinition):
    name = "numpy"
    dtypes = plugins.DTYPES
    refuses = ("packed",)  # ml_dtypes holds sub-byte elements one in each byte
    takes_any_bool_byte = True
    exporter = Exporter(np.ndarray, dtypes)

    def owns(self, value: object) -> bool:
        return isinstance(value, (np.ndarray, *_SCALARS))

    def importer(self, kind: type) -> Importer:
        # numpy.ma loads on first use, and a fork during another thread's import would deadlock the child.
        if issubclass(kind, getattr(sys.modules.get("numpy.ma.core"), "MaskedArray", ())):
            return Importer((_refuse_masked,))
        return Importer(
            np.ndarray if issubclass(kind, np.ndarray) else (np.asarray,), plain=kind is np.ndarray
        )


def _refuse_masked(value: Any) -> NoReturn:
    raise UnsupportedError(
        "a masked array's mask would be lost. Pass x.filled(value), or x.data to drop the mask."
    )


BACKEND = plugins.make_backend(NumpyDefinition())
