"""One model of a comparison with its inputs, and the ways to look inside it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tensorway._compare import calls, runners
from tensorway._compare.difference import Array, Tolerance, as_array, measure
from tensorway._compare.graph import Graph
from tensorway._model import Model
from tensorway.core.errors import FileError, InputError, ModelError, UnsupportedError, gist
from tensorway.core.models.recording import Recording


@dataclass(slots=True)
class Side:
    model: Model
    inputs: dict[Any, Any]

    def results(self, model: Model | None = None) -> dict[str, Array]:
        return calls.arrays(calls.call(model or self.model, self.inputs), [])

    def activations(self) -> Recording | None:
        recorded = Recording()
        model = runners.recording(self.model, recorded)
        if model is None:
            return None
        calls.call(model, self.inputs)
        for each in recorded:
            each.value = as_array(each.name, each.value)
        return recorded

    def run_replacing(
        self, replacements: Mapping[str, Array], reads: bool
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """A `Run` for a model that is made of modules."""
        recorded = Recording(replacements, reads)
        results = self.results(runners.recording(self.model, recorded))
        if recorded.replacements:
            raise ModelError(f"the result of {next(iter(recorded.replacements))!r} could not be replaced")
        wanted = (each for each in recorded if reads and each.name in replacements)
        return results, {each.name: as_array(each.name, each.value) for each in wanted}

    def graph(self, modules: Collection[str] = ()) -> Graph:
        source = runners.onnx_source(self.model)
        if source is None:
            raise UnsupportedError(f"the layers of a model on {self.model.runtime} cannot be read")
        return Graph(self.model, source, modules)

    def check_file(self, results: Mapping[str, Array], tolerance: Tolerance) -> list[str]:
        """Refuses a model whose file is no longer what was loaded, and gives notes where that is in doubt.

        Nothing says when a caller's session or a file of weights was read, so there the results must tell.
        """
        path = runners.onnx_source(self.model)
        if not isinstance(path, str):
            return []
        if runners.is_rewritten(self.model):
            raise _not_loaded(path, "it has changed or gone since")

        def agrees(others: Mapping[str, Array], within: Tolerance) -> bool:
            return results.keys() == others.keys() and all(
                measure(name, each, others[name], within).ok for name, each in results.items()
            )

        try:
            stored = self.results(self.graph().load())
        except (OSError, FileError, InputError, ModelError) as error:
            cause = gist(error)
        else:
            if agrees(stored, Tolerance(0, 0)):
                return []
            is_near = agrees(stored, Tolerance()) and agrees(stored, tolerance)
            if is_near or (results.keys() == stored.keys() and not agrees(self.results(), Tolerance(0, 0))):
                return [
                    f"{path!r} does not give exactly the loaded model's results. "
                    "If it was overwritten since, the layers are those of the new file."
                ]
            cause = "it gives other results"
        raise _not_loaded(path, cause)


def _not_loaded(path: str, cause: str) -> ModelError:
    return ModelError(
        f"its layers are read from {path!r}, which is no longer the model that was loaded: {cause}. "
        "Load it again, or make the Model from the file's bytes."
    )
