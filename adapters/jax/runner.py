"""Runs a JAX function as a Model, and differentiates it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import tensorway as tw
from tensorway import Device, RunOptions, ValueInfo
from tensorway.adapters.jax.backend import BACKEND
from tensorway.adapters.jax.values import KeyOrder, to_jax
from tensorway.plugins import (
    DTYPES,
    CallableRunner,
    Place,
    Pullback,
    borrow,
    copy_of,
    map_tensors,
    named_outputs,
    places,
    tensors_in,
)

_SUB_BYTE = frozenset(each.numpy for each in DTYPES if each.bits < 8)


class _Plan(NamedTuple):
    """All of a call but its arrays: what jit compiles for."""

    names: tuple[Any, ...]
    tree: Any
    order: KeyOrder
    others: tuple[tuple[int, type, Any], ...]
    """The position, type and value of each leaf that is no array."""
    wanted: tuple[tuple[int, ...], ...]
    """For each gradient, where its array lies among the arrays."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Saved:
    """How to rebuild a pullback. `sources` gives the array of the call that each residual is, or None."""

    tree: Any
    sources: tuple[int | None, ...]


class JaxRunner(CallableRunner):
    backend = BACKEND
    takes_pytrees = True

    def __init__(
        self,
        function: Any,
        signature: object,
        device: Device,
        is_jitted: bool,
        state: Callable[[], object] | None = None,
    ) -> None:
        """With `state`, the function takes its result first, and is jitted here."""
        super().__init__(signature)
        self.device = device
        self._function, self._is_jitted, self._state = function, is_jitted, state
        self._compiled_call = jax.jit(self._call, static_argnums=0)
        self._compiled_forward = jax.jit(self._forward, static_argnums=0)
        self._compiled_backward = jax.jit(partial(_backward), static_argnums=0)  # a cache of its own

    def prepare(self, info: ValueInfo, value: object, cast: bool) -> Any:
        device = None if self.device.on_host else self.device
        return map_tensors(partial(to_jax, cast=cast, device=device), value, reuses=True, pytrees=True)

    def run(self, inputs: dict[Any, Any], options: RunOptions) -> dict[str, Any]:
        if self._state is None:
            arguments, keywords = self.arguments(inputs)
            is_fresh, result = self._is_jitted, self._function(*arguments, **keywords)
        else:
            plan, arrays = self._plan(inputs, ())
            is_fresh = _is_hashable(plan)
            result, key_order = (self._compiled_call if is_fresh else self._call)(plan, arrays)
            key_order.restore(result)
        return _owned(named_outputs(result), inputs, is_fresh and options.returns != BACKEND.name)

    def vjp(
        self, inputs: dict[Any, Any], wanted: Collection[Any], parameters: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Pullback]:
        plan, arrays = self._plan(inputs, wanted)
        compiles = self._is_jitted and _is_hashable(plan)
        forward = self._compiled_forward if compiles else self._forward
        (result, key_order), saved, residuals = forward(plan, arrays)
        key_order.restore(result)
        jax.block_until_ready(residuals)  # type: ignore[no-untyped-call]
        leaves = jax.tree.leaves(result)
        positions = {id(leaf): at for at, leaf in enumerate(leaves) if _is_inexact(leaf)}
        outputs = named_outputs(result)
        order = {place: positions.get(id(leaf)) for place, leaf in places(outputs).items()}
        # Only their types, so that the pullback keeps no output alive.
        kinds = tuple(
            (at, leaves[at].shape, leaves[at].dtype) for at in range(len(leaves)) if _is_inexact(leaves[at])
        )

        def pullback(cotangents: Mapping[Place, Any]) -> dict[Any, Any]:
            given: dict[int, Any] = {}
            for place, each in cotangents.items():
                if (at := order[place]) is not None:  # one array may be several outputs
                    given[at] = given[at] + each if at in given else each
            backward = self._compiled_backward if compiles else _backward
            found = backward(kinds, saved, residuals, arrays, given)
            return _owned(dict(zip(wanted, found, strict=True)), [arrays, given], compiles)

        return _owned(outputs, inputs, compiles), pullback

    def _plan(self, inputs: dict[Any, Any], wanted: Collection[Place]) -> tuple[_Plan, list[Any]]:
        leaves, tree = jax.tree.flatten([*inputs.values(), self._state and self._state()])
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        others = tuple(
            (at, type(leaf), leaf) for at, leaf in enumerate(leaves) if not isinstance(leaf, jax.Array)
        )
        positions: dict[int, tuple[int, ...]] = {}
        for at, each in enumerate(arrays if wanted else ()):
            positions[id(each)] = (*positions.get(id(each), ()), at)
        found = places(inputs) if wanted else {}
        where = tuple(positions[id(found[each])] for each in wanted)
        return _Plan(tuple(inputs), tree, KeyOrder.of(list(inputs.values())), others, where), arrays

    def _call(self, plan: _Plan, arrays: list[Any]) -> tuple[Any, KeyOrder]:
        leaves = list(arrays)
        for at, _, leaf in plan.others:
            leaves.insert(at, leaf)
        *values, state = jax.tree.unflatten(plan.tree, leaves)
        plan.order.restore(values)
        arguments, keywords = self.arguments(dict(zip(plan.names, values, strict=True)))
        result = self._function(*([state] if self._state else []), *arguments, **keywords)
        return result, KeyOrder.of(result)

    def _forward(self, plan: _Plan, arrays: list[Any]) -> tuple[Any, _Saved, list[Any]]:
        def call(*primals: Any) -> tuple[list[Any], Any]:
            given = list(arrays)
            for primal, positions in zip(primals, plan.wanted, strict=True):
                for at in positions:
                    given[at] = primal
            leaves, tree = jax.tree.flatten(self._call(plan, given))
            rest.append((tree, [None if isinstance(each, jax.Array) else each for each in leaves]))
            return list(filter(_is_inexact, leaves)), [
                each if isinstance(each, jax.Array) else None for each in leaves
            ]

        rest: list[tuple[Any, list[Any]]] = []
        _, pullback, computed = jax.vjp(call, *(arrays[each[0]] for each in plan.wanted), has_aux=True)
        tree, plain = rest[0]
        result = jax.tree.unflatten(
            tree, [b if a is None else a for a, b in zip(computed, plain, strict=True)]
        )
        # jit would copy each input that it returns, and weights are among the residuals.
        residuals, tree = jax.tree.flatten(pullback)
        known = {id(each): at for at, each in enumerate(arrays)}
        sources = tuple(known.get(id(each)) for each in residuals)
        return result, _Saved(tree, sources), [each for each in residuals if id(each) not in known]


def _backward(
    kinds: tuple[Any, ...], saved: _Saved, residuals: list[Any], arrays: list[Any], given: dict[Any, Any]
) -> Any:
    computed = iter(residuals)
    pullback = jax.tree.unflatten(
        saved.tree, [next(computed) if at is None else arrays[at] for at in saved.sources]
    )
    return pullback(
        [given[at] if at in given else jax.numpy.zeros(shape, dtype) for at, shape, dtype in kinds]
    )


def _is_inexact(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, np.inexact)


def _is_hashable(plan: _Plan) -> bool:
    return all(isinstance(leaf, Hashable) for _, _, leaf in plan.others)


def _owned(items: dict[Any, Any], inputs: object, releases: bool) -> dict[Any, Any]:
    """Waits for the outputs, as JAX reads the caller's memory until then. Copies those that are inputs.

    releases: whether they are new and leave JAX. Nothing there holds them, so they need not stay read-only.
    """
    jax.block_until_ready(items)  # type: ignore[no-untyped-call]
    taken = {address for each in tensors_in(inputs, pytrees=True) for address in _addresses(each)}
    releases = releases and not jax.config.jax_disable_jit  # type: ignore[attr-defined]

    def own(leaf: Any) -> Any:
        addresses = _addresses(leaf)
        if not isinstance(leaf, jax.Array) or not taken.isdisjoint(addresses):
            return copy_of(leaf, CallableRunner.HELD)
        if not releases or len(addresses) != 1:
            return leaf
        taken.update(addresses)
        if leaf.dtype in _SUB_BYTE or not (view := tw.as_tensor(leaf)).device.on_host:
            return leaf
        return borrow(view, view.address, view.shape, view.dtype, view.stride)

    owned: dict[Any, Any] = map_tensors(own, items, pytrees=True)
    return owned


def _addresses(leaf: Any) -> list[int]:
    if not isinstance(leaf, jax.Array) or not leaf.size or leaf.is_deleted():  # as a donated input is
        return []
    if isinstance(leaf.sharding, jax.sharding.SingleDeviceSharding):
        return [leaf.unsafe_buffer_pointer()]
    return [shard.data.unsafe_buffer_pointer() for shard in leaf.addressable_shards]
