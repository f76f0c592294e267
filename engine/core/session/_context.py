"""One rank's running engine, which has a fabric, threads and communicators."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from engine._clock import Deadline
from engine._errors import RESOURCE_ERRORS, EngineError, own_failure
from engine._settings import Settings
from engine._threads import start_thread
from engine.core.calls._handles import Port
from engine.core.calls._point_to_point import PointToPoint
from engine.core.execution import _progress_thread
from engine.core.execution._communicator import Communicator
from engine.core.execution._progress import Progress
from engine.core.monitoring._monitor import Monitor
from engine.core.session._fabrics import open_fabric
from engine.core.session._process_set import ProcessSet
from engine.net._placement import Placement

contexts: list["Context"] = []  # there are two if `init()` and torch.distributed are both in use


class Context:
    find_call_site: Callable[[], bytes | None] | None = None  # for errors and stall reports

    def __init__(self, placement: Placement, settings: Settings, on_peer_failure: Callable[[], None]) -> None:
        self.rank = placement.rank
        self.size = placement.size
        self.settings = settings
        self.forked = False
        try:
            self._start(placement, settings, on_peer_failure)
        except EngineError:
            raise
        except RESOURCE_ERRORS as error:
            raise EngineError(own_failure(self.rank, error)) from error

    def _start(self, placement: Placement, settings: Settings, on_peer_failure: Callable[[], None]) -> None:
        with ExitStack() as undo:
            with open_fabric(placement, settings, undo) as opened:
                self._fabric, self._disown = opened.fabric, opened.disown
                self.topology, self.network = opened.topology, opened.network
                self.progress = Progress(self._fabric)
                self.monitor = Monitor(
                    self.progress, self._fabric.status_table, self.rank, settings, on_peer_failure
                )
                # The watchdog and the monitor start last, but their place on the stack makes them stop after
                # the progress thread.
                watching = undo.enter_context(ExitStack())
                self._start_progress(undo)
            watching.callback(self.monitor.close)
            for name, serve in ("watchdog", self.monitor.watchdog.serve), ("monitor", self.monitor.serve):
                watching.callback(start_thread(f"engine-{name}", serve, self.progress.fail).join)
                watching.callback(self.monitor.watchdog.stop)
            opened.start(self.progress.fail)
            undo.callback(self.monitor.leave)
            self.point_to_point = PointToPoint(
                self.rank, self.size, self._open_pair, self.monitor.waiting_for
            )
            undo.callback(self.point_to_point.close)
            contexts.append(self)
            undo.callback(contexts.remove, self)
            self._undo = undo.pop_all()

    def close(self) -> None:
        self._undo.close()

    def disown(self) -> None:
        """Leave the parent's engine alone in a forked child, and keep none of its memory alive."""
        self.forked = True
        self.progress.disown()
        self.point_to_point.disown()
        for disown in self._disown:
            disown()

    def refuse_if_forked(self) -> None:
        """Call this before taking any lock, because a thread of the parent may have held it at the fork."""
        if self.forked:
            self.progress.check()

    def open_port(self, ranks: list[int], label: str, is_pair: bool = False) -> Port:
        """Open a communicator. Each of the ranks calls this, with a label that they have not used before."""
        self.progress.check()
        digest = hashlib.blake2b(repr((label, ranks)).encode(), digest_size=7).digest()
        number = 1 + int.from_bytes(digest, "big")
        try:
            comm = Communicator.open(self._fabric, ranks, number, is_pair, self.settings)
            self.progress.add_comm(comm)
        except Exception as error:  # the other ranks have opened theirs, and would wait for this one
            self.progress.fail(error)
            raise EngineError(own_failure(self.rank, error)) from error
        self.monitor.tracer.follow(comm)
        return Port(self.progress, comm, ranks, self.find_call_site)

    def close_comm(self, comm: Communicator, unused: bool) -> None:
        self.monitor.tracer.write()
        self.monitor.counters.keep(comm)
        self.progress.remove_comm(comm, unused)

    def wait_for_gpus(self, comms: Iterable[Communicator]) -> None:
        """Wait for GPU work whose results were already returned, because the peers' GPUs depend on it."""
        deadline = Deadline(self.settings.peer_timeout)
        for comm in comms:
            while self.progress.gpus_are_at_work(comm) and not deadline.has_passed():
                time.sleep(0.001)

    def start_timeline(self, path: str, marks_cycles: bool, everyone: ProcessSet, at_start: bool) -> None:
        together = everyone if self.settings.timeline_all_ranks else None
        self.monitor.tracer.start(path, marks_cycles, together, keeps_earlier=at_start)
        self.monitor.watchdog.wake_monitor()

    def start_timeline_if_set(self, everyone: ProcessSet) -> None:
        if self.settings.timeline:
            self.start_timeline(self.settings.timeline, self.settings.timeline_mark_cycles, everyone, True)

    def _open_pair(self, peer: int) -> Port:
        return self.open_port(sorted((self.rank, peer)), "pair", is_pair=True)

    def _start_progress(self, undo: ExitStack) -> None:
        has_started = threading.Event()
        errors: list[BaseException] = []

        def serve() -> None:
            _progress_thread.run(self.progress, has_started.set)

        def fail(error: BaseException) -> None:
            (self.progress.fail if has_started.is_set() else errors.append)(error)
            has_started.set()

        undo.callback(start_thread("engine-progress", serve, fail).join)
        undo.callback(self.progress.stop)
        has_started.wait()
        if errors:
            raise errors[0]
