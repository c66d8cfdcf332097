"""Move tensors and models between NumPy, PyTorch, ONNX Runtime and others, safely and without copies."""

import importlib as _importlib
import typing as _typing

from tensorway import _stored_names
from tensorway._bridge import bridge
from tensorway._compare import Report, compare
from tensorway._convert import (
    Explanation,
    as_tensor,
    backend,
    backend_of,
    cast,
    convert,
    explain,
    from_dlpack,
    reshape,
    to_device,
)
from tensorway._export import export_onnx
from tensorway._files import load, save
from tensorway._model import Model
from tensorway.core._native import Storage
from tensorway.core.backends.base import Backend
from tensorway.core.copy.reasons import Reason
from tensorway.core.copy.threads import get_num_threads, set_num_threads
from tensorway.core.copy.tracing import Copy, no_copies, trace_copies
from tensorway.core.errors import (
    ArgumentError,
    ClosedError,
    CopyRequiredError,
    DeviceError,
    ExchangeError,
    ExportError,
    FileError,
    InputError,
    MissingFrameworkError,
    ModelError,
    ModelNotFoundError,
    ModelTimeoutError,
    NoSuchFileError,
    NoSuchOutputError,
    OutOfMemoryError,
    OutOfRangeError,
    PluginError,
    TensorwayError,
    UnsupportedError,
)
from tensorway.core.models.runtime import Runner, RunOptions, Runtime, ValueInfo
from tensorway.core.tensors.memory import Requirements
from tensorway.core.tensors.normalize import normalize
from tensorway.core.tensors.tensor import Tensor, TensorData, empty, zeros
from tensorway.core.types.device import Device
from tensorway.core.types.dtypes import (
    DType,
    bfloat16,
    complex64,
    complex128,
    dtype,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    int2,
    int4,
    int8,
    int16,
    int32,
    int64,
    uint2,
    uint4,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tensorway.core.types.dtypes import bool as bool  # not in __all__, where it would hide the built-in
from tensorway.core.types.info import TensorInfo
from tensorway.core.types.outputs import Outputs
from tensorway.core.types.quant import Quant

__version__ = "0.3.0"

__all__ = [
    "ArgumentError",
    "Backend",
    "ClosedError",
    "Copy",
    "CopyRequiredError",
    "DType",
    "Device",
    "DeviceError",
    "ExchangeError",
    "Explanation",
    "ExportError",
    "FileError",
    "InputError",
    "MissingFrameworkError",
    "Model",
    "ModelError",
    "ModelNotFoundError",
    "ModelTimeoutError",
    "NoSuchFileError",
    "NoSuchOutputError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Outputs",
    "PluginError",
    "Quant",
    "Reason",
    "Report",
    "Requirements",
    "RunOptions",
    "Runner",
    "Runtime",
    "Storage",
    "Tensor",
    "TensorData",
    "TensorInfo",
    "TensorwayError",
    "UnsupportedError",
    "ValueInfo",
    "as_tensor",
    "backend",
    "backend_of",
    "bfloat16",
    "bridge",
    "cast",
    "compare",
    "complex64",
    "complex128",
    "convert",
    "dtype",
    "empty",
    "explain",
    "export_onnx",
    "float4_e2m1fn",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float16",
    "float32",
    "float64",
    "from_dlpack",
    "get_num_threads",
    "int2",
    "int4",
    "int8",
    "int16",
    "int32",
    "int64",
    "load",
    "no_copies",
    "normalize",
    "reshape",
    "save",
    "set_num_threads",
    "to_device",
    "trace_copies",
    "uint2",
    "uint4",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "zeros",
]

_stored_names.keep({name: globals()[name] for name in __all__})

if _typing.TYPE_CHECKING:
    from tensorway import plugins as plugins
    from tensorway import serving as serving
    from tensorway import testing as testing
else:

    def __getattr__(name):
        if name in ("plugins", "serving", "testing"):  # loaded on first use: most programs never need them
            return _importlib.import_module(f"tensorway.{name}")
        raise AttributeError(f"module 'tensorway' has no attribute {name!r}")
