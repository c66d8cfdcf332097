"""Runs an ExportedProgram, which declares its inputs and outputs, and opens .pt2 and TorchScript files."""

from __future__ import annotations

import warnings
import zipfile
from contextlib import suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tensorway import Device, ModelError, ModelNotFoundError, ValueInfo
from tensorway.adapters.torch.backend import FROM_TORCH, native_device
from tensorway.adapters.torch.modules import ModuleRunner
from tensorway.adapters.torch.recording import record_graph
from tensorway.plugins import Recording, gist, named_outputs


def load_program(path: str) -> torch.export.ExportedProgram:
    try:
        # By file, as PyTorch 2.13 objects to a path whose extension is in capitals.
        with open(path, "rb") as file:
            zipfile.ZipFile(file).close()
            file.seek(0)
            return torch.export.load(file)
    except FileNotFoundError:
        raise ModelNotFoundError(f"cannot load the model {path!r}: there is no such file") from None
    except Exception as error:
        # PyTorch 2.13 logs the real cause, and raises "check the warnings above".
        raise ModelError(
            f"cannot load {path!r}: it is truncated, or no program that this PyTorch reads ({gist(error)})"
        ) from error


def is_script(path: str) -> bool:
    with (
        suppress(zipfile.BadZipFile, OSError, ValueError, NotImplementedError),
        zipfile.ZipFile(path) as archive,
    ):
        return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())
    return False


def load_script(path: str, device: Device) -> Any:
    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):  # that it is deprecated
            return torch.jit.load(file, native_device(device))  # type: ignore[no-untyped-call]
    except Exception as error:
        raise ModelError(f"cannot load {path!r} as TorchScript: {gist(error)}") from error


def _describe(name: str, example: object) -> ValueInfo:
    if not isinstance(example, torch.Tensor):
        return ValueInfo(name)
    shape = tuple(length if isinstance(length, int) else str(length) for length in example.shape)
    return ValueInfo(name, FROM_TORCH.get(example.dtype), shape, str(example.dtype))


class ProgramRunner(ModuleRunner):
    def __init__(self, program: torch.export.ExportedProgram, device: Device) -> None:
        self._graph = program.module()
        super().__init__(self._graph, device)
        self._program = program
        nodes = self._graph.graph.nodes
        taken = [node.meta.get("val") for node in nodes if node.op == "placeholder"]
        arguments, keywords = pytree.tree_unflatten(taken, program.call_spec.in_spec)
        # A program wants by keyword exactly what it was given by keyword.
        self._by_position = len(arguments)
        self.positional = (*self.positional[: len(arguments)], *keywords)
        examples = dict(zip(self.positional, [*arguments, *keywords.values()], strict=True))
        self.inputs = tuple(_describe(name, each) for name, each in examples.items())
        given = [getattr(each, "meta", {}).get("val") for each in pytree.tree_leaves(list(nodes)[-1].args)]
        results = named_outputs(pytree.tree_unflatten(given, program.call_spec.out_spec))
        if all(isinstance(each, torch.Tensor) for each in results.values()):
            self.outputs = tuple(_describe(name, each) for name, each in results.items())

    def arguments(self, feeds: dict[Any, Any]) -> tuple[list[Any], dict[str, Any]]:
        first, rest = self.positional[: self._by_position], self.positional[self._by_position :]
        return [feeds[name] for name in first], {name: feeds[name] for name in rest}

    def _record(self, arguments: list[Any], keywords: dict[str, Any], activations: Recording) -> Any:
        return record_graph(self._graph, [*arguments, *keywords.values()], activations)

    def _exportable(self) -> Any:
        return self._program
