"""Makes and reads Arrow's arrays by pyarrow's own means."""

import math

import numpy as np
import pyarrow as pa

TYPE = pa.Array
DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
]


def make(array):
    """A primitive array for rank 1, or else a fixed-shape-tensor array, on memory of its own."""
    flat = pa.concat_arrays([pa.array(array.reshape(-1))])  # pa.array alone would share
    if array.ndim == 1:
        return flat
    kind = pa.fixed_shape_tensor(flat.type, array.shape[1:])
    return kind.wrap_array(pa.Array.from_buffers(kind.storage_type, len(array), [None], children=[flat]))


def _flat(value):
    shape = [len(value)]
    if isinstance(value, pa.FixedShapeTensorArray):
        assert not value.type.permutation
        shape += value.type.shape
        value = value.storage.flatten()
    while isinstance(value, pa.FixedSizeListArray):
        shape.append(value.type.list_size)
        value = value.flatten()
    assert (len(value), value.null_count) == (math.prod(shape), 0)
    return value, shape


def read(value):
    value.validate(full=True)
    flat, shape = _flat(value)
    return np.array(flat.to_numpy(zero_copy_only=False)).reshape(shape)


def address(value):
    """For bool, that of the byte which holds the first element."""
    flat, _ = _flat(value)
    return flat.buffers()[1].address + flat.offset * flat.type.bit_width // 8
