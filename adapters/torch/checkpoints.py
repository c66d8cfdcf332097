"""Writes the files of torch.save. They are read without PyTorch."""

from typing import Any, BinaryIO

import torch


class TorchCheckpoints:
    def value(self, name: str, args: tuple[Any, ...] | None) -> object:
        """A size, a device or a dtype that a checkpoint held."""
        if args is None:
            return getattr(torch, name)
        return torch.Size(*args) if name == "Size" else torch.device(*args)

    def write(self, file: BinaryIO, tree: object) -> None:
        torch.save(tree, file)


CHECKPOINTS = TorchCheckpoints()
