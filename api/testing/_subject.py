"""The backend under test, with the means to make its values and to read them back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorway._convert import as_tensor, convert, explain
from tensorway.core.backends.base import BaseBackend
from tensorway.core.errors import TensorwayError
from tensorway.core.tensors.tensor import Tensor, empty
from tensorway.core.types import dtypes
from tensorway.core.types.device import CPU, Device
from tensorway.core.types.dtypes import DType

Array = np.ndarray[Any, Any]


def expect(condition: object, fault: str) -> None:
    """Unlike `assert`, it also works under `python -O`."""
    if not condition:
        raise AssertionError(fault)


def refusal(kind: type[TensorwayError], function: Callable[..., object], *args: Any, **kwargs: Any) -> str:
    """The message of the error that the call must raise."""
    try:
        function(*args, **kwargs)
    except kind as error:
        return str(error)
    raise AssertionError(f"{function.__name__} raised no {kind.__name__}")


@contextmanager
def case(name: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(str(name))
        raise


def sample(dtype: DType, shape: tuple[int, ...]) -> Array:
    """Values that use the whole width of the dtype, and hold no NaN."""
    random = np.random.default_rng(0)
    if dtype is dtypes.bool or dtype.bits < 8:
        return random.integers(0, 2 if dtype is dtypes.bool else 2**dtype.bits, shape, np.uint8).view(
            dtype.numpy
        )
    if dtype in dtypes.INTEGERS:
        limits = np.iinfo(dtype.numpy)
        return random.integers(limits.min, limits.max, shape, dtype.numpy, endpoint=True)
    numbers = random.uniform(1, 100, shape)
    return np.asarray(numbers + 1j / numbers if dtype in dtypes.COMPLEX else numbers).astype(dtype.numpy)


class Subject:
    def __init__(
        self,
        backend: BaseBackend[Any],
        device: Device | None,
        make: Callable[[Any], object] | None,
        read: Callable[[Any], object] | None,
    ) -> None:
        self.backend, self.name, self._make, self._read = backend, backend.name, make, read
        devices = backend.devices()
        expect(devices, "it has no device here")
        self.home = device or (CPU if CPU in devices else devices[0])

    def tensor(self, array: Array) -> Tensor:
        """The values on new, aligned memory on the device under test."""
        tensor = empty(array.shape, array.dtype, device=self.home)
        as_tensor(array).copy_to(tensor)
        return tensor

    def value(self, array: Array) -> Any:
        return convert(self.tensor(array), self.name)

    def expect_reads_its_own(self, array: Array) -> None:
        if self._make:
            with case("a value from make"):
                self.expect_values(self._make(array), array)

    def expect_shared(self, tensor: Tensor, value: object) -> None:
        """Unless it says that it copies."""
        if tensor.size and not explain(tensor, self.name).copies and not explain(value, "tensorway").copies:
            expect(self.backend.to_tensor(value).address == tensor.address, "it makes a silent copy")

    def expect_values(self, value: object, wanted: Array) -> None:
        expect(self.backend.owns(value), f"it does not own the {type(value).__name__} that it gave")
        found = self.backend.to_tensor(value).to_host().numpy()
        expect(found.dtype == wanted.dtype, f"{wanted.dtype} came back as {found.dtype}")
        expect(found.shape == wanted.shape, f"the shape {wanted.shape} came back as {found.shape}")
        expect(found.tobytes() == wanted.tobytes(), f"{wanted.tolist()} came back as {found.tolist()}")
        if self._read and wanted.size:
            theirs = np.asarray(self._read(value), object).tolist()
            expect(theirs == wanted.tolist(), f"the framework reads {wanted.tolist()} as {theirs}")
