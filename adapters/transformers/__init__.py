"""transformers: the conventions of its models' arguments, and the KV cache of those that generate."""

import copy
from typing import Any

from transformers import GenerationMixin

from tensorway.adapters.transformers import decoding
from tensorway.adapters.transformers.arguments import Conventions, whole
from tensorway.core.models.bridging import Arguments, Plan, Workshop


def plan(module: Any, arguments: Arguments, axes: object, workshop: Workshop) -> Plan:
    given, _ = Conventions(module).read(arguments)
    # With labels or a cache of the caller's own, the example asks for that call and not for generation.
    if isinstance(module, GenerationMixin) and given.keys().isdisjoint(("labels", "cache")):
        return decoding.plan(module, given, axes, workshop)
    forward, example = whole("", module, given, axes, workshop)
    return Plan({"": forward}, lambda either: either(**copy.deepcopy(example)))
