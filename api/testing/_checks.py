"""What every backend must do. Each check uses the Backend protocol, and nothing else of the framework."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable

import numpy as np

from tensorway._convert import convert, explain
from tensorway.core import _native, frameworks
from tensorway.core.backends import registry
from tensorway.core.backends.base import Backend
from tensorway.core.copy.tracing import trace_copies
from tensorway.core.errors import ArgumentError, CopyRequiredError, DeviceError, UnsupportedError
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import dtypes
from tensorway.core.types.info import TensorInfo
from tensorway.testing._subject import Subject, case, expect, refusal, sample

CHECKS: dict[str, Callable[[Subject], None]] = {}

_VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)
_LINE = np.arange(64, dtype=np.float32)
# the shape, the byte strides and the offset of a float32 view
_LAYOUTS = {
    "dense": ((4, 6), (24, 4), 0),
    "rank 1": ((6,), (4,), 0),
    "rank 3": ((2, 3, 4), (48, 16, 4), 0),
    "offset": ((4, 6), (24, 4), 4),
    "transposed": ((6, 4), (4, 24), 0),
    "permuted": ((2, 4, 3), (48, 4, 16), 0),
    "rotated": ((2, 3, 4, 2), (96, 4, 24, 12), 0),
    "gapped": ((4, 3), (24, 8), 0),
    "padded": ((4, 5), (24, 4), 0),
    "reversed": ((3, 6), (-24, 4), 64),
    "broadcast": ((4, 6), (0, 4), 0),
    "unaligned": ((4, 6), (24, 4), 2),
    "fractional stride": ((6,), (6,), 0),
    "0-d": ((), (), 0),
    "empty": ((0, 6), (24, 4), 0),
}


def _check(function: Callable[[Subject], None]) -> Callable[[Subject], None]:
    CHECKS[function.__name__] = function
    return function


@_check
def protocol(subject: Subject) -> None:
    """It is found by its name and by its values, and owns nothing else."""
    backend, value = subject.backend, subject.value(_VALUES)
    expect(isinstance(backend, Backend), "it lacks a part of the protocol")
    expect(registry.backend(subject.name) is backend, "its name leads to another backend")
    expect(_native.backend_of(value) is backend, "another backend claims its values")
    if backend.packages:
        expect(
            backend.packages & frameworks.packages_of(value),
            f"its values do not have it loaded, as none of {sorted(backend.packages)} defines their type",
        )
    for other in (None, [1.0], "text", b"bytes", 1.0):
        expect(not backend.owns(other), f"it owns {other!r}")
        refusal(ArgumentError, backend.to_tensor, other)


@_check
def sharing(subject: Subject) -> None:
    """Dense, aligned memory is shared both ways."""
    tensor = subject.tensor(_VALUES)
    value = subject.backend.from_tensor(tensor)
    back = subject.backend.to_tensor(value)
    tensor.set_data(-_VALUES)
    expect(back.to_host().tolist() == (-_VALUES).tolist(), "it makes a silent copy")
    if not back.readonly:
        back.set_data(2 * _VALUES)
        subject.expect_values(value, 2 * _VALUES)


@_check
def dtypes_kept(subject: Subject) -> None:
    """A dtype comes back as itself, bit for bit, or is refused by name."""
    for dtype in dtypes.ALL:
        with case(dtype):
            array = sample(dtype, (3, 4))
            tensor = subject.tensor(array)
            try:
                value = convert(tensor, subject.name)
            except UnsupportedError as error:
                expect(dtype.name in str(error), f"the refusal does not name the dtype: {error}")
                expect(dtype is not dtypes.float32, "the suite needs float32")
            else:
                subject.expect_values(value, array)
                subject.expect_shared(tensor, value)


@_check
def layouts(subject: Subject) -> None:
    """It shares a layout or names an obstacle, and either way the values are right."""
    for name, (shape, stride, offset) in _LAYOUTS.items():
        with case(name):
            wanted = np.ndarray(shape, np.float32, _LINE.tobytes(), offset, stride)
            info = TensorInfo.create_nd(shape, dtypes.float32, stride)
            tensor = Tensor.from_buffer(info, subject.tensor(_LINE), offset)
            try:
                copies = explain(tensor, subject.name).copies
            except UnsupportedError:
                expect(name in ("0-d", "empty"), "it is refused, though a copy would do")
                continue
            with trace_copies() as trace:
                value = convert(tensor, subject.name)
            expect(len(trace) == copies, f"explain says copies={copies}, but {len(trace)} were made")
            subject.expect_values(value, wanted)
            if obstacles := subject.backend.obstacles(tensor):
                message = refusal(CopyRequiredError, subject.backend.from_tensor, tensor)
                expect(obstacles[0] in message, "the error does not name the obstacle")
            subject.expect_shared(tensor, value)
            subject.expect_reads_its_own(wanted)


@_check
def read_only(subject: Subject) -> None:
    """Read-only memory is an obstacle, or stays read-only."""
    memory = subject.tensor(_VALUES)
    tensor = Tensor.wrap(memory.address, memory.info, device=memory.device, owner=memory, readonly=True)
    if not subject.backend.obstacles(tensor):
        back = subject.backend.to_tensor(subject.backend.from_tensor(tensor))
        expect(back.readonly, "it takes read-only memory, and gives it back writable")


@_check
def lifetime(subject: Subject) -> None:
    """Memory lives as long as its last view, and is then released once."""
    memory = subject.tensor(_VALUES)
    memory.to_host()  # on a device, the values are then in place
    released: list[int] = []
    value = subject.backend.from_tensor(
        Tensor.wrap(memory.address, memory.info, device=memory.device, release=released.append)
    )
    gc.collect()
    expect(not released, "from_tensor does not keep the tensor alive")
    back = subject.backend.to_tensor(value)
    del value
    gc.collect()
    expect(not released, "to_tensor does not keep the value alive")
    del back
    deadline = time.monotonic() + 2  # a framework may let go on a thread of its own
    while not released and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    expect(len(released) == 1, "the memory is never released")


@_check
def casts(subject: Subject) -> None:
    """Casts have the one meaning."""
    floats = np.array([np.nan, np.inf, -1e9, -2.9, 2.9, 300], np.float32)
    cases = (
        (floats, dtypes.int8, [0, 127, -128, -2, 2, 127]),
        (floats, dtypes.int32, [0, 2**31 - 1, -(10**9), -2, 2, 300]),
        (floats, dtypes.bool, [True] * 6),
        (floats[1:3], dtypes.float8_e4m3fn, [448, -448]),
        (np.array([1 + 2**-11 + 2**-40]), dtypes.float16, [1 + 2**-10]),
        (np.array([257, -1], np.int32), dtypes.uint8, [1, 255]),
    )
    for array, dtype, wanted in cases:
        with case(f"{array.dtype} to {dtype}"):
            try:
                result = subject.backend.cast(subject.value(array), dtype)
            except UnsupportedError as error:
                expect(dtype.name in str(error) or array.dtype.name in str(error), str(error))
            else:
                subject.expect_values(result, np.array(wanted, dtype.numpy))


@_check
def reshaping(subject: Subject) -> None:
    """A dense value is reshaped without a copy."""
    backend, value = subject.backend, subject.value(_VALUES)
    reshaped = backend.reshape(value, (2, -1, 3))
    subject.expect_values(reshaped, _VALUES.reshape(2, 4, 3))
    tensor = backend.to_tensor(value)
    expect(
        backend.to_tensor(reshaped).address == tensor.address or backend.obstacles(tensor), "it makes a copy"
    )
    refusal(ArgumentError, backend.reshape, value, (5, 5))


@_check
def devices(subject: Subject) -> None:
    """A value reaches each device that is listed, and no other."""
    backend, value = subject.backend, subject.value(_VALUES)
    for device in backend.devices():
        with case(device):
            there = backend.to_device(value, device)
            expect(backend.to_tensor(there).device == device, "the value is elsewhere")
            subject.expect_values(backend.to_device(there, subject.home), _VALUES)
    message = refusal(DeviceError, backend.to_device, value, "hexagon:3")
    expect("hexagon:3" in message, "the error does not name the absent device")
