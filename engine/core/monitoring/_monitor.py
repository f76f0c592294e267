"""The monitor thread. The watchdog wakes it to look at pending requests and publish this rank's status."""

import functools
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from engine._settings import Settings
from engine.backends._interface import FailureKind
from engine.backends._status_table import StatusTable
from engine.core.execution._progress import Progress
from engine.core.monitoring._blocking import Blocking
from engine.core.monitoring._counters import Counters
from engine.core.monitoring._failure_reports import FailureReports
from engine.core.monitoring._stalls import Deadlock, Lateness, SlowOperations
from engine.core.monitoring._status_records import StatusRecord, details, shortened, write_record
from engine.core.monitoring._tracer import Tracer
from engine.core.monitoring._waits import Wait, list_waits
from engine.core.monitoring._watchdog import Watchdog

_YOUNG_NS = 100_000_000  # younger requests are ignored, unless there is a status query
_ANSWER_STANDS_SECONDS = 3.0


class Monitor:
    def __init__(
        self,
        progress: Progress,
        status_table: StatusTable,
        rank: int,
        settings: Settings,
        on_peer_failure: Callable[[], None],
    ) -> None:
        self.watchdog = Watchdog(progress, settings.peer_timeout)
        self.counters = Counters(progress)
        self.tracer = Tracer(progress, rank, status_table.size)
        self._progress, self._status_table, self._rank, self._settings = (
            progress,
            status_table,
            rank,
            settings,
        )
        halt = functools.partial(progress.report, FailureKind.STALLED)
        self.lateness = Lateness(status_table, rank, settings, halt)
        self._deadlock = Deadlock(status_table, rank, settings, halt)
        self._slow_operations = SlowOperations(status_table, rank, settings)
        self._blocking = Blocking(self.counters)
        self._failures = FailureReports(progress, status_table, rank, settings, self.tracer, on_peer_failure)
        self._other_waits: dict[int, Wait] = {}  # by thread
        self._query, self._heard_at = 0, -math.inf
        self._published: object = None
        self._publishing = threading.Lock()
        self._has_left = self._has_halted_early = False

    def serve(self) -> None:
        now, last_tick = 0.0, time.monotonic_ns()
        while (times := self.watchdog.wait()) is not None:
            tick, resumed_at = times
            now += (tick - max(last_tick, resumed_at)) / 1e9
            last_tick = tick
            self.tracer.write()
            with self._publishing:
                if not self._progress.has_halted and not self._has_left:
                    self._look(now, tick, resumed_at)
            if self.tracer.is_on or self._other_waits or (self._published and not self._progress.has_halted):
                self.watchdog.wake_monitor()

    def leave(self) -> None:
        """Publish that this rank has left. After a halt, keep its last record for the others' errors."""
        with self._publishing:
            self._has_left = True
            self._has_halted_early = self._progress.has_halted
            if not self._has_halted_early:
                write_record(self._status_table, self._rank, {"left": True})

    def close(self) -> None:
        """Release the monitor. Call this only after its thread has ended."""
        self.tracer.stop()
        self._failures.close(self._has_halted_early)

    @contextmanager
    def waiting_for(self, what: str, members: Sequence[int]) -> Iterator[None]:
        """Report a wait that is not for a request, such as one for a message from any rank."""
        thread = threading.get_native_id()
        self._other_waits[thread] = Wait(-1 - self._rank, time.monotonic_ns(), members, True, name=what)
        self.watchdog.wake_monitor()
        try:
            yield
        finally:
            del self._other_waits[thread]

    def _look(self, now: float, tick: int, resumed_at: int) -> None:
        if self._status_table.queries != self._query:
            self._query, self._heard_at = self._status_table.queries, now
        is_asked = now - self._heard_at < _ANSWER_STANDS_SECONDS
        before = time.monotonic_ns() if is_asked else tick - _YOUNG_NS
        waits = list_waits(self._progress, before) + list(self._other_waits.values())
        waits.sort(key=lambda wait: wait.since)
        seconds = [max(tick - max(wait.since, resumed_at), 0) / 1e9 for wait in waits]
        checks = not self._settings.stall_check_disable
        waiters = {*self._progress.waiters, *self._other_waits}
        period = self._blocking.look(waits, waiters) if checks else None
        record: StatusRecord = {"blocked": period, "seen": self._deadlock.see(now, period)}
        overdue = self.lateness.count_overdue(seconds) if checks else 0
        is_full = is_asked or overdue or record["seen"] is not None
        gist = None
        if is_full:
            # In a deadlock, republish as the age grows, so that reported times are accurate to a fifth.
            age = round(4 * math.log2(max([1, *seconds]))) if record["seen"] is not None else 0
            gist = record.copy(), self._query, overdue, age, [wait.token for wait in waits]
        if (news := gist or period) != self._published and not self._progress.has_halted:
            if is_full:
                record |= details(waits, seconds) | {"answers": self._query, "overdue": overdue}
                record |= {"doubt": shortened(self._blocking.doubt)}
                record |= {
                    "host": socket.gethostname(),
                    "process": os.getpid(),
                    "stats": self.counters.read(),
                }
            write_record(self._status_table, self._rank, record)
            self._published = news
        if checks:
            self.lateness.look(now, waits, seconds, self._heard_at)
            self._slow_operations.look(now, waits)
            self._deadlock.look(now)
