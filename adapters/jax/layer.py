"""A Model as a JAX function, which XLA calls back on the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

import tensorway as tw
from tensorway import InputError, ModelError, Outputs, UnsupportedError
from tensorway.adapters.jax.values import KeyOrder, canonical, require_fit, to_jax
from tensorway.plugins import Layer, Place, places, replaced, tensors_in, type_name

_MAX_PROGRAMS = 256
_MASKED = 1e3
"""A larger output may be a mask, such as -1e9, which says nothing of the others' rounding errors."""

jax.tree_util.register_pytree_node(
    Outputs,
    lambda outputs: (outputs.values(), tuple(outputs.keys())),
    lambda names, values: Outputs.from_items(dict(zip(names, values, strict=True))),
)


class ModelFunction:
    """Called as the Model is. It returns a lone output as it is, and several as Outputs."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._programs: dict[object, _Program] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.apply({}, *args, **kwargs)

    def parameters(self) -> dict[str, jax.Array]:
        """A copy of each weight that requires grad, by name."""
        own = self._layer.parameters()
        return {name: tw.convert(each, "jax", copy=True) for name, each in own.items()}

    def apply(self, parameters: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs with these weights in place of the model's own, so that jax.grad can give their gradients."""
        if not isinstance(parameters, Mapping):
            raise InputError(f"apply takes a dict of parameters first, not a {type_name(parameters)}")
        inputs = self._layer.bind(args, kwargs)
        leaves, tree = jax.tree.flatten((dict(parameters), list(inputs.values())))
        leaves = [
            each if isinstance(each, jax.Array) or not _is_tensor(each) else to_jax(each) for each in leaves
        ]
        arrays = [each for each in leaves if isinstance(each, jax.Array)]
        kinds = [
            (each.shape, each.dtype) if isinstance(each, jax.Array) else (type(each), each) for each in leaves
        ]
        order = KeyOrder.of(list(inputs.values()))
        key = (tuple(inputs), tree, order, tuple(kinds), canonical(np.int64))
        try:
            program = self._programs.get(key)
        except TypeError as error:
            raise InputError(f"an input that is no array must be hashable, as under jit: {error}") from None
        if program is None:
            self._check(parameters)
            program = _Program(self._layer, tuple(inputs), tree, order, leaves)
            if len(self._programs) >= _MAX_PROGRAMS:
                self._programs.clear()
            self._programs[key] = program
        return program(arrays)

    def _check(self, parameters: Mapping[str, Any]) -> None:
        own = self._layer.parameters()
        for name, value in parameters.items():
            if name not in own:
                raise InputError(
                    f"the model has no parameter {name!r} to train. parameters() gives those it has."
                )
            if getattr(value, "shape", None) != (shape := tuple(own[name].shape)):
                raise InputError(f"the parameter {name!r} must be an array of shape {shape}")

    def __repr__(self) -> str:
        return f"<JAX function of {self._layer!r}>"


class _Program:
    """The function for one set of shapes and other arguments."""

    def __init__(
        self, layer: Layer, names: tuple[Any, ...], tree: Any, order: KeyOrder, leaves: list[Any]
    ) -> None:
        self._layer, self._names, self._tree, self._order = layer, names, tree, order
        self._requests: list[list[int]] = []
        """Each choice of arrays whose gradients JAX has asked for."""
        self._others = [(at, each) for at, each in enumerate(leaves) if not isinstance(each, jax.Array)]
        arrays = [each for each in leaves if isinstance(each, jax.Array)]
        self._takes = list(map(_kind, arrays))
        self._dtypes = self._wanted_dtypes(arrays)
        examples, outputs = self._probe(arrays)
        parameters, inputs = self._unflatten(examples)
        by_id: dict[int, Place | str] = {id(each): key for key, each in (places(inputs) | parameters).items()}
        self._keys = [by_id.get(id(each)) for each in examples]
        found = places(outputs)
        self._gives = {place: _kind(each) for place, each in found.items()}
        self._template = replaced(outputs, {place: np.empty(0) for place in found})
        for name, value in self._template.items():
            for leaf in jax.tree.leaves(value):
                if not isinstance(leaf, np.ndarray):  # it would stay what it was for the example
                    raise UnsupportedError(
                        f"the output {name!r} holds a {type_name(leaf)}, and JAX takes only tensors"
                    )
        function = jax.custom_vjp(partial(self._values, ()))
        function.defvjp(self._forward, self._backward, symbolic_zeros=True)
        self._compiled = jax.jit(function)

    def __call__(self, arrays: list[Any]) -> Any:
        outputs = replaced(self._template, dict(zip(self._gives, self._compiled(arrays), strict=True)))
        return next(iter(outputs.values())) if len(outputs) == 1 else Outputs.from_items(outputs)

    def _wanted_dtypes(self, arrays: list[Any]) -> list[Any]:
        """JAX's int32 stands for int64, which PyTorch's losses ask for, unless the model declares int32."""
        marks = [np.empty(0) for _ in arrays]
        declared = {each.name: each.dtype for each in self._layer.inputs}
        exact = {
            id(value)
            for name, value in self._unflatten(marks)[1].items()
            if declared.get(name) not in (None, tw.int64)
        }
        return [
            np.dtype(np.int64)
            if each.dtype == np.int32 == canonical(np.int64) and id(mark) not in exact
            else each.dtype
            for each, mark in zip(arrays, marks, strict=True)
        ]

    def _probe(self, arrays: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """JAX needs the outputs' shapes before any values exist, so the model runs once on stand-ins."""
        is_traced = any(isinstance(each, jax.core.Tracer) for each in arrays)
        for integer in (0, 1):  # 0 is an index of anything, and 1 a divisor and a length
            examples = [
                np.full(each.shape, 1 if _is_float(dtype) else integer, dtype)
                if isinstance(each, jax.core.Tracer)
                else np.array(each, dtype)
                for each, dtype in zip(arrays, self._dtypes, strict=True)
            ]
            try:
                return examples, self._run(examples, ())[0]
            except ModelError as error:
                if not is_traced:
                    raise
                failure = error
        raise ModelError(
            "the model ran on stand-in values, to show its outputs' shapes. If it needs real ones, call it "
            f"once outside jit, grad and vmap on arrays of these shapes: {failure}"
        ) from failure.__cause__

    def _unflatten(self, arrays: list[Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
        leaves = list(arrays)
        for at, each in self._others:
            leaves.insert(at, each)
        parameters, values = jax.tree.unflatten(self._tree, leaves)
        self._order.restore(values)
        return parameters, dict(zip(self._names, values, strict=True))

    def _run(self, arrays: list[Any], wanted: tuple[Any, ...]) -> tuple[dict[str, Any], Any]:
        parameters, inputs = self._unflatten(arrays)
        if parameters or wanted:
            return self._layer.vjp(inputs, wanted, parameters, "numpy")
        return self._layer.run(inputs, "numpy"), None

    def _run_on(self, buffers: list[Any], wanted: tuple[Any, ...]) -> tuple[dict[Place, Any], Any]:
        # Copies: XLA's memory must not be written, and is gone when the callback returns.
        arrays = [np.asarray(each).astype(dtype) for each, dtype in zip(buffers, self._dtypes, strict=True)]
        outputs, pullback = self._run(arrays, wanted)
        found = places(outputs)
        if found.keys() != self._gives.keys():
            raise ModelError(f"the model's outputs depend on its inputs' values: {list(outputs)}")
        return found, pullback

    def _values(self, wanted: tuple[Any, ...], arrays: list[Any]) -> list[Any]:
        def compute(_: object, out: list[Any], buffers: list[Any]) -> None:
            found, _ = self._run_on(buffers, wanted)
            for place, buffer in zip(self._gives, out, strict=True):
                _store(f"the output {place[0]!r}", found[place], buffer)

        return _called_back(compute, list(self._gives.values()), arrays)

    def _forward(self, primals: list[Any]) -> tuple[list[Any], Any]:
        arrays = [each.value for each in primals]
        wanted = [
            at for at, each in enumerate(primals) if each.perturbed and _is_float(each.value.dtype, True)
        ]
        if wanted not in self._requests:
            self._requests.append(wanted)
        keys = tuple(self._keys[at] for at in wanted) if self._layer.has_gradients else ()
        outputs = self._values(keys, arrays)
        # An empty array's shape tells the backward pass what is wanted. The residuals' structure cannot:
        # JAX keeps a trace of this method for each request, but only the structure that it saw last.
        return outputs, (jax.numpy.empty((0, self._requests.index(wanted))), arrays, outputs)

    def _backward(self, residuals: Any, cotangents: list[Any]) -> tuple[list[Any]]:
        request, arrays, outputs = residuals
        wanted = self._requests[request.shape[-1]]
        given = {
            at: (each, output)
            for at, (each, output) in enumerate(zip(cotangents, outputs, strict=True))
            if not isinstance(each, SymbolicZero) and _is_float(output.dtype, True)
        }
        if not (wanted and given):
            return ([None] * len(arrays),)
        if not self._layer.has_gradients:
            raise self._layer.no_gradients("To stop the gradient there, use jax.lax.stop_gradient.")
        keys, order = tuple(self._keys[at] for at in wanted), list(self._gives)

        def compute(_: object, out: list[Any], buffers: list[Any], given: dict[int, Any]) -> None:
            # Nothing but arrays can pass from the forward pass to this one, so the model runs again.
            found, pullback = self._run_on(buffers, keys)
            for at, (_, output) in given.items():
                _require_same(order[at][0], found[order[at]], np.asarray(output))
            gradients = pullback({order[at]: np.asarray(each).copy() for at, (each, _) in given.items()})
            for key, buffer in zip(keys, out, strict=True):
                np.asarray(buffer)[...] = gradients.get(key, 0)  # which also undoes `cast_inputs`

        results = _called_back(compute, [self._takes[at] for at in wanted], arrays, given)
        return (list(map(dict(zip(wanted, results, strict=True)).get, range(len(arrays)))),)


def _is_tensor(leaf: object) -> bool:
    return any(each is leaf for each in tensors_in(leaf))


def _kind(array: Any) -> Any:
    return jax.ShapeDtypeStruct(array.shape, canonical(array.dtype))  # type: ignore[no-untyped-call]


def _is_float(dtype: Any, or_complex: bool = False) -> bool:
    return bool(jax.numpy.issubdtype(dtype, np.inexact if or_complex else np.floating))


def _called_back(compute: Callable[..., None], results: list[Any], *arguments: object) -> list[Any]:
    # It is experimental, so a release that moves it must not break the rest of the adapter.
    from jax.experimental.buffer_callback import buffer_callback

    # pure_callback would copy each array twice more, and dispatch them through JAX from within XLA.
    found: list[Any] = buffer_callback(compute, results, vmap_method="sequential")(*arguments)
    return found


def _store(what: str, array: Any, buffer: Any) -> None:
    out = np.asarray(buffer)
    if array.shape != out.shape:
        raise ModelError(
            f"{what} has shape {array.shape}, not {out.shape}: under JAX, values may not change a shape"
        )
    if array.dtype != out.dtype:
        try:
            require_fit(array, out.dtype)
        except InputError as error:
            raise InputError(f"{what}: {error}") from None
    out[...] = array


def _require_same(name: str, again: Any, first: Any) -> None:
    """A model that draws random numbers, or whose weights have changed, would give another run's gradient."""
    if again.shape == first.shape and again.tobytes() == first.tobytes():
        return
    tolerance = 1e-3 if tw.dtype(first.dtype).bits >= 32 else 5e-2
    again, first = again.astype(np.complex128), first.astype(np.complex128)
    sizes = np.abs(first)
    slack = tolerance * sizes.max(initial=0, where=sizes < _MASKED)
    if again.shape != first.shape or not np.allclose(again, first, tolerance, slack, equal_nan=True):
        raise ModelError(
            f"the output {name!r} changed when the model ran again for the backward pass, so the gradient "
            "would be wrong. Keep its weights still until then, and pass any random numbers in as inputs."
        )
