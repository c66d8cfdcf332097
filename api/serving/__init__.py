"""Parts for the server that you already have: shared memory, batching and the Open Inference Protocol."""

from tensorway.serving._batching.batcher import Batcher
from tensorway.serving._batching.collating import Batch, collate
from tensorway.serving._batching.queueing import BatcherStats
from tensorway.serving._batching.splitting import split
from tensorway.serving._errors import (
    MessageTooLargeError,
    PoolFullError,
    ProtocolError,
    QueueFullError,
    RemoteError,
    RequestExpiredError,
    SharedMemoryError,
    StaleHandleError,
)
from tensorway.serving._pool.pool import SharedPool
from tensorway.serving._protocol.decoding import RequestReader, decode_request, decode_response
from tensorway.serving._protocol.encoding import encode_request, encode_response
from tensorway.serving._protocol.grpc import (
    decode_grpc_request,
    decode_grpc_response,
    encode_grpc_request,
    encode_grpc_response,
)
from tensorway.serving._protocol.limits import Limits
from tensorway.serving._protocol.messages import InferenceRequest, InferenceResponse, Message
from tensorway.serving._protocol.metadata import model_metadata
from tensorway.serving._protocol.statuses import encode_error, encode_grpc_error

__all__ = [
    "Batch",
    "Batcher",
    "BatcherStats",
    "InferenceRequest",
    "InferenceResponse",
    "Limits",
    "Message",
    "MessageTooLargeError",
    "PoolFullError",
    "ProtocolError",
    "QueueFullError",
    "RemoteError",
    "RequestExpiredError",
    "RequestReader",
    "SharedMemoryError",
    "SharedPool",
    "StaleHandleError",
    "collate",
    "decode_grpc_request",
    "decode_grpc_response",
    "decode_request",
    "decode_response",
    "encode_error",
    "encode_grpc_error",
    "encode_grpc_request",
    "encode_grpc_response",
    "encode_request",
    "encode_response",
    "model_metadata",
    "split",
]

# A pickled error or function names its module, which must be one that every release has.
for _name in __all__:
    globals()[_name].__module__ = __name__
