"""Parts for the server that you already have: shared memory, batching and the Open Inference Protocol."""

from tensorway.serving._batching import Batch, collate, split
from tensorway.serving._errors import (
    MessageTooLargeError,
    PoolFullError,
    ProtocolError,
    RemoteError,
    SharedMemoryError,
    StaleHandleError,
)
from tensorway.serving._pool.pool import SharedPool
from tensorway.serving._protocol.decoding import RequestReader, decode_request, decode_response
from tensorway.serving._protocol.encoding import encode_error, encode_request, encode_response, model_metadata
from tensorway.serving._protocol.limits import Limits
from tensorway.serving._protocol.messages import InferenceRequest, InferenceResponse, Message

__all__ = [
    "Batch",
    "InferenceRequest",
    "InferenceResponse",
    "Limits",
    "Message",
    "MessageTooLargeError",
    "PoolFullError",
    "ProtocolError",
    "RemoteError",
    "RequestReader",
    "SharedMemoryError",
    "SharedPool",
    "StaleHandleError",
    "collate",
    "decode_request",
    "decode_response",
    "encode_error",
    "encode_request",
    "encode_response",
    "model_metadata",
    "split",
]

# A pickled error or function names its module, which must be one that every release has.
for _name in __all__:
    globals()[_name].__module__ = __name__
