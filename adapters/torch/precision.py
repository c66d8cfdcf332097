"""Turns off PyTorch's shortcuts that change results. Its settings are global, so threads share one switch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from tensorway.plugins import fork_safe_lock

_LOCK = fork_safe_lock()
_UNDO = ExitStack()
_users = 0

_CUDNN = (("cuda", "conv"), ("cuda", "rnn"))
_OTHERS = (("cuda", "matmul"), ("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn"))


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

    # Newer releases add a setting for each operation, and reading an older one raises if the two disagree.
    operations = _operations() if hasattr(torch.backends, "fp32_precision") else {}
    for (backend, op), before in operations.items():
        undo.callback(native._set_fp32_precision_setter, backend, op, before)
    older: list[tuple[Any, Any, object]] = [
        (native._get_cudnn_allow_tf32, native._set_cudnn_allow_tf32, False),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    ]
    for read, write, full in older:
        with suppress(RuntimeError):
            if (was := read()) != full:
                undo.callback(write, was)
                write(full)
    for backend, op in operations:
        native._set_fp32_precision_setter(backend, op, "ieee")


def _operations() -> dict[tuple[str, str], str]:
    """The settings to change, and their own values."""
    native: Any = torch._C
    get, put = native._get_fp32_precision_getter, native._set_fp32_precision_setter
    # In PyTorch 2.13 cuDNN's start as "follow the parent, or else TF32", which cannot be set again.
    wanted = [*_OTHERS, *(each for each in _CUDNN if get(*each) == "tf32")]
    with ExitStack() as parents:  # an unset one reads as its parent
        for backend in ("generic", "cuda", "mkldnn"):
            parents.callback(put, backend, "all", get(backend, "all"))
            put(backend, "all", "none")
        return {each: get(*each) for each in wanted}
