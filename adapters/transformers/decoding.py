"""A model that generates, as one graph for each step and, with an encoder, two that run once.

The step takes the cache and returns it longer. A prompt is a step whose cache has length 0.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorway.adapters.transformers import caches
from tensorway.adapters.transformers.arguments import Conventions, agree, ignores_mask, whole
from tensorway.core.errors import ArgumentError, ExportError, InputError, ModelError
from tensorway.core.models.bridging import Arguments, Forward, Plan, Workshop

_BATCH, _PAST, _NEW = 2, 4, 3
"""The lengths that are traced. The caller's prompt gives only the tokens."""

_LARGEST_TABLE = 2048
"""A cache longer than this is not made just to learn whether the model accepts it."""

_EDGES = ({"past": 0}, {"batch": 1, "seq": 1}, {"batch": 1, "seq": 1, "past": 0}, {"seq": 1, "past": 1})


def _counted(mask: Any, length: int) -> Any:
    return (mask.new_ones(mask.shape).cumsum(-1) - 1)[:, -length:].contiguous()


def _unmasked(mask: Any, length: int) -> Any:
    return (mask.cumsum(-1) * mask - 1)[:, -length:].contiguous()


def _long(ids: Any) -> Any:
    """Floats are left for Model to refuse."""
    return ids if ids.dtype.itemsize == 8 or ids.is_floating_point() else ids.long()


def _tiled(tensor: Any, rows: int, columns: int | None = None) -> Any:
    tensor = tensor.repeat(rows, *[1] * (tensor.ndim - 1))[:rows]
    return tensor if columns is None else tensor.repeat(1, columns)[:, :columns].contiguous()


def _flat(prefix: str, tensors: list[Any]) -> dict[str, Any]:
    return {
        f"{prefix}_{index // 2}_{('key', 'value')[index % 2]}": each for index, each in enumerate(tensors)
    }


class Decoder:
    """The `forward` of a bridged model that generates. It keeps neither the original nor any state."""

    def __init__(self, module: Any) -> None:
        self.conventions = Conventions(module)
        self.has_encoder = bool(module.config.is_encoder_decoder)
        prefix = "decoder_" if self.has_encoder else ""
        self.ids, self.mask, self.positions = (
            prefix + each for each in ("input_ids", "attention_mask", "position_ids")
        )
        self.takes = self.conventions.parameters & {self.mask, self.positions, "logits_to_keep"}
        self.usual_positions: Callable[[Any, int], Any] | None = None
        """What the model takes for the positions if it is given none."""
        self.table: int | None = None
        """The number of positions, if the model fails beyond them. OpenVINO 2026.5 would read zeros there."""
        self.empty: dict[str, Any] = {}
        self.present: list[str] = []
        self.cross: list[str] = []
        self.result_type: Any = None
        self.step: Forward
        self.encode: Forward
        self.project: Forward
        """From the encoder's output to cross-attention's keys and values."""
        self.encoder_type: Any = None
        self.encoder_inputs: set[str] = set()
        self.masks_source = self.ignores_mask = False

    def __call__(self, arguments: Arguments) -> Any:
        given, return_dict = self.conventions.read(arguments)
        uses_cache = given.pop("use_cache", self.conventions.defaults["use_cache"])
        cache = given.pop("cache", None)
        if cache is None:
            cache = caches.new(self.has_encoder)
        own, other = caches.halves(cache)
        past = caches.read(own)
        if (other is not None) != self.has_encoder or len(past) not in (0, len(self.empty)):
            raise InputError("argument 'cache' was made by another kind of model")
        ids: Any = given.get(self.ids)
        if getattr(ids, "ndim", None) != 2 or not hasattr(ids, "new_ones"):
            lacked = [name for name in given if name.endswith(("embeds", "labels"))]
            raise InputError(
                (f"the export lacks the argument {lacked[0]!r}, and " if lacked else "the export ")
                + f"needs {self.ids!r}, a PyTorch tensor of shape [batch, tokens]"
            )
        self._complete(given, ids, past[0].shape[-2] if past else 0)
        fields, cross = self._add_source(given, other) if self.has_encoder else ({}, [])
        if not past:
            past = [each.new_empty((len(ids), *each.shape[1:])) for each in self.empty.values()]
        given.update(zip(self.empty, past, strict=True))

        results = self.step(given)
        caches.write(own, [results.pop(name) for name in self.present])
        if cross:
            caches.write_cross(cache, cross)
        result = self.result_type(**results, **fields, cache=cache if uses_cache else None)
        return result if return_dict else result.to_tuple()

    def _complete(self, given: Arguments, ids: Any, past: int) -> None:
        """Makes tensors of what the model would work out for itself."""
        given[self.ids] = ids = _long(ids)
        batch, length = ids.shape
        mask = given.get(self.mask)
        # NumPy makes small arrays faster than PyTorch does, and the graph takes either.
        mask = np.ones((batch, past + length), np.int64) if mask is None else mask.long()
        if mask.shape != (batch, past + length):
            raise InputError(
                f"argument {self.mask!r} has shape {list(mask.shape)}, but the export needs "
                f"{[batch, past + length]}: a row for each sequence, over its cached and its new tokens"
            )
        if self.mask in self.takes:
            given[self.mask] = mask
        if self.positions in self.takes:
            positions = given.get(self.positions)
            if positions is None and self.usual_positions:
                given[self.positions] = self.usual_positions(
                    ids.new_tensor(mask) if isinstance(mask, np.ndarray) else mask, length
                )
            elif positions is not None and len(positions) == 1 < batch:
                given[self.positions] = _tiled(positions, batch)
        if self.table and past + length > self.table:
            last = int(given[self.positions].max()) if self.positions in given else past + length - 1
            if last >= self.table:
                raise InputError(
                    f"the model has {self.table} positions, and the call reaches position {last}"
                )
        if "logits_to_keep" in self.takes and isinstance(keep := given.get("logits_to_keep", 0), int):
            given["logits_to_keep"] = np.arange(length, dtype=np.int64)[-keep:]

    def _add_source(self, given: Arguments, half: Any) -> tuple[dict[str, Any], list[Any]]:
        """The result's fields about the encoder, and cross-attention's keys and values if they are new."""
        encoded, mask = given.pop("encoder_outputs", None), given.pop("attention_mask", None)
        # As in the original, the encoder's inputs count for nothing once its output is given.
        inputs = {name: given.pop(name) for name in self.encoder_inputs if name in given}
        if encoded is None:
            flags = {name: value for name, value in given.items() if name.startswith("output_")}
            encoded = self.encode(inputs | flags | {"attention_mask": mask, "return_dict": True})
        given["source"] = source = encoded[0]
        if self.masks_source:
            given["attention_mask"] = (
                source.new_ones(source.shape[:2]).long() if mask is None else mask.long()
            )
        elif mask is not None and not self.ignores_mask:
            given["attention_mask"] = mask  # which the step refuses by name
        held = caches.read(half)
        if len(held) not in (0, len(self.cross)):
            raise InputError("argument 'cache' was made by another kind of model")
        cross = held or self.project({"source": source})
        given.update(zip(self.cross, cross, strict=True))
        fields = {"encoder_last_hidden_state": source}
        if hasattr(encoded, "keys"):
            fields |= {
                f"encoder_{name}": encoded[name]
                for name in ("hidden_states", "attentions")
                if name in encoded
            }
        return fields, [] if held else cross


def plan(module: Any, given: Arguments, axes: object, workshop: Workshop) -> Plan:
    decoder = Decoder(module)
    if "cache" not in decoder.conventions.parameters:
        raise ExportError(
            "bridge handles a cache of keys and values, and this model's forward takes no cache"
        )
    if axes is not None and not decoder.has_encoder:
        raise ArgumentError("a decoder's batch size and lengths are always dynamic. Leave dynamic_axes out.")
    given.pop("use_cache", None)
    for name in (decoder.mask, decoder.positions, "logits_to_keep"):  # these are always inputs
        given.pop(name, None)
    fixed = {name: value for name, value in given.items() if not hasattr(value, "shape")}
    forwards: dict[str, Forward] = {"": decoder}
    context: Arguments = {}
    if decoder.has_encoder:
        encoder = module.get_encoder()
        inputs = {name: value for name, value in given.items() if not name.startswith("decoder_")}
        decoder.encode, inputs = whole("encoder", encoder, inputs, axes, workshop)
        forwards[next(path for path, part in module.named_modules() if part is encoder)] = decoder.encode
        inputs = {name: value if name in fixed else _tiled(value, _BATCH) for name, value in inputs.items()}
        context = _prepare_source(decoder, module, inputs, fixed, workshop)
        per_token = {decoder.ids: _some_tokens(module, context["source"])}
    else:
        inputs, per_token = {}, _per_token(given, fixed)

    tokens = {name: _tiled(each, _BATCH, _PAST + _NEW) for name, each in per_token.items()}
    decoder.step = _export_step(decoder, module, tokens, context, fixed, workshop)
    return Plan(forwards, lambda either, others: _trial(either, decoder, tokens, others), inputs | fixed)


def _per_token(given: Arguments, fixed: Arguments) -> Arguments:
    tensors = {name: value for name, value in given.items() if name not in fixed}
    ids = tensors.get("input_ids")
    if ids is None or ids.ndim != 2 or not ids.numel():
        raise ArgumentError(
            "the example needs 'input_ids' of shape [batch, tokens], as a tokenizer gives them"
        )
    if others := [name for name, each in tensors.items() if each.shape != ids.shape]:
        raise ExportError(
            f"bridge handles decoders of text alone, and {others[0]!r} is not one value per token"
        )
    return tensors | {"input_ids": ids.long()}


def _some_tokens(module: Any, like: Any) -> Any:
    vocabulary = module.config.get_text_config(decoder=True).vocab_size
    return like.new_ones((1, _PAST + _NEW)).long().cumsum(-1).mul(7) % vocabulary


def _prepare_source(
    decoder: Decoder, module: Any, inputs: Arguments, fixed: Arguments, workshop: Workshop
) -> Arguments:
    """Exports cross-attention's projections, and gives the step's inputs that come from the encoder."""
    encoded = workshop.run(module, lambda it: it.get_encoder()(**inputs, return_dict=True))
    encoder_type, source, ids = type(encoded), encoded[0], decoder.ids
    decoder.encoder_type = encoder_type
    decoder.encoder_inputs = inputs.keys() - fixed.keys() - {"attention_mask"}

    def project(model: Any, source: Any) -> list[Any]:
        # The exporter drops the rest of the decoder, as no output depends on it.
        cache, tokens = caches.new(True), source.new_zeros((source.shape[0], 2)).long()
        model(
            **{ids: tokens},
            encoder_outputs=encoder_type(last_hidden_state=source),
            cache=cache,
            use_cache=True,
        )
        return caches.held(cache.cross_attention_cache)

    call = {ids: _tiled(_some_tokens(module, source), _BATCH), "encoder_outputs": encoded}
    caches.require_exportable(
        workshop.run(module, lambda it: it(**call, use_cache=True, return_dict=True)).cache
    )
    cross = _flat("cross", workshop.run(module, lambda it: project(it, source)))
    decoder.cross = list(cross)
    decoder.project = workshop.export("cross", module, {"source": source}, {0: "batch", 1: "source"}, project)
    decoder.ignores_mask = ignores_mask(workshop, module, call)
    decoder.masks_source = "attention_mask" in inputs and not decoder.ignores_mask
    mask = {"attention_mask": inputs["attention_mask"].long()} if decoder.masks_source else {}
    if mask and mask["attention_mask"].shape != source.shape[:2]:
        raise ExportError("bridge cannot follow how this encoder shortens 'attention_mask'. Leave it out.")
    return {"source": source} | mask | cross


def _call(decoder: Decoder, model: Any, arguments: Arguments) -> Any:
    """Calls the original as a step's graph is called."""
    given = {name: value for name, value in arguments.items() if name not in (*decoder.empty, *decoder.cross)}
    if "cache" not in given:
        given["cache"] = cache = caches.new(decoder.has_encoder)
        caches.write(
            caches.halves(cache)[0], [arguments[name] for name in decoder.empty if name in arguments]
        )
        if decoder.has_encoder:
            caches.write_cross(cache, [arguments[name] for name in decoder.cross])
    if decoder.has_encoder:
        given["encoder_outputs"] = decoder.encoder_type(last_hidden_state=given.pop("source"))
    return model(**given, use_cache=True, return_dict=True)


def _export_step(
    decoder: Decoder, module: Any, tokens: Arguments, context: Arguments, fixed: Arguments, workshop: Workshop
) -> Forward:
    def run(arguments: Arguments) -> Any:
        return workshop.run(module, lambda it: _call(decoder, it, arguments | context | fixed))

    start = {name: each[:, :_PAST] for name, each in tokens.items()}
    caches.require_exportable(getattr(run(start | {"cache": None}), "cache", None))
    first = run(start)
    past = _flat("past", caches.held(caches.halves(first.cache)[0]))
    decoder.result_type = type(first)
    decoder.empty = {
        name: each.new_empty((*each.shape[:-2], 0, each.shape[-1])) for name, each in past.items()
    }
    decoder.present = list(_flat("present", list(past.values())))

    ones = tokens[decoder.ids].new_ones((_BATCH, _PAST + _NEW))
    example = {name: each[:, _PAST:].contiguous() for name, each in tokens.items()}
    axes: dict[str, tuple[str, ...]] = dict.fromkeys([*example, decoder.positions], ("batch", "seq"))
    if decoder.positions in decoder.takes:
        padded = example | context | fixed | past | {decoder.mask: _left_padded(ones)}
        for rule in (_counted, _unmasked):
            placed = padded | {decoder.positions: rule(padded[decoder.mask], _NEW)}
            calls = (lambda it, each=each: _call(decoder, it, each).logits for each in (padded, placed))
            if agree(workshop, module, *calls):
                decoder.usual_positions = rule
                break
    optional = {
        decoder.mask: ones,
        decoder.positions: _counted(ones, _NEW),
        "logits_to_keep": ones.new_tensor([0, -1]),
    }
    example |= {name: value for name, value in optional.items() if name in decoder.takes} | context | past
    decoder.table = _position_table(decoder, module, example | fixed, workshop)
    axes |= dict.fromkeys(("source", "attention_mask"), ("batch", "source"))
    axes |= {decoder.mask: ("batch", "past+seq"), "logits_to_keep": ("kept",)}
    dynamic = {name: dict(enumerate(labels)) for name, labels in axes.items() if name in example}
    dynamic |= {name: {0: "batch", -2: "past"} for name in past}
    dynamic |= {name: {0: "batch", -2: "source"} for name in decoder.cross}

    def step(model: Any, **arguments: Any) -> dict[str, Any]:
        result = _call(decoder, model, arguments)
        present = caches.held(caches.halves(result.cache)[0])
        fields = {
            name: each for name, each in result.items() if name != "cache" and not name.startswith("encoder_")
        }
        return fields | dict(zip(decoder.present, present, strict=True))

    edges = [each | {"kept": 1} if "logits_to_keep" in example else each for each in _EDGES]
    return workshop.export("", module, example | fixed, dynamic, step, edges)


def _position_table(decoder: Decoder, module: Any, example: Arguments, workshop: Workshop) -> int | None:
    size: int = getattr(module.config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
    if decoder.positions in example:
        beyond = {decoder.positions: example[decoder.positions] + size}
    elif 0 < size <= _LARGEST_TABLE:
        shapes = {name: (*each.shape[:-2], size, each.shape[-1]) for name, each in decoder.empty.items()}
        beyond = {name: example[name].new_zeros(shape) for name, shape in shapes.items()} | {
            decoder.mask: None
        }
    else:
        return None
    try:
        workshop.run(module, lambda it: _call(decoder, it, example | beyond))
    except ModelError:
        return size
    return None


def _left_padded(ones: Any) -> Any:
    mask = ones.clone()
    mask[0, :2] = 0
    return mask


def _trial(model: Any, decoder: Decoder, tokens: Arguments, others: Arguments) -> dict[str, Any]:
    """A left-padded prompt and the steps after it, with the cache that the model makes for itself."""
    mask = _left_padded(tokens[decoder.ids].new_ones((_BATCH, _PAST + _NEW)))
    positions = _unmasked(mask, _PAST + _NEW).clamp(min=0)
    cache, logits = None, {}
    for start, end in ((0, _PAST), *((at, at + 1) for at in range(_PAST, _PAST + _NEW))):
        given = {name: each[:, start:end].contiguous() for name, each in tokens.items()}
        optional = {decoder.mask: mask[:, :end], decoder.positions: positions[:, start:end]}
        given |= {name: value.contiguous() for name, value in optional.items() if name in decoder.takes}
        result = model(**given, **others, cache=cache, use_cache=True, return_dict=True)
        cache, logits[f"logits after {end} tokens"] = result.cache, result.logits[:, -1]
    return logits
