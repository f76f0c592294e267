"""What an elastic program commits, goes back to after a failure, and gives to new ranks."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import numpy

from engine.core.calls import _reduce_ops
from engine.core.session import _ranks, _runtime, _synchronization
from engine.training._collectives import numpy_collectives as _collectives
from engine.training._handlers import StateHandler
from engine.training._objects import broadcast_object
from engine.training.sharding._elastic import ShardedHandler
from engine.training.sharding._state import sharded_state_of

_REMOVED, _ADDED = 1, 2  # Horovod's flags for a change of hosts


class HostsUpdatedInterrupt(RuntimeError):
    """Raised on all ranks together when ranks are to be added or removed. The state is not rolled back."""

    __module__ = "engine.elastic"

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync

    def __str__(self) -> str:
        return "the job's hosts have changed; let elastic.run catch this"


class State:
    """The base of elastic states. A subclass defines `save`, `restore` and `sync`.

    Rank 0 always has the newest commit.
    """

    _is_alone = False  # whether the other ranks may be elsewhere, so that `save` must not communicate

    def __init__(
        self, bcast_object: Callable[..., Any] | None = None, get_rank: Callable[[], int] | None = None
    ) -> None:
        self._bcast_object = bcast_object or broadcast_object
        self._rank = get_rank or _ranks.rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._host_update = 0

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Add callbacks that run after each reset, when `size()` is the new one, and before the sync."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self._host_update = 0
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        """Have the next check interrupt all ranks. `update_res` is 1 if hosts were only removed."""
        self._host_update |= int(update_res)

    def commit(self) -> None:
        """Save the state, and then check for host updates. All ranks call this, between two steps."""
        self._check_results()
        self._save_commit()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raise HostsUpdatedInterrupt on all ranks if any has heard of a change. All ranks call this."""
        if (elastic := _runtime.elastic()) is not None:
            for adds in elastic.member.updates():
                self._host_update |= _ADDED if adds else _REMOVED
        own, self._host_update = numpy.array([self._host_update], numpy.int32), 0
        if update := _collectives.allreduce_(own, name="#elastic/hosts", op=_reduce_ops.Max)[0]:
            raise HostsUpdatedInterrupt(bool(update == _REMOVED))

    def save(self) -> None:
        """Keep a copy of the state in memory."""
        raise NotImplementedError(f"{type(self).__name__} must define save()")

    def restore(self) -> None:
        """Go back to the copy that `save` made."""
        raise NotImplementedError(f"{type(self).__name__} must define restore()")

    def sync(self) -> None:
        """Replace the state with that of rank 0."""
        raise NotImplementedError(f"{type(self).__name__} must define sync()")

    def reset(self) -> None:
        """Called when the job's ranks have changed. A subclass may override it."""

    def _check_results(self) -> None:
        """Raise if anything that a save would copy comes from an operation that has failed."""
        _synchronization.check_results()

    def _reload_shares(self) -> None:
        """Take this rank's new share of sharded state from the commit, which is current at any reset."""

    def _save_commit(self, is_alone: bool = False) -> None:
        self._is_alone = is_alone
        try:
            self.save()
        finally:
            self._is_alone = False
        if (elastic := _runtime.elastic()) is not None:
            elastic.member.count_commit()


def _copied(name: str, value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # a tensor that is part of a graph refuses deepcopy, but can be pickled
        try:
            return cloudpickle.loads(cloudpickle.dumps(value))
        except Exception as error:
            raise TypeError(
                f"the state's {name!r} can be neither copied nor sent to a rank: {error}"
            ) from error


class ObjectState(State):
    """A state whose keywords become attributes, which are copied at a commit and pickled for a sync."""

    def __init__(
        self,
        bcast_object: Callable[..., Any] | None = None,
        get_rank: Callable[[], int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._handlers: dict[str, StateHandler] = {}
        self._saved_state: dict[str, Any] = {}
        for name, value in kwargs.items():
            self._track(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            if isinstance(self._handlers[name], ShardedHandler) or sharded_state_of(value):
                del self._handlers[name]
                return self._track(name, value)
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        for sharded in () if self._is_alone else self._sharded_handlers():
            sharded.gather()
        values = {name: self._to_commit(name, getattr(self, name)) for name in self._saved_state}
        for handler in self._handlers.values():
            handler.save()
        self._saved_state = values

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        for name, value in self._saved_state.items():
            setattr(self, name, self._from_commit(name, value))

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        values = self._of_rank_0({name: getattr(self, name) for name in self._saved_state})
        for name, value in values.items():
            setattr(self, name, value)
        self._saved_state = dict.fromkeys(values)
        self.save()

    def _handler_for(self, value: Any) -> StateHandler | None:
        return None

    def _reload_shares(self) -> None:
        for handler in self._sharded_handlers():
            handler.restore()

    def _sharded_handlers(self) -> list[ShardedHandler]:
        return [each for each in self._handlers.values() if isinstance(each, ShardedHandler)]

    def _to_commit(self, name: str, value: Any) -> Any:
        return _copied(name, value)

    def _from_commit(self, name: str, value: Any) -> Any:
        return _copied(name, value)

    def _of_rank_0(self, values: dict[str, Any]) -> Any:
        return self._bcast_object(values)

    def _track(self, name: str, value: Any) -> None:
        if callable(getattr(type(self), name, None)):
            raise ValueError(f"a state cannot have a value called {name!r}, which is one of its methods")
        setattr(self, name, value)
        sharded = sharded_state_of(value)
        if (handler := ShardedHandler(sharded) if sharded else self._handler_for(value)) is None:
            self._saved_state[name] = _copied(name, value)
        else:
            self._handlers[name] = handler
