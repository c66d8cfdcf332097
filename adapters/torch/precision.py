"""Turns off PyTorch's shortcuts that change results. Its settings are global, so threads share one switch."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_LOCK = threading.Lock()
_UNDO = ExitStack()
_users = 0

_PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_OPERATIONS = tuple((backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn"))


@contextmanager
def full_precision() -> Iterator[None]:
    global _users
    with _LOCK:
        if not _users:
            _switch_off(_UNDO)
        _users += 1
    try:
        yield
    finally:
        with _LOCK:
            _users -= 1
            if not _users:
                _UNDO.close()


def _switch_off(undo: ExitStack) -> None:
    native: Any = torch._C
    # Without gradients, TransformerEncoder in PyTorch 2.13 gives zeros at padded positions.
    undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)

    # PyTorch 2.9 added a setting for each operation, and reading an older one raises if the two disagree.
    older: list[tuple[Any, object, object]] = []
    for read, write, full in (
        (native._get_cudnn_allow_tf32, native._set_cudnn_allow_tf32, False),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    ):
        with suppress(RuntimeError):
            older.append((write, read(), full))
    if hasattr(torch.backends, "fp32_precision"):
        get, put = native._get_fp32_precision_getter, native._set_fp32_precision_setter
        # An unset one reads as its parent, so the parents are cleared first.
        for backend, op in (*_PARENTS, *_OPERATIONS):
            undo.callback(put, backend, op, get(backend, op))
            put(backend, op, "none")
    for write, before, full in older:
        undo.callback(write, before)
        write(full)
