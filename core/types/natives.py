"""The frameworks' tensor types, for annotations. A type checker reads natives.pyi in place of this file."""

from typing import Any, TypeVar

TorchTensor = OrtValue = JaxArray = TensorLike = IsTorch = Nulls = Any
Own = TypeVar("Own")
