"""Running only this rank's share of an optax transformation.

The transformation is traced for the whole model, and all that this rank's results do not need is removed.
What is left also shows whether they need other ranks' gradients, as under clipping by the global norm, or
other ranks' state, which cannot work.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from engine.jax._collectives import broadcast_from_owners, has_values, reduce_gradients
from engine.jax._library import jax, jnp
from engine.jax.sharding import _state
from engine.jax.sharding._state import COMMON, Elsewhere, Layout, ShardedState
from engine.jax.sharding._structure import holder_name, parameters_of
from engine.training.adapter import Options, Position, is_member, refusals


def _run(program: Any, inputs: Sequence[Any], wanted: list[bool]) -> list[Any]:
    """Return the outputs, with None for those that are not wanted."""
    jaxpr, used = dce_jaxpr(program.jaxpr, wanted)
    given = [each for each, is_used in zip(inputs, used, strict=True) if is_used]
    outputs = iter(jaxpr_as_fun(ClosedJaxpr(jaxpr, program.consts))(*given))
    return [jnp.asarray(next(outputs)) if is_wanted else None for is_wanted in wanted]


def _crossing(program: Any, layout: Layout, parameters: Sequence[int]) -> set[int]:
    """The inputs that some other rank's outputs need. Input i and output i belong to `parameters[i]`.

    Two owners differ in some bit, so it takes two passes for each bit, and not one for each rank.
    """
    found, owners = set[int](), layout.owners
    for bit in range((layout.position.size - 1).bit_length()):
        for side in (0, 1):
            here = {COMMON} | {each for each, owner in owners.items() if owner >> bit & 1 == side}
            _, used = dce_jaxpr(program.jaxpr, [each in here for each in parameters])
            found |= {index for index, each in enumerate(parameters) if used[index] and each not in here}
    return found


class ShardedTransformation:
    def __init__(self, inner: Any, options: Options) -> None:
        self._inner, self._options = inner, options

    def init(self, params: Any) -> ShardedState:
        program, outline = jax.make_jaxpr(self._inner.init, return_shape=True)(params)
        layout = self._layout(outline, params, _state.FROM_SHAPES)
        if any(dce_jaxpr(program.jaxpr, [each != COMMON for each in layout.parameters])[1]):
            layout = replace(layout, origin=_state.FROM_VALUES)
        wanted = [not layout.owners.is_elsewhere(each) for each in layout.parameters]
        own = _run(program, jax.tree.leaves(params), wanted)
        leaves = [
            Elsewhere(like.shape, like.dtype, layout.position) if each is None else each
            for each, like in zip(own, jax.tree.leaves(outline), strict=True)
        ]
        return ShardedState(jax.tree.structure(outline).unflatten(leaves), None, layout)

    def update(
        self, names: tuple[str | None, str | None], updates: Any, state: Any, params: Any, /, **extra: Any
    ) -> tuple[Any, ShardedState]:
        """`names` are those of the requests for the gradients and for the updates."""
        self.require_share(state)
        layout, options = state.layout, self._options
        if layout.position.size == 1:
            if is_member(options.process_set):  # for its compression and scale factors
                updates = reduce_gradients(updates, names[0], options.op, options)
            updates, inner = self._inner.update(updates, state.inner, params, **extra)
            return updates, replace(state, inner=inner)

        gradients, structure = jax.tree.flatten(updates)
        if len(gradients) != len(layout.sizes):
            raise ValueError(
                f"there are {len(gradients)} gradients, but init() got {len(layout.sizes)} parameters"
            )
        real = [index for index, each in enumerate(gradients) if has_values(each)]
        leaves = _state.leaves_of(state)

        def step(given: list[Any], full: list[Any]) -> tuple[list[Any], Any]:
            tree = structure.unflatten(_replaced(gradients, real, given))
            results, inner = self._inner.update(tree, _state.with_leaves(state, full).inner, params, **extra)
            return _chosen(structure.flatten_up_to(results), real), inner

        outlines = [
            jax.ShapeDtypeStruct(each.shape, each.dtype) if _state.is_elsewhere(each) else each
            for each in leaves
        ]
        sent = _chosen(gradients, real)
        program, (types, outline) = jax.make_jaxpr(step, return_shape=True)(sent, outlines)
        if len(jax.tree.leaves((types, outline))) != len(sent) + len(leaves):
            raise refusals.cannot_shard("this transformation", "a step changes the structure of its trees")
        parameters = [*real, *layout.parameters]
        crossing = _crossing(program, layout, parameters)
        if (last := max(crossing, default=-1)) >= len(real):
            raise refusals.coupling_error(holder_name(outline, last - len(real)))

        owners = tuple(layout.owners[index] for index in real)
        reduced = reduce_gradients(sent, names[0], options.op, options, () if crossing else owners)
        wanted = [not layout.owners.is_elsewhere(each) for each in parameters]
        outputs = _run(program, [*reduced, *leaves], wanted)
        own = [
            each if each is not None else _room_for(like, spare)
            for each, like, spare in zip(outputs, types, reduced, strict=False)
        ]
        results = broadcast_from_owners(own, owners, names[1], options.process_set)
        kept = [old if new is None else new for old, new in zip(leaves, outputs[len(real) :], strict=True)]
        return structure.unflatten(_replaced(gradients, real, results)), _state.with_leaves(state, kept)

    def require_share(self, state: Any) -> None:
        if not isinstance(state, ShardedState):
            raise TypeError(
                "with shard_state=True, the state must come from init() or load_state_dict(state, full), "
                f"and this is a {type(state).__name__}"
            )
        if state.layout.position != (now := Position.within(self._options.process_set)):
            raise refusals.lost_error(state.layout.position, now)

    def _layout(self, state: Any, params: Any, origin: int) -> Layout:
        process_set = self._options.process_set
        sizes = tuple(math.prod(jnp.shape(each)) for each in jax.tree.leaves(params))
        place = process_set.process_set_id or 0, Position.within(process_set)
        return Layout(*place, sizes, parameters_of(state, params), origin)


def _chosen(values: list[Any], indices: list[int]) -> list[Any]:
    return [values[index] for index in indices]


def _replaced(values: list[Any], indices: list[int], new: Sequence[Any]) -> list[Any]:
    by_index = dict(zip(indices, new, strict=True))
    return [by_index.get(index, each) for index, each in enumerate(values)]


def _room_for(like: Any, spare: Any) -> Any:
    """An array to receive another rank's update in. The gradient's memory spares filling a new one."""
    return (
        spare if (spare.shape, spare.dtype) == (like.shape, like.dtype) else jnp.zeros(like.shape, like.dtype)
    )
