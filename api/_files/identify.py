"""Says what a file really is, once it has failed to be what its name says."""

import os
import re
import zipfile

_CHECKPOINT = (".pt", ".pth", ".ckpt", ".bin")

# how the file starts, what it is then, and the extensions that say so
_SIGNATURES: tuple[tuple[bytes, str, tuple[str, ...]], ...] = (
    (rb"\Z", "empty", ()),
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        "a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`.",
        (),
    ),
    (rb"(?i)\s*<(!doctype|html)", "a web page, probably saved by a download that failed", ()),
    (rb"\x93NUMPY", "a NumPy array", (".npy",)),
    (rb'(?s).{4}\0\0\0\0\{\s*["}]', "a safetensors file", (".safetensors",)),
    (rb"(?s)\x80\x02\x8a\x0al\xfc\x9cF", "a PyTorch checkpoint", _CHECKPOINT),
    (rb"\x80[\x04\x05]\x95", "a Python pickle, which could run code, and so is not loaded", ()),
    (rb"(?s)\x08[\x03-\x14](\x12[^\0]{0,2}[ -~]{2}|\x3a)", "an ONNX model", (".onnx",)),
    (rb"GGUF", "a GGUF file, which tensorway does not read", ()),
    (rb"\x89HDF", "an HDF5 file, which tensorway does not read", ()),
    (rb"\x1f\x8b\x08", "compressed with gzip. Unpack it first.", ()),
)
# the same for a zip archive, by how a member's name ends
_MEMBERS = (
    ("/archive_format", "a PyTorch program", (".pt2",)),
    ("/constants.pkl", "a TorchScript program, which could run code, and so is not loaded", ()),
    ("/data.pkl", "a PyTorch checkpoint", _CHECKPOINT),
    (".npy", "a NumPy archive", (".npz",)),
)


def _identify(path: str) -> tuple[str, tuple[str, ...]] | None:
    with open(path, "rb") as file:
        start = file.read(256)
    if not start.startswith(b"PK\x03\x04"):
        return next((found[1:] for found in _SIGNATURES if re.match(found[0], start)), None)
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return "a truncated or damaged zip archive", ()
    known = (found[1:] for found in _MEMBERS if any(name.endswith(found[0]) for name in names))
    return next(known, ("a zip archive of other files. Unpack it first.", ()))


def mistaken_identity(path: str, model: str | None = None) -> str | None:
    """What the file is, if that is plainly not what its extension says.

    model: the extension of the kind of model that it was opened as, whatever its name.
    """
    try:
        found = _identify(path) if os.path.isfile(path) else None
    except OSError:
        return None
    if found is None or model in found[1]:
        return None
    what, extensions = found
    if path.lower().endswith(extensions):
        return None if model is None else f"it is {what}, which holds tensors and not a model"
    return f"it is {what}, whose extension should be {extensions[0]}" if extensions else f"it is {what}"
