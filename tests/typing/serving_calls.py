"""The types that serving's calls give, which mypy and pyright check."""

from concurrent.futures import Future
from typing import assert_type

import numpy as np
import torch

import tensorway as tw
from tensorway import serving


def shared_memory(tensor: torch.Tensor, ours: tw.Tensor) -> None:
    with serving.SharedPool(1024) as pool:
        assert_type(pool, serving.SharedPool)
        assert_type(pool.put(tensor), tw.Tensor)
        assert_type(pool.put(ours, timeout=1), tw.Tensor)
        assert_type(pool.put(np.zeros(3, np.uint8)), tw.Tensor)
        assert_type(pool.put(b"bytes"), tw.Tensor)
        assert_type(pool.put({"x": tensor}), dict[str, tw.Tensor])
        assert_type(pool.empty((2, 3), "uint8"), tw.Tensor)
        assert_type(pool.empty(ours.info), tw.Tensor)
        assert_type(pool.available, int)
        pool.put(tensor, timeout="long")  # type: ignore[call-overload]


async def batching(model: tw.Model, tensor: torch.Tensor) -> None:
    async with serving.Batcher(model) as batcher:
        assert_type(await batcher(tensor), tw.Outputs)
        assert_type(batcher.submit({"x": tensor}), Future[tw.Outputs])
        assert_type(batcher.stats.mean_wait, float)
    assert_type(serving.collate([tensor]).rows, tuple[int, ...])


def protocol(tensor: torch.Tensor) -> None:
    message = serving.encode_request({"x": tensor})
    assert_type(message.compressed().body, bytes)
    assert_type(serving.decode_request(message.body, message.headers), serving.InferenceRequest)
    assert_type(serving.decode_response(message.body, message.headers), serving.InferenceResponse)
