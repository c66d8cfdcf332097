"""The files of torch.save, read with the unpickler that builds nothing but tensors and plain values."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from typing import BinaryIO

import torch

from tensorway.core.errors import FileError


def _is_mappable(path: str) -> bool:
    with open(path, "rb") as file:
        if file.read(4) != b"PK\x03\x04":  # the format from before PyTorch 1.6
            return False
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise FileError("it is a TorchScript program, which holds code, and not a checkpoint of weights")
    # PyTorch 2.13 would map a compressed member's bytes as if they were the values.
    return all(member.compress_type == zipfile.ZIP_STORED for member in members)


class TorchCheckpoints:
    metadata: Mapping[str, str] = {"format": "pt"}

    def read(self, path: str) -> object:
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=_is_mappable(path))
        except pickle.UnpicklingError as error:
            # PyTorch's own message is a page long, and starts by advising weights_only=False.
            if wanted := re.search(r"GLOBAL (\S+)", str(error)):
                raise FileError(
                    f"its pickle calls {wanted[1]}, and so could run code. Only tensors and plain values "
                    "are loaded: save a state_dict."
                ) from None
            cause = re.search(r"WeightsUnpickler error:\s*(.+)", str(error))
            raise pickle.UnpicklingError(cause[1] if cause else str(error)) from None

    def write(self, file: BinaryIO, tree: object) -> None:
        torch.save(tree, file)


CHECKPOINTS = TorchCheckpoints()
