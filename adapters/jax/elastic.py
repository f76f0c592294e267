"""Elastic training with JAX: `hvd.elastic.run` and `hvd.elastic.JaxState`."""

from dataclasses import replace
from typing import Any

from engine.jax._library import jax
from engine.jax.sharding import _state
from engine.jax.sharding._checkpoints import gathered, is_complete
from engine.jax.sharding._state import ShardedState, leaves_of, sharded_states, with_states
from engine.training.adapter import (
    HostsUpdatedInterrupt,
    JobIsOver,
    ObjectState,
    State,
    broadcast_object,
    rank,
    run,
)

__all__ = ["HostsUpdatedInterrupt", "JaxState", "JobIsOver", "ObjectState", "State", "run"]


class JaxState(ObjectState):
    """A state whose keywords are pytrees, such as parameters and an optimizer's state, or any other objects.

    A commit copies the arrays on their devices, so the program may go on to donate them. Of a sharded
    optimizer's state, every rank commits all, in host memory.
    """

    _is_reloaded = False  # whether the shares have just come from a commit that is complete

    def save(self) -> None:
        self._is_reloaded = False
        super().save()

    def _check_results(self) -> None:
        """An array from a program that has failed raises only when it is read."""
        super()._check_results()
        jax.block_until_ready([getattr(self, name) for name in self._saved_state])

    def _to_commit(self, name: str, value: Any) -> Any:
        states = [] if self._is_alone else sharded_states(value)
        hollow = with_states(value, [replace(each, inner=None) for each in states])
        copy = super()._to_commit(name, hollow)
        complete = zip(sharded_states(copy), map(gathered, states), strict=False)
        return with_states(
            copy, [replace(full, window=each.window) for each, full in complete if full is not None]
        )

    def _from_commit(self, name: str, value: Any) -> Any:
        return _own_shares(super()._from_commit(name, value))

    def _reload_shares(self) -> None:
        super()._reload_shares()
        for name, saved in self._saved_state.items():
            if sharded_states(saved):
                setattr(self, name, self._from_commit(name, saved))
        self._is_reloaded = all(map(is_complete, sharded_states(self._saved_state)))

    def _of_rank_0(self, values: dict[str, Any]) -> Any:
        """After a reset, rank 0's commit has the other shares. At any other time, the other ranks do."""
        if not (states := sharded_states(values)):
            return super()._of_rank_0(values)
        if not broadcast_object(self._is_reloaded, 0, "#elastic/has shares"):
            complete = list(map(gathered, states))
        elif rank() == 0:
            complete = list(map(_filled_in, states, sharded_states(self._saved_state)))
        else:
            complete = []
        received = super()._of_rank_0(with_states(values, complete))
        return {name: _own_shares(received[name]) for name in received}


def _own_shares(tree: Any) -> Any:
    """A state that was committed without the other ranks is only a share, and stays as it is."""
    return with_states(
        tree, [_state.own_share(each) if is_complete(each) else each for each in sharded_states(tree)]
    )


def _filled_in(state: ShardedState, commit: ShardedState) -> ShardedState:
    """A callback may have changed the state since the reset, so only what it lacks comes from the commit."""
    pairs = zip(leaves_of(state), leaves_of(commit), strict=True)
    leaves = [saved if _state.is_elsewhere(own) else own for own, saved in pairs]
    return _state.with_leaves(state, leaves, position=_state.ALONE)
