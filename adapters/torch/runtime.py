"""Opens PyTorch's models, and dresses a Model as a torch.nn.Module."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from tensorway.adapters.torch.backend import BACKEND, native_device
from tensorway.adapters.torch.exported import ProgramRunner, load_program
from tensorway.adapters.torch.modules import ModuleRunner
from tensorway.core.errors import ArgumentError, DeviceError, UnsupportedError, type_name
from tensorway.core.models import runtimes
from tensorway.core.models.runtime import Runner
from tensorway.core.types.device import Device
from tensorway.core.types.outputs import Outputs


class ModelModule(torch.nn.Module):
    """A Model inside a PyTorch pipeline. It has no parameters, and no gradient flows through it."""

    def __init__(self, call: Callable[[tuple[Any, ...], dict[str, Any]], Outputs], description: str) -> None:
        super().__init__()
        self._call = call
        self._description = description

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise UnsupportedError("a Model cannot be traced: the trace would keep its outputs as constants")
        outputs = self._call(args, kwargs)
        return outputs[0] if len(outputs) == 1 else outputs

    def extra_repr(self) -> str:
        return self._description


class TorchRuntime:
    name = "torch"
    as_module = ModelModule

    def load(self, source: object, device: Device, options: object) -> Runner:
        if isinstance(source, str | os.PathLike) and runtimes.program_owner(source) == self.name:
            source = load_program(os.fsdecode(source))
        if not isinstance(source, torch.nn.Module | torch.export.ExportedProgram):
            raise UnsupportedError(
                f"the torch runtime runs a torch.nn.Module or a .pt2 program, not a {type_name(source)}"
            )
        if options is not None:
            raise ArgumentError("the torch runtime takes no options")
        if device not in BACKEND.devices():
            raise DeviceError(
                f"cannot run on {device}: torch has only {', '.join(map(str, BACKEND.devices()))} here"
            )
        places = {each.device for each in chain(source.parameters(), source.buffers())}
        if places and native_device(device) not in places:
            raise DeviceError(
                f"the module's weights are on {', '.join(sorted(map(str, places)))}, not on {device}. "
                "Pass their device, or move the module first."
            )
        if isinstance(source, torch.nn.Module):
            return ModuleRunner(source, device)
        return ProgramRunner(source, device)

    def silence(self) -> None:
        logging.getLogger("torch").setLevel(logging.CRITICAL)


RUNTIME = TorchRuntime()
