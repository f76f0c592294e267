"""Going between the ranks' shares and the full state, in any pytree that holds sharded states."""

from dataclasses import replace
from typing import Any

import numpy

from engine.jax._collectives import collectives
from engine.jax._library import jax
from engine.jax._session import outside_jit
from engine.jax.sharding import _state
from engine.jax.sharding._state import (
    ALONE,
    COMMON,
    ShardedState,
    leaves_of,
    sharded_states,
    with_leaves,
    with_states,
)
from engine.training import adapter
from engine.training.adapter import Position, ProcessSet, global_process_set, refusals


def is_complete(state: ShardedState) -> bool:
    return state.layout.position.size == 1


def gathered(state: ShardedState, root_rank: int | None = None) -> ShardedState | None:
    """A complete copy of NumPy arrays, from all ranks. With a root, the others get None."""
    layout, now = state.layout, state.layout.present_position
    own = {
        index: numpy.asarray(each)
        for index, each in enumerate(leaves_of(state))
        if not _state.is_elsewhere(each)
    }
    shares: list[Any] | None
    if now.size == 1:
        shares = [(layout.position, {index: each.copy() for index, each in own.items()})]
    elif (shares := adapter.gather_copies((layout.position, own), layout.process_set, root_rank)) is None:
        return None
    for rank, (position, _) in enumerate(shares):
        if position not in (ALONE, Position(rank, now.size)):
            raise refusals.lost_error(position, Position(rank, now.size))
    leaves = {index: each for _, share in reversed(shares) for index, each in share.items()}
    return with_leaves(state, [leaves[index] for index in range(len(layout.parameters))], position=ALONE)


@outside_jit
def full_state_dict(state: Any, root_rank: int | None = None) -> Any:
    """The state that the plain transformation would have in one process. Every rank must call this.

    `state` is an optimizer's state, or a pytree that holds some. Their arrays come back as NumPy's. With
    `root_rank`, the other ranks get None.
    """
    states = sharded_states(state)
    if any(each.window and each.window["passes"] for each in states):
        raise ValueError(
            "full_state_dict() needs a state from between two steps, and more passes are to come"
        )
    complete = [gathered(each, root_rank) for each in states]
    if root_rank not in (None, adapter.rank() if adapter.is_initialized() else root_rank):
        return None
    return with_states(state, [each.inner for each in complete if each is not None])


@outside_jit
def load_state_dict(state: Any, full: Any) -> Any:
    """Return this rank's share of a full state, which may come from any number of ranks.

    `state` has the wanted structure, as the result of `init` does. Every rank must load the same.
    """

    def loaded(like: Any, given: Any) -> Any:
        if not isinstance(like, ShardedState):
            return given
        if isinstance(given, ShardedState):
            if not is_complete(given):
                refusals.refuse_loading(*given.layout.position)
            given = given.inner
        leaves = list(map(numpy.asarray, jax.tree.leaves(given, _state.is_elsewhere)))
        shapes, wanted = ([numpy.shape(each) for each in listed] for listed in (leaves, leaves_of(like)))
        if (
            jax.tree.structure(given) != jax.tree.structure(like.inner, _state.is_elsewhere)
            or shapes != wanted
        ):
            raise ValueError(
                f"the full state is not this optimizer's: it is {jax.tree.map(numpy.shape, given)}, and not "
                f"{with_leaves(like, wanted).inner}"
            )
        window = jax.tree.map(jax.numpy.zeros_like, like.window)
        return _state.own_share(replace(with_leaves(like, leaves, origin=_state.LOADED), window=window))

    return jax.tree.map(loaded, state, full, is_leaf=_state.is_sharded)


def broadcast_parameters(tree: Any, root_rank: int, *, process_set: ProcessSet = global_process_set) -> Any:
    """Return the root rank's pytree, such as its parameters or its optimizer's state.

    Of a sharded state, each rank keeps its share, and gets only the leaves that all have.
    """
    states = sharded_states(tree)
    origins = [each.layout.origin for each in states]
    if states and any(each != origins for each in adapter.allgather_object(origins, "#origins", process_set)):
        raise refusals.partly_loaded_error("call load_state_dict() on every rank")
    if _state.FROM_VALUES in origins:
        raise ValueError(
            "this sharded state holds values of each rank's own parameters, which a broadcast cannot "
            "replace; broadcast the parameters before init(), and leave the state out"
        )
    common = [
        {
            index: each
            for index, each in enumerate(leaves_of(state))
            if state.layout.parameters[index] == COMMON
        }
        for state in states
    ]
    rest = with_states(
        tree, [replace(each, inner=leaves, window=None) for each, leaves in zip(states, common, strict=True)]
    )
    rest = collectives.broadcast(rest, root_rank, name="#parameters", process_set=process_set)
    return with_states(
        rest,
        [
            with_leaves(state, [sent.inner.get(index, each) for index, each in enumerate(leaves_of(state))])
            for state, sent in zip(states, sharded_states(rest), strict=True)
        ],
    )
