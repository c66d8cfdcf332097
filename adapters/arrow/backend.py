"""Arrow's arrays as a backend."""

from math import prod
from typing import Any

import pyarrow as pa

import tensorway as tw
from tensorway import Device, DType, Tensor, UnsupportedError, plugins
from tensorway.adapters.arrow import arrays
from tensorway.plugins import BackendDefinition, Copied, Importer

_MAX_LIST_SIZE = 2**31 - 1


def _require_rows(dtype: DType, shape: tuple[int, ...], device: Device) -> None:
    if not shape:
        raise UnsupportedError(
            "an Arrow array has a length, and a tensor of rank 0 has none. Reshape it to (1,)."
        )
    if prod(shape[1:]) > _MAX_LIST_SIZE:
        raise UnsupportedError(
            f"an Arrow tensor has at most {_MAX_LIST_SIZE} elements, and each row of the shape {shape} "
            "has more. Reshape it so that its first axis is longer."
        )


class ArrowDefinition(BackendDefinition):
    name = "arrow"
    dtypes = arrays.TO_ARROW
    limits = dict.fromkeys(dtypes, _require_rows)
    # A permutation could describe some strided memory, but pyarrow 27 would misread it.
    refuses = ("not_dense", "unaligned")
    immutable = takes_any_bool_byte = True
    rebuilt = dict.fromkeys([tw.bool], arrays.BITS)

    def owns(self, value: object) -> bool:
        # Not a Buffer, which is a plain buffer, nor a Table or another scalar, which a container may hold.
        return isinstance(value, pa.Array | pa.ChunkedArray | pa.Tensor | pa.FixedShapeTensorScalar)

    def is_tensor(self, value: Any) -> bool:
        try:
            if isinstance(value, pa.ChunkedArray):
                arrays.borrow(value) if arrays.has_free_lengths(value.type) else arrays.row_of(value.type)
        except UnsupportedError:  # a table's column of text, say
            return False
        return True

    def importer(self, kind: type) -> Importer:
        is_flat = kind in arrays.NUMBER_ARRAYS and arrays.exports_read_only()
        return Importer((arrays.export_numbers if is_flat else self.to_tensor,))

    def refuse(self, value: Any) -> None:
        if type(value) in arrays.NUMBER_ARRAYS:
            arrays.borrow(value)  # which names the cause

    def to_tensor(self, value: Any) -> Tensor | Copied:
        if isinstance(value, pa.Tensor):
            array = value.to_numpy()
            array.flags.writeable = False
            return tw.as_tensor(array)
        is_one = isinstance(value, pa.FixedShapeTensorScalar)
        return arrays.borrow_one(value) if is_one else arrays.borrow(value)

    def from_tensor(self, tensor: Tensor) -> Any:
        return arrays.adopt(tensor)


BACKEND = plugins.make_backend(ArrowDefinition())
