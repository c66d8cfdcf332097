"""The files of torch.save, read with the unpickler that builds nothing but tensors and plain values."""

import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Mapping
from typing import BinaryIO

import torch

from tensorway.core.errors import FileError, gist
from tensorway.core.exchange.containers import tensors_in

MAX_REPEATED_BYTES = 4 * 2**30


def _mappable_records(path: str) -> Counter[int] | None:
    """The sizes of the file's records of data, if it can be mapped."""
    with open(path, "rb") as file:
        if file.read(4) != b"PK\x03\x04":  # the format from before PyTorch 1.6
            return None
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    # PyTorch 2.13 would map a compressed member's bytes as if they were the values.
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        return None
    return Counter(member.file_size for member in members if "/data/" in member.filename)


def _check_sizes(tree: object, records: Counter[int]) -> None:
    """PyTorch 2.13 maps as many bytes as the pickle claims, even from beyond the record's end."""
    dense = (each for each in tensors_in(tree) if each.layout is torch.strided and not each.is_meta)
    sizes = {storage.data_ptr(): storage.nbytes() for storage in map(torch.Tensor.untyped_storage, dense)}
    if Counter(filter(None, sizes.values())) - records:
        raise FileError("it is damaged: a tensor claims more data than its record holds")


def _check_repeats(tree: object) -> None:
    """A tensor made by expand() keeps its strides in the file, so a few bytes can claim any size."""
    dense = (
        each
        for each in tensors_in(tree)
        if each.layout is torch.strided and not each.is_meta and not each.is_nested
    )
    if sum(max(each.nbytes - each.untyped_storage().nbytes(), 0) for each in dense) > MAX_REPEATED_BYTES:
        raise FileError(f"its tensors repeat their stored values to over {MAX_REPEATED_BYTES:,} bytes")


class TorchCheckpoints:
    metadata: Mapping[str, str] = {"format": "pt"}

    def read(self, path: str) -> object:
        records = _mappable_records(path)
        try:
            tree = torch.load(path, map_location="cpu", weights_only=True, mmap=records is not None)
        except pickle.UnpicklingError as error:
            # PyTorch's own message is a page long, and starts by advising weights_only=False.
            if wanted := re.search(r"GLOBAL (\S+)", str(error)):
                raise FileError(
                    f"its pickle calls {wanted[1]}, and so could run code. Only tensors and plain values "
                    "are loaded: save a state_dict."
                ) from None
            cause = re.search(r"WeightsUnpickler error:\s*(.+)", str(error))
            raise FileError(
                "it is truncated or damaged, or was saved with a pickle_protocol that PyTorch cannot load "
                f"safely ({cause[1] if cause else gist(error)})"
            ) from None
        if records is not None:
            _check_sizes(tree, records)
        _check_repeats(tree)
        return tree

    def write(self, file: BinaryIO, tree: object) -> None:
        torch.save(tree, file)


CHECKPOINTS = TorchCheckpoints()
