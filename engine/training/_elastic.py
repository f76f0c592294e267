"""`elastic.run`: calling a training function again after each change of the job's ranks."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from engine._errors import EngineError, MismatchError, PeerError, StallError
from engine.core.session import _runtime
from engine.net._membership import NO_STATE, JobIsOver
from engine.training import _naming
from engine.training._objects import allgather_object
from engine.training._state import HostsUpdatedInterrupt, State

__all__ = ["JobIsOver", "run"]

R = TypeVar("R")


def run(func: Callable[..., R]) -> Callable[..., R]:
    """Make `func(state, ...)` go on from the last commit when a rank is lost, and take in new ranks.

    The state is synced before each call. The program's own errors, MismatchError and StallError propagate. So
    does JobIsOver if the job ends during a reset, and the state is then at its last commit.
    """

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> R:
        if not isinstance(state, State):
            raise TypeError(f"the first argument must be an elastic State, not {type(state).__name__}")
        # The state may have changed since its creation, as by loading a checkpoint.
        state._save_commit(is_alone=True)
        must_reset = must_restore = skip_sync = False
        while True:
            try:
                try:
                    if must_reset:
                        _reset(state, must_restore)
                    _begin(state, getattr(func, "__qualname__", ""), skip_sync)
                    result = func(state, *args, **kwargs)
                    if _runtime.is_initialized():
                        state._check_results()
                    return result
                except HostsUpdatedInterrupt as interrupt:
                    state._check_results()
                    state._save_commit()
                    skip_sync, must_restore = interrupt.skip_sync, False
            except Exception as error:
                if not _can_recover(error):
                    raise
                skip_sync, must_restore = False, True
            must_reset = True

    return wrapper


def _reset(state: State, must_restore: bool) -> None:
    try:
        _runtime.restart()
    except JobIsOver:
        if must_restore:
            state.restore()
        state._reload_shares()
        raise
    if must_restore:  # restore only now, since an operation could still be writing before the restart
        state.restore()
    state._reload_shares()
    state.on_reset()


def _begin(state: State, function: str, skip_sync: bool) -> None:
    elastic = _runtime.elastic()
    own = function, skip_sync, elastic.member.commits if elastic else NO_STATE, _naming.labels_made()
    everyones = allgather_object(own, "#elastic/begin")
    first_function, _, commits, labels = everyones[0]
    if function != first_function:
        raise RuntimeError(
            f"this rank has entered {function}(), but the job is in {first_function}(); "
            "a program that new ranks can join needs all its training in one function"
        )
    _naming.continue_labels(labels)
    if not all(skips for _, skips, _, _ in everyones):
        state.sync()
        state._check_results()
        state.save()
    if elastic is not None:
        elastic.member.mark_synced(commits)
        elastic.sets.is_late = False


def _can_recover(error: Exception) -> bool:
    """Whether a reset can recover from the error. This asks the engine, since frameworks wrap its errors."""
    elastic, halt = _runtime.elastic(), _runtime.halt_cause()
    if elastic is None or isinstance(error, JobIsOver) or not _runtime.is_initialized():
        return False
    cause = error if isinstance(error, StallError) else halt or error
    if isinstance(cause, MismatchError | StallError):
        elastic.member.notify("fault")
        return False
    if not isinstance(cause, EngineError):
        return False
    elastic.member.report(cause)
    if not isinstance(cause, PeerError):  # the launcher reports a lost rank
        print(f"engine: going back to the last commit after {cause!r}", file=sys.stderr)
    return True
