"""OpenVINO's tensors. They have no DLPack, so memory crosses as an array whose dtype is ignored."""

from functools import partial
from typing import Any

import numpy as np
import openvino as ov

import tensorway as tw
from tensorway import (
    Device,
    DType,
    OutOfMemoryError,
    Reason,
    Tensor,
    UnsupportedError,
    plugins,
)
from tensorway.adapters.openvino import elements
from tensorway.adapters.openvino.loans import Loans
from tensorway.plugins import (
    BackendDefinition,
    Copied,
    Importer,
    gathered,
)

Array = np.ndarray[Any, Any]

_LOANS = Loans()
_REGION = Reason("it is a region of an OpenVINO tensor, and may not keep that one's memory alive", "region")
_REMOTE = "the OpenVINO tensor is not in the host's memory. Copy it to an ov.Tensor with copy_to first."


def on_array(array: Array, element: Any, shape: tuple[int, ...]) -> Any:
    """A tensor on a dense array's bytes. OpenVINO 2026.5 does not check that there are enough."""
    if not shape or 0 in shape:  # OpenVINO 2025.3 fails on an array that has no index 0
        if shape:
            return ov.Tensor(element, ov.Shape(shape))
        array = array.reshape(1)
    if array.dtype.isbuiltin != 1:  # OpenVINO 2026.5 refuses ml_dtypes' types, though it is told the type
        array = array.view(f"u{array.itemsize}")
    return ov.Tensor(array, ov.Shape(shape), element)


def _view_of(tensor: Any, dtype: DType, owner: object) -> Tensor:
    # OpenVINO 2026.5 labels this array float16 for bfloat16, and gives bare bytes for what is narrower.
    array = tensor.data
    address = tw.as_tensor(array).address
    if dtype.bits >= 8:
        return plugins.borrow(owner, address, array.shape, dtype, array.strides)
    lengths = tensor.shape  # iterating it ends in a C++ exception, which costs more than all the rest
    return plugins.borrow(owner, address, [lengths[axis] for axis in range(len(lengths))], dtype)


def _dtype(tensor: Any) -> DType:
    dtype = elements.dtype_of(tensor.element_type)
    if dtype is not None:
        return dtype
    name = tensor.element_type.get_type_name()
    advice = "Read its str_data." if name == "string" else "Convert it in OpenVINO first."
    raise UnsupportedError(f"the OpenVINO tensor holds {name} elements, which tensorway lacks. {advice}")


def _gather(tensor: Any, destination: Array) -> None:
    array = tensor.data
    np.copyto(destination.view(array.dtype), array)
    if destination.dtype == bool:
        np.not_equal(destination.view(np.uint8), 0, out=destination)


class OpenVinoDefinition(BackendDefinition):
    name = "openvino"
    dtypes = elements.TYPES
    # Python can give an ov.Tensor neither strides nor a read-only flag.
    refuses = ("not_dense", "unaligned", "read_only")
    allocates_on_host = True

    def owns(self, value: object) -> bool:
        return isinstance(value, ov.Tensor | ov.RemoteTensor)

    def importer(self, kind: type) -> Importer:
        return Importer((self.to_tensor,))

    def to_tensor(self, tensor: Any) -> Tensor | Copied:
        if isinstance(tensor, ov.RemoteTensor):
            raise UnsupportedError(_REMOTE)
        dtype, lent = _dtype(tensor), _LOANS.to(tensor)
        try:
            view = _view_of(tensor, dtype, lent or tensor)
        except RuntimeError as error:  # a request gives a remote tensor the class of a plain one
            raise UnsupportedError(_REMOTE) from error
        if lent or not view.size:
            return view
        start, end = plugins.span(view)
        if parent := _LOANS.around(start, end):
            return plugins.borrow(
                tensor, view.address, view.shape, dtype, view.stride, readonly=parent.readonly, also=parent
            )
        # Only a region has gaps. A dense one cannot be told from a tensor that owns its memory.
        if end - start > view.nbytes:
            return gathered(_REGION, view.shape, dtype, partial(_gather, tensor))
        return view

    def from_tensor(self, view: Tensor) -> Any:
        memory = view if view.dtype.bits >= 8 else plugins.as_strided(view, [view.nbytes], tw.uint8)
        tensor = on_array(memory.numpy(), elements.TYPES[view.dtype], view.shape)
        if view.size:
            _LOANS.add(tensor, view.buffer)
        return tensor

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Any:
        """Only memory of its own outlives the Python object, as it must inside a request or a constant."""
        if 0 in shape:
            return None
        try:
            tensor = ov.Tensor(elements.TYPES[dtype], ov.Shape(shape))
        except (RuntimeError, MemoryError) as error:
            raise OutOfMemoryError(f"OpenVINO cannot allocate {dtype}{list(shape)}") from error
        if dtype.bits < 8:
            tensor.data.reshape(-1)[-1] = 0  # the spare bits
        return tensor


BACKEND = plugins.make_backend(OpenVinoDefinition())
