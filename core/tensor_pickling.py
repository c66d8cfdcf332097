"""How a Tensor is pickled: its own elements, dense, and its info; or a handle, if its memory is shared."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from tensorway.core import _native, memory, pickling, registry, shapes, writes
from tensorway.core._native import View
from tensorway.core.errors import ExchangeError, UnsupportedError
from tensorway.core.info import TensorInfo, create, stored_fields

if TYPE_CHECKING:
    from tensorway.core.tensor import Tensor


class SharedOwner(ABC):
    """An owner, as in `Tensor.wrap`, of memory that other processes can open."""

    __slots__ = ()

    @abstractmethod
    def handle(self, view: View, info: TensorInfo) -> tuple[Any, ...] | None:
        """What `__reduce__` returns for this view of the memory, or None to pickle its values."""


def reduce(tensor: Tensor, protocol: int) -> tuple[Any, ...]:
    if not tensor.device.on_host:
        raise UnsupportedError(f"cannot pickle a tensor on {tensor.device}. Move it with .to('cpu') first.")
    info, view = tensor.info, View(tensor)
    if (
        view.size
        and isinstance(owner := _native.owner(view), SharedOwner)
        and (handle := owner.handle(view, info))
    ):
        return handle
    if not info.is_contiguous:
        view = memory.allocate(info.ascontiguous())
        writes.copy_to(View(tensor), view, writes.called("pickle.dumps"))
    # Strides that were given in an info are kept. Those of a view say only where it was cut from.
    if tensor._info is None or shapes.may_overlap_itself(View(tensor)):
        info = info.ascontiguous()
    raw = _native.to_ndarray(shapes.as_bytes(view))
    data = pickle.PickleBuffer(raw.data) if protocol >= 5 else bytearray(raw.data)
    return pickling.reduce("Tensor", **stored_fields(info), data=data)


@pickling.restorer("Tensor")
def _restore(data: Any, **fields: Any) -> Any:
    info, raw = create(**fields), memory.bytes_of(data)
    dense = info.ascontiguous()
    if raw.size != dense.mem_size:
        raise ExchangeError(
            f"the pickle is damaged: {info} needs {dense.mem_size} bytes, and it holds {raw.size}"
        )
    if info.is_contiguous and info.mem_size == raw.size:
        view = memory.place(raw, info)
    else:
        view = memory.allocate(info)
        writes.copy_to(memory.place(raw, dense), view, writes.called("pickle.loads"))
    return registry.backend("tensorway").adopt(view)
