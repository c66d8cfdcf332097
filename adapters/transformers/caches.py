"""Moves keys and values between transformers' Cache objects and a graph's inputs and outputs, uncopied."""

from collections.abc import Sequence
from typing import Any

from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from tensorway.core.errors import ExportError, InputError, type_name

_GROWING = (DynamicLayer, DynamicSlidingWindowLayer)


def new(has_encoder: bool) -> Any:
    return EncoderDecoderCache(DynamicCache(), DynamicCache()) if has_encoder else DynamicCache()


def halves(cache: Any) -> tuple[Any, Any]:
    """Self-attention's cache, and cross-attention's or None."""
    if isinstance(cache, EncoderDecoderCache):
        return cache.self_attention_cache, cache.cross_attention_cache
    return cache, None


def require_exportable(cache: Any) -> None:
    """For the cache that the original model made."""
    for half in halves(cache)[: 1 + isinstance(cache, EncoderDecoderCache)]:
        odd = (
            [each for each in half.layers if type(each) not in _GROWING]
            if type(half) is DynamicCache
            else [half]
        )
        if odd:
            raise ExportError(
                f"bridge handles a cache of keys and values, and this model's is a {type_name(odd[0])}"
            )


def read(half: Any) -> list[Any]:
    """Each layer's keys, then its values. Nothing if the cache is empty."""
    if type(half) is not DynamicCache or half.offloading:
        kind = "an offloaded one" if type(half) is DynamicCache else f"a {type_name(half)}"
        raise InputError(f"argument 'cache': the export takes a DynamicCache, not {kind}")
    tensors: list[Any] = []
    for layer in half.layers:
        if type(layer) not in _GROWING:
            raise InputError(f"argument 'cache': the export cannot take a {type_name(layer)}")
        if layer.is_initialized:
            if layer.is_sliding and layer.get_seq_length() != layer.keys.shape[-2]:
                raise InputError("argument 'cache' has dropped tokens that the export needs")
            tensors += (layer.keys, layer.values)
    return tensors if tensors and tensors[0].numel() else []


def write(half: Any, tensors: Sequence[Any]) -> None:
    """Each layer becomes a full one. The mask applies a sliding window, so one graph serves all lengths."""
    layers = half.layers
    for index in range(len(tensors) // 2):
        if index == len(layers) or layers[index].is_sliding:
            layers[index : index + 1] = [DynamicLayer()]
        layer = layers[index]
        layer.keys, layer.values = tensors[2 * index], tensors[2 * index + 1]
        if not layer.is_initialized:  # its own way to start would copy the tensors
            layer.device, layer.is_initialized = layer.keys.device, True


def write_cross(cache: Any, tensors: Sequence[Any]) -> None:
    write(cache.cross_attention_cache, tensors)
    cache.is_updated.update(dict.fromkeys(range(len(tensors) // 2), True))


def held(half: Any) -> list[Any]:
    """As `read`, for a cache that is being traced, whose lengths must not be asked."""
    return [each for layer in half.layers if layer.is_initialized for each in (layer.keys, layer.values)]
