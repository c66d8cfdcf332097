"""Opens a .tflite model and picks its signature, or says why not."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from tensorway import ArgumentError, Device, DeviceError, ModelError, Runner, Runtime, UnsupportedError
from tensorway.adapters.litert.runner import Graph, InterpreterRunner
from tensorway.plugins import gist, type_name

_DEFAULT = "serving_default"


class LiteRtRuntime(Runtime):
    name = "litert"

    def load(self, source: object, device: Device, options: object) -> Runner:
        if device != "cpu":
            raise DeviceError(f"cannot run on {device}: tensorway runs LiteRT on the CPU only")
        if not isinstance(options, Mapping | None):
            raise ArgumentError(f"options must be a dict, not a {type_name(options)}")
        keywords = dict(options or {})
        signature = keywords.pop("signature", None)
        content, label = _read(source)
        if content[4:8] != b"TFL3":
            raise ModelError(f"cannot load {label}: it is no LiteRT model")
        threads = keywords.get("num_threads")
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ArgumentError(f"num_threads must be an integer above 0, not {threads!r}")
        try:
            interpreter = Interpreter(model_content=content, **keywords)
        except TypeError as error:
            raise ArgumentError(
                f"options are `signature` and the keywords of LiteRT's Interpreter: {gist(error)}"
            ) from None
        except (ValueError, RuntimeError) as error:
            raise ModelError(
                f"cannot load {label}: it is truncated or damaged, or needs what LiteRT lacks ({gist(error)})"
            ) from error
        return InterpreterRunner(interpreter, _graph(schema.Model.GetRootAs(content), signature))


def _read(source: object) -> tuple[bytes, str]:
    if isinstance(source, bytes):
        return source, f"these {len(source)} bytes"
    if not isinstance(source, str | os.PathLike):
        raise UnsupportedError(
            f"LiteRT runs a .tflite path or bytes, not a {type_name(source)}. Convert it first."
        )
    path = os.fsdecode(source)
    # LiteRT would map the file, and saving over it would then change the weights, or end the process.
    return Path(path).read_bytes(), repr(path)


def _items(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(at) for at in range(getattr(table, f"{field}Length")())]


def _graph(model: Any, wanted: object) -> Graph:
    """From the file, since the interpreter sorts a signature's names, and so puts args_10 before args_2."""
    signatures = {each.SignatureKey().decode(): each for each in _items(model, "SignatureDefs")}
    if wanted is None and len(signatures) == 1:
        (wanted,) = signatures
    key = _DEFAULT if wanted is None else wanted
    signature = signatures.get(key) if isinstance(key, str) else None
    if signature is None and (signatures or wanted is not None):
        raise ArgumentError(
            f"the model has no signature {key!r}. It has: {', '.join(signatures) or 'none'}. Pick one with "
            "options={'signature': name} (--option signature=NAME on the command line)."
        )
    index = signature.SubgraphIndex() if signature else 0
    subgraph = model.Subgraphs(index)

    def ports(field: str) -> dict[str, int]:
        if signature:
            return {each.Name().decode(): each.TensorIndex() for each in _items(signature, field)}
        found: dict[str, int] = {}
        for at, tensor in enumerate(_items(subgraph, field)):
            name = (subgraph.Tensors(tensor).Name() or b"").decode(errors="replace")
            found[name if name and name not in found else f"{field.lower()[:-1]}_{at}"] = tensor
        return found

    has_state = any(each.IsVariable() for each in _items(subgraph, "Tensors"))
    return Graph(index, ports("Inputs"), ports("Outputs"), has_state)


RUNTIME = LiteRtRuntime()
