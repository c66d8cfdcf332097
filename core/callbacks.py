"""Every Python function that the native module calls by name. It also calls backends and Metadata."""

# ruff: noqa: F401

from tensorway.core.backends.neutral import DLPACK_CONSUMER
from tensorway.core.backends.registry import backend, importer_of
from tensorway.core.copy.reasons import reasons_for
from tensorway.core.copy.tracing import check, record, record_overlap
from tensorway.core.devices.drivers import require as require_driver
from tensorway.core.devices.moves import allocate, copy_on_device, plan_move, require_kernel
from tensorway.core.errors import located, type_name
from tensorway.core.exchange.containers import children_of, has_children, is_foreign_tensor, with_children
from tensorway.core.exchange.dlpack import lend_to_consumer
from tensorway.core.exchange.foreign import on_producers_stream, on_stream, why_no_tensor
from tensorway.core.exchange.python_values import fits
from tensorway.core.exchange.tables import filler, is_column, with_nulls_filled
from tensorway.core.tensors.memory import new_storage
from tensorway.core.types.device import from_dlpack as device_from_dlpack
from tensorway.core.types.device import to_dlpack as device_to_dlpack
from tensorway.core.types.dtypes import dtype
from tensorway.core.types.formats.yuv import check_holds_chroma
from tensorway.core.types.info import info_of
from tensorway.core.types.shapes import numbers
