"""A Model as another framework's layer uses it: with its checks and conversions around gradients too."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tensorway._model.turns import failure, kept
from tensorway.core import _native
from tensorway.core.backends import registry
from tensorway.core.copy.reasons import Reason
from tensorway.core.errors import TensorwayError, UnsupportedError
from tensorway.core.models.gradients import Gradients, Place, Pullback, places, replaced
from tensorway.core.models.runtime import copy_of
from tensorway.core.types import dtypes

_UNWATCHED = Reason("the backward pass reads it, and autograd would not notice a change", "saved", asked=True)


class ModelLayer:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.runtime: str = model.runtime
        self.inputs: Sequence[Any] = model.inputs
        self.has_gradients = type(model._runner).vjp is not Gradients.vjp

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
        values: dict[Any, Any] = self._model._signature.bind(args, kwargs)
        return values

    def run(self, inputs: dict[Any, Any], returns: str) -> dict[str, Any]:
        return dict(self._model._run(inputs, registry.backend(returns)).items())

    def parameters(self) -> dict[str, Any]:
        return dict(self._model._runner.parameters())

    def vjp(
        self,
        inputs: dict[Any, Any],
        wanted: Collection[Place | str],
        parameters: Mapping[str, Any],
        returns: str,
    ) -> tuple[dict[str, Any], Pullback]:
        model, target = self._model, registry.backend(returns)
        if loose := {at: each for at, each in places(inputs).items() if _may_change(each, target)}:
            inputs = replaced(inputs, {at: copy_of(each, _UNWATCHED) for at, each in loose.items()})
        backend, feeds = model._signature.backend, model._signature.feeds(inputs, {})
        weights = {name: _native.hand_off(each, backend) for name, each in parameters.items()}
        wanted = [key for key in wanted if isinstance(key, str) or key[0] in feeds]  # less the ignored ones

        def forward() -> tuple[dict[str, Any], Pullback]:
            results, pullback = model._runner.vjp(feeds, wanted, weights)
            return kept(model._runner, results), pullback

        results, pullback = self._guarded(feeds, forward)

        def pull(cotangents: Mapping[Place, Any]) -> dict[Place | str, Any]:
            given = {key: _native.hand_off(_real(each), backend) for key, each in cotangents.items()}
            gradients = self._guarded(feeds, lambda: kept(model._runner, pullback(given)))
            return {key: _native.deliver(_real(each), target, False) for key, each in gradients.items()}

        def delivered(name: str, value: object) -> Any:
            if name in model._tensor_outputs:
                return _native.deliver(value, target, False)
            return model._deliver_other(name, value, target, False)

        return {name: delivered(name, value) for name, value in results.items()}, pull

    def no_gradients(self, advice: str) -> UnsupportedError:
        return UnsupportedError(
            f"a gradient was asked of a model on {self.runtime}, which has none. {advice}"
        )

    def _guarded(self, feeds: dict[Any, Any], function: Callable[[], Any]) -> Any:
        try:
            return self._model._turns.guarded(lambda *_: function())(None, None)
        except TensorwayError:
            raise
        except Exception as error:
            raise failure(error, feeds) from error

    def __repr__(self) -> str:
        return repr(self._model)


def _may_change(tensor: object, caller: object) -> bool:
    """A layer's framework watches over its own tensors until the backward pass, and over no others."""
    backend = _native.backend_of(tensor)
    return backend is not caller and not (backend and backend.immutable)


def _real(gradient: Any) -> Any:
    if _native.describe(gradient)[0].dtype in dtypes.COMPLEX:
        raise UnsupportedError(
            "complex gradients do not cross frameworks, as PyTorch's are the conjugates of JAX's. "
            "Pass the real and imaginary parts apart."
        )
    return gradient
