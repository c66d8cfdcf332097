"""Opens PyTorch's models."""

from __future__ import annotations

import logging
import os
from itertools import chain
from typing import Any

import torch

from tensorway import ArgumentError, Device, DeviceError, Runner, Runtime, UnsupportedError
from tensorway.adapters.torch.backend import BACKEND, native_device
from tensorway.adapters.torch.exported import ProgramRunner, is_script, load_program, load_script
from tensorway.adapters.torch.layer import ModelModule
from tensorway.adapters.torch.modules import ModuleRunner
from tensorway.plugins import Layer, type_name


class TorchRuntime(Runtime):
    name = "torch"

    def accepts(self, source: object) -> bool:
        return isinstance(source, torch.nn.Module | torch.export.ExportedProgram)

    def runs_code(self, source: object) -> bool:
        path = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
        return path.lower().endswith(".pt2") or (os.path.isfile(path) and is_script(path))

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
            source = load_script(path, device) if is_script(path) else load_program(path)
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
