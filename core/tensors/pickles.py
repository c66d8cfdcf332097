"""How a Tensor is pickled: its own elements, dense, and its info; or a handle, if its memory is shared."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from typing import Any

from tensorway.core import _native, pickling
from tensorway.core._native import Trait, View
from tensorway.core.copy.reasons import called
from tensorway.core.errors import ExchangeError, UnsupportedError
from tensorway.core.tensors import memory, writes
from tensorway.core.types import shapes
from tensorway.core.types.info import TensorInfo, create, info_of, stored_fields


class SharedOwner(ABC):
    """An owner, as in `Tensor.wrap`, of memory that other processes can open."""

    __slots__ = ()

    @abstractmethod
    def handle(self, view: View, info: TensorInfo) -> tuple[Any, ...] | None:
        """What `__reduce__` returns for this view of the memory, or None to pickle its values."""


def reduce(tensor: View, protocol: int) -> tuple[Any, ...]:
    if not tensor.device.on_host:
        raise UnsupportedError(f"cannot pickle a tensor on {tensor.device}. Move it with .to('cpu') first.")
    view = View(tensor)
    info = info_of(view)
    if (
        view.size
        and isinstance(owner := _native.owner(view), SharedOwner)
        and (handle := owner.handle(view, info))
    ):
        return handle
    if not info.is_contiguous or _native.traits(_native.with_bools_checked(view)) & Trait.LOOSE_BOOLS:
        view = memory.allocate(info.ascontiguous())
        writes.copy_to(View(tensor), view, called("pickle.dumps"))
    # Strides that were given in an info are kept. Those of a view say only where it was cut from.
    if tensor._info is None or info._strided.may_overlap or info.planes:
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
        writes.copy_to(memory.place(raw, dense), view, called("pickle.loads"))
    return _native.to_tensor(view)
