"""Says what a file really is, whatever its name."""

import os
import re
import zipfile
from typing import IO, NamedTuple


class Kind(NamedTuple):
    what: str
    extensions: tuple[str, ...] = ()
    """Those that say so."""
    format: str | None = None
    """The name of the tensor format that reads it."""


CHECKPOINT = Kind(
    "a PyTorch checkpoint", (".pt", ".pth", ".ckpt", ".th", ".pth.tar", ".pt.tar", ".bin"), "torch"
)
TORCHSCRIPT = Kind("a TorchScript program, which could run code, and so is not loaded", (), "torch")

# by how the file starts
_SIGNATURES = (
    (rb"\Z", Kind("empty")),
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        Kind("a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`."),
    ),
    (rb"(?i)\s*<(!doctype|html)", Kind("a web page, probably saved by a download that failed")),
    (rb"\x93NUMPY", Kind("a NumPy array", (".npy",), "npy")),
    (
        rb'(?s).{4}\0\0\0\0\s*\{\s*("[^\0]{15}|\}\s*\Z)',  # a dump of int64 tokens can match up to the quote
        Kind("a safetensors file", (".safetensors",), "safetensors"),
    ),
    (rb"(?s)\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF|L119547037146038801333356L", CHECKPOINT),
    (rb"(?s)(\./\./@PaxHeader|sys_info|pickle|tensors|storages)\0.{240,250}ustar", CHECKPOINT),
    (rb"\x80[\x04\x05]\x95", Kind("a Python pickle, which could run code, and so is not loaded")),
    (
        # the IR version, and then the producer's name, or a graph's length and first field
        rb"(?s)\x08[\x03-\x14](\x12[^\0]{0,2}[ -~]{2}|\x3a[\x80-\xff]{0,4}[\x01-\x7f][\x0a\x12\x2a])",
        Kind("an ONNX model", (".onnx",), "onnx"),
    ),
    (rb"GGUF", Kind("a GGUF file", (".gguf",), "gguf")),
    (rb'(?s)(\xef\xbb\xbf)?\s*\{.*"weight_map"', Kind("an index of shards", (".json",), "sharded")),
    (rb"\x89HDF", Kind("an HDF5 file, which tensorway does not read")),
    (rb"\x1f\x8b\x08", Kind("compressed with gzip. Unpack it first.")),
)
# for a zip archive, by how a member's name ends
_MEMBERS = (
    ("/archive_format", Kind("a PyTorch program", (".pt2",))),
    ("/constants.pkl", TORCHSCRIPT),
    ("/data.pkl", CHECKPOINT),
    (".npy", Kind("a NumPy archive", (".npz",), "npz")),
)


def identify(file: IO[bytes]) -> Kind | None:
    start = file.read(512)
    try:
        if not start.startswith(b"PK\x03\x04"):
            return next((kind for pattern, kind in _SIGNATURES if re.match(pattern, start)), None)
        names = zipfile.ZipFile(file).namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return Kind("a truncated or damaged zip archive")
    finally:
        file.seek(0)
    known = (kind for ending, kind in _MEMBERS if any(name.endswith(ending) for name in names))
    return next(known, Kind("a zip archive of other files. Unpack it first."))


def kind_of(path: str) -> Kind | None:
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return identify(file)
    except OSError:
        return None


def _stated(kind: Kind) -> str:
    return f"it is {kind.what}" + (
        f", whose extension should be {kind.extensions[0]}" if kind.extensions else ""
    )


def unreadable(path: str) -> str | None:
    """What the file is, if that is plainly no tensor file."""
    kind = kind_of(path)
    return None if kind is None or kind.format or path.lower().endswith(kind.extensions) else _stated(kind)


def mistaken_identity(path: str, model: str | None = None) -> str | None:
    """What the file is, if that is plainly not what its extension says.

    model: the extension of the kind of model that it was opened as, whatever its name.
    """
    kind = kind_of(path)
    if kind is None or model in kind.extensions:
        return None
    if path.lower().endswith(kind.extensions):
        return None if model is None else f"it is {kind.what}, which holds tensors and not a model"
    return _stated(kind)
