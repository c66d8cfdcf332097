"""What every runtime needs of a model's source."""

from __future__ import annotations

import os

from tensorway.core.errors import ModelNotFoundError


def require_file(path: str) -> None:
    if not os.path.isfile(path):
        problem = "that is a folder" if os.path.isdir(path) else "there is no such file"
        raise ModelNotFoundError(f"cannot load the model {path!r}: {problem}")
