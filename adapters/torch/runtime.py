"""Opens PyTorch's models."""

from __future__ import annotations

import logging
import os
from itertools import chain
from typing import Any

import torch

from tensorway.adapters.torch.backend import BACKEND, native_device
from tensorway.adapters.torch.exported import ProgramRunner, load_program, load_script
from tensorway.adapters.torch.layer import ModelModule
from tensorway.adapters.torch.modules import ModuleRunner
from tensorway.core import frameworks
from tensorway.core.errors import ArgumentError, DeviceError, UnsupportedError, type_name
from tensorway.core.models import runtimes
from tensorway.core.models.gradients import Layer
from tensorway.core.models.runtime import Runner, Runtime
from tensorway.core.types.device import Device


class TorchRuntime(Runtime):
    name = "torch"
    extensions = frameworks.model_files(name)

    def accepts(self, source: object) -> bool:
        return isinstance(source, torch.nn.Module | torch.export.ExportedProgram)

    def runs_code(self, source: object) -> bool:
        return runtimes.program_owner(source) == self.name

    def load(self, source: Any, device: Device, options: object) -> Runner:
        if not self.accepts(source) and not self.runs_code(source):
            raise UnsupportedError(
                "the torch runtime runs a torch.nn.Module, a .pt2 program or a TorchScript file, "
                f"not a {type_name(source)}"
            )
        if options is not None:
            raise ArgumentError("the torch runtime takes no options")
        if device not in BACKEND.devices():
            raise DeviceError(
                f"cannot run on {device}: torch has only {', '.join(map(str, BACKEND.devices()))} here"
            )
        if not self.accepts(source):
            path = os.fsdecode(source)
            source = load_script(path, device) if runtimes.archive_owner(path) else load_program(path)
        if not hasattr(source, "forward") and isinstance(source, torch.nn.Module):
            raise UnsupportedError("the TorchScript module has no forward method")
        places = {each.device for each in chain(source.parameters(), source.buffers())}
        if places and native_device(device) not in places:
            raise DeviceError(
                f"the module's weights are on {', '.join(sorted(map(str, places)))}, not on {device}. "
                "Pass their device, or move the module first."
            )
        if isinstance(source, torch.nn.Module):
            return ModuleRunner(source, device)
        return ProgramRunner(source, device)

    def as_layer(self, layer: Layer) -> ModelModule:
        return ModelModule(layer)

    def silence(self) -> None:
        logging.getLogger("torch").setLevel(logging.CRITICAL)


RUNTIME = TorchRuntime()
