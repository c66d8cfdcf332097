"""transformers: the conventions of its models' arguments, and the KV cache of those that generate."""

from typing import Any

from transformers import GenerationMixin, PreTrainedModel

from tensorway.adapters.transformers import decoding
from tensorway.adapters.transformers.arguments import Conventions, whole
from tensorway.core.errors import ExportError
from tensorway.core.models.bridging import Arguments, Plan, Workshop


def plan(module: Any, arguments: Arguments, axes: object, workshop: Workshop) -> Plan | None:
    """None for a single layer, which follows none of a model's conventions."""
    if not isinstance(module, PreTrainedModel):
        return None
    if str(module.dtype) == "torch.bfloat16":  # as many checkpoints load, and the export would take minutes
        raise ExportError(
            "ONNX Runtime cannot run a bfloat16 model on the CPU, where exports are checked. "
            "Load it with dtype=torch.float32, or call its float()."
        )
    given, _ = Conventions(module).read(arguments)
    # With labels or a cache of the caller's own, the example asks for that call and not for generation.
    if isinstance(module, GenerationMixin) and given.keys().isdisjoint(("labels", "cache")):
        return decoding.plan(module, given, axes, workshop)
    forward, example = whole("", module, given, axes, workshop)
    return Plan({"": forward}, lambda either, call: either(**call), example)
