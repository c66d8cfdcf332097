"""Arrow's arrays as a backend."""

from math import prod
from typing import Any

import pyarrow as pa

from tensorway.adapters.arrow import arrays
from tensorway.core import _native
from tensorway.core._native import Importer, Trait, View
from tensorway.core.backends.base import BaseBackend
from tensorway.core.errors import UnsupportedError
from tensorway.core.exchange.copied import Copied
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape

_MAX_LIST_SIZE = 2**31 - 1
_BOOL = dtypes.bool


class ArrowBackend(BaseBackend[Any]):
    name = "arrow"
    dtypes = frozenset(arrays.TO_ARROW)
    # A permutation could describe some strided memory, but pyarrow 27 would misread it.
    refuses = Trait.ENCODINGS & ~Trait.LOOSE_BOOLS | Trait.NOT_DENSE | Trait.UNALIGNED
    immutable = falls_back = True
    doubtful = dtypes
    rebuilt = dict.fromkeys([_BOOL], arrays.BITS)

    def owns(self, value: object) -> bool:
        # Not a Buffer, which is a plain buffer, nor a Table or another scalar, which a container may hold.
        return isinstance(value, pa.Array | pa.ChunkedArray | pa.Tensor | pa.FixedShapeTensorScalar)

    def dtype_of(self, dtype: object) -> DType | None:
        return arrays.FROM_ARROW.get(dtype.id) if isinstance(dtype, pa.DataType) else None

    def require(self, dtype: DType, shape: Shape) -> None:
        super().require(dtype, shape)
        if not shape:
            raise UnsupportedError(
                "an Arrow array has a length, and a tensor of rank 0 has none. Reshape it to (1,)."
            )
        if prod(shape[1:]) > _MAX_LIST_SIZE:
            raise UnsupportedError(
                f"an Arrow tensor has at most {_MAX_LIST_SIZE} elements, and each row of the shape {shape} "
                "has more. Reshape it so that its first axis is longer."
            )

    def is_tensor(self, value: Any) -> bool:
        try:
            if isinstance(value, pa.ChunkedArray):
                arrays.borrow(value) if arrays.has_free_lengths(value.type) else arrays.row_of(value.type)
        except UnsupportedError:  # a table's column of text, say
            return False
        return True

    def advice(self, value: object) -> str | None:
        return "Call .as_py() on it." if isinstance(value, pa.Scalar) else None

    def importer(self, kind: type) -> Importer:
        return Importer(
            (
                arrays.export_numbers
                if kind in arrays.NUMBER_ARRAYS and arrays.exports_read_only()
                else self.borrow,
            ),
            self,
        )

    def refuse(self, value: Any) -> None:
        if type(value) in arrays.NUMBER_ARRAYS:
            arrays.borrow(value)  # which names the cause

    def borrow(self, value: Any) -> View | Copied:
        if isinstance(value, pa.Tensor):
            array = value.to_numpy()
            array.flags.writeable = False
            return _native.from_ndarray(array)
        return (
            arrays.borrow_one(value) if isinstance(value, pa.FixedShapeTensorScalar) else arrays.borrow(value)
        )

    def adopt(self, view: View) -> Any:
        return arrays.adopt(view)


BACKEND = ArrowBackend()
