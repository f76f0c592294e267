"""Starting, restarting and stopping the process's one engine."""

import atexit
import functools
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from engine._errors import EngineError, PeerError
from engine._settings import Settings
from engine.core.calls import _calls
from engine.core.session._elastic import Elastic
from engine.core.session._elastic_sets import ElasticSets
from engine.core.session._process_set import (
    ProcessSet,
    as_process_set,
    global_process_set,
    host_process_set,
    not_initialized,
)
from engine.core.session._session import Session
from engine.net import _mpi
from engine.net._control_channel import report
from engine.net._launchers import find_launch, find_placement
from engine.net._membership import is_elastic
from engine.net._placement import Placement


class Restartable(Protocol):
    def restart(self) -> None:
        """Drop any work in progress, because the engine has restarted, perhaps with other ranks."""


_session: Session | None = None
_elastic: Elastic | None = None
_has_reported = _has_host_set = False
_restartables: "weakref.WeakValueDictionary[int, Restartable]" = weakref.WeakValueDictionary()
_changing = threading.RLock()


def running() -> Session:
    if _session is None:
        raise not_initialized()
    return _session


def init(
    comm: Iterable[int] | Any = None, process_sets: Iterable[ProcessSet | Iterable[int]] | str | None = None
) -> None:
    """Connect to the job's other ranks and start the engine. Without a launcher, this is a world of one.

    `comm` lists the ranks that take part, if not all do, or is an mpi4py communicator.
    `process_sets` are registered at once.
    Calling this again does nothing, unless a rank has been lost: then the ranks connect afresh.
    """
    global _elastic
    with _changing:
        if _session is not None and (_session.forked or not _session.progress.has_halted):
            return
        if isinstance(process_sets, str):
            if process_sets.lower() != "dynamic":
                raise ValueError(
                    f'process_sets must be a list of process sets or "dynamic", not {process_sets!r}'
                )
            process_sets = None
        static_sets = [as_process_set(each) for each in process_sets or () if each is not global_process_set]
        settings = Settings.read(os.environ)
        if _elastic is None and is_elastic(os.environ):
            _elastic = Elastic()
        if _elastic is not None and comm is not None:
            raise ValueError("an elastic job chooses its own ranks, so init() takes no comm")
        _start(settings, comm, static_sets)


def restart() -> None:
    """Shut down and start again with the other ranks, keeping the process sets."""
    with _changing:
        running().refuse_if_forked()
        sets = list(running().added_sets.values())
        _start(Settings.read(os.environ), None, sets if _elastic is None else [])


def _start(settings: Settings, comm: Any, static_sets: Sequence[ProcessSet]) -> None:
    global _session
    if _elastic is not None:
        if _session is not None:
            _elastic.sets.keep(_session)
        _stop()
        _session = _elastic.start(settings, static_sets, _open_session)
    else:
        launch = find_launch(os.environ, settings)
        _stop()
        try:
            _session = _open_session(find_placement(launch, comm, settings), settings, static_sets)
        except PeerError as error:
            _report(error)
            raise
        _report(None)
    if _has_host_set:
        _session.register_host_set()
    for each in list(_restartables.values()):
        each.restart()


def _open_session(
    placement: Placement, settings: Settings, static_sets: Sequence[ProcessSet] = ()
) -> Session:
    if placement.communicator is not None:
        _shut_down_before_mpi()
    return Session(placement, settings, static_sets, _on_peer_failure)


def _on_peer_failure() -> None:
    if isinstance(error := halt_cause(), PeerError):
        _report(error)


def _report(error: PeerError | None) -> None:
    global _has_reported
    if _elastic is not None:
        _elastic.member.report(error)
    elif error is not None or _has_reported:
        report(os.environ, error)
    _has_reported = error is not None


def halt_cause() -> EngineError | None:
    """The error that every operation fails with if the engine has halted, or else None."""
    port = global_process_set._port
    try:
        if port is not None and port.progress.has_halted:
            _calls.barrier(global_process_set)
    except EngineError as error:
        return error
    return None


def elastic() -> Elastic | None:
    """The state of an elastic job, or None unless `init()` has found this job to be one."""
    return _elastic


def ranks_of_this_host() -> ProcessSet:
    """A process set that holds the ranks of this rank's host, now and after each new start of the engine."""
    global _has_host_set
    with _changing:
        _has_host_set = True
        if _session is not None:
            _session.register_host_set()
    return host_process_set


def watch_restarts(watcher: Restartable) -> None:
    """Call the watcher's `restart` after each new start of the engine, for as long as the watcher lives."""
    _restartables[id(watcher)] = watcher


@functools.cache
def _shut_down_before_mpi() -> None:
    """Make MPI.Finalize() shut the engine down first. It begins by deleting the attributes of COMM_SELF."""
    library = _mpi.library()
    library.COMM_SELF.Set_attr(library.Comm.Create_keyval(delete_fn=lambda *_: shutdown()), True)


def shutdown() -> None:
    """Stop this rank's engine, which also happens at exit. A rank that still needs it gets a PeerError."""
    with _changing:
        _stop()
        if _elastic is not None:
            _elastic.sets = ElasticSets()


def _stop() -> None:
    global _session
    if _session is not None and not _session.forked:
        session, _session = _session, None
        if _elastic is not None:  # without the notice, the launcher would consider this rank frozen
            _elastic.member.notify("pause")
        session.close()


def _at_exit() -> None:
    shutdown()
    if _elastic is not None:  # a framework may take seconds more to exit, and the others need not wait
        _elastic.member.notify("exit")


def _after_fork() -> None:
    global _changing, _elastic
    _changing, _elastic = threading.RLock(), None
    if _session is not None:
        _session.disown()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)


def is_initialized() -> bool:
    return _session is not None
