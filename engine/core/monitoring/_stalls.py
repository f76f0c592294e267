"""Finding requests that other ranks are late for or that never finish, and ranks that wait for each other.

No class here reads a clock: `now` is in seconds, and stands still while the job is suspended.
"""

import math
import zlib
from collections.abc import Callable, Sequence

from engine._errors import list_ranks, log
from engine._settings import Settings
from engine.backends._status_table import StatusTable
from engine.core.monitoring._status_records import JobStatus, StatusRecord, read_record, read_records
from engine.core.monitoring._waits import Wait

_ANSWER_SECONDS = 1.0  # the time allowed for all ranks to answer a query
_NOTICE_SECONDS = 0.5  # how long a rank has already been blocked when it publishes that
_REPORT_SECONDS = 1.2  # the delay before a report; by then, a name used for two collectives is refused


class Lateness:
    """Warns of requests that other ranks are late for, and halts the job if a time limit is set."""

    def __init__(
        self, status_table: StatusTable, rank: int, settings: Settings, halt: Callable[[], None]
    ) -> None:
        self._status_table, self._rank, self._halt = status_table, rank, halt
        self._warn_after = settings.stall_check_time_seconds
        self._halt_after = settings.stall_shutdown_time_seconds or math.inf
        self._asked_at: float | None = None
        self._warned_at = -math.inf

    def allow(self, seconds: float) -> None:
        """Raise the limit after which the job is halted to at least `seconds`."""
        self._halt_after = max(self._halt_after, seconds)

    def count_overdue(self, seconds: Sequence[float]) -> int:
        return sum(age >= min(self._warn_after, self._halt_after) - _ANSWER_SECONDS for age in seconds)

    def look(self, now: float, waits: Sequence[Wait], seconds: Sequence[float], heard_at: float) -> None:
        """Query, warn or halt if a request is overdue. `heard_at` is the time of any rank's last query."""
        late = [(wait, age) for wait, age in zip(waits, seconds, strict=True) if not wait.is_running]
        late = [(wait, age) for wait, age in late if not wait.is_join]  # a join may wait for a whole epoch
        age = late[0][1] if late else -math.inf
        halt_in = self._halt_after - age
        warn_in = max(self._warn_after - age, self._warned_at + self._warn_after - now)
        if min(halt_in, warn_in) > _ANSWER_SECONDS:
            self._asked_at = None
        elif self._asked_at is None:
            self._asked_at = now
            if now - heard_at > _ANSWER_SECONDS / 2:
                self._status_table.add_query()
        elif now - self._asked_at >= _ANSWER_SECONDS and min(halt_in, warn_in) <= 0:
            if warn_in <= 0:
                self._warn(late[0][0])
                self._warned_at = now
            if halt_in <= 0:
                self._halt()
            elif halt_in > _ANSWER_SECONDS:
                self._asked_at = None

    def _warn(self, oldest: Wait) -> None:
        """Log the warning, unless a lower rank is about to log the same."""
        records = read_records(self._status_table)
        if not _overdue_on(records[: self._rank], oldest):
            log(f"some ranks are late, and may be busy or waiting elsewhere:{JobStatus(records).report()}")


class SlowOperations:
    """Warns of a request that all its ranks have submitted, and that does not finish."""

    def __init__(self, status_table: StatusTable, rank: int, settings: Settings) -> None:
        self._status_table, self._rank = status_table, rank
        self._warn_after = settings.stall_check_time_seconds
        self._running_since: dict[tuple[int, int], float] = {}  # by token and time of submission
        self._warned_at = -math.inf

    def look(self, now: float, waits: Sequence[Wait]) -> None:
        running = {(wait.token, wait.since): wait for wait in waits if wait.is_running}
        self._running_since = {key: self._running_since.get(key, now) for key in running}
        if not running:
            return
        key, since = min(self._running_since.items(), key=lambda pair: pair[1])
        if now - max(since, self._warned_at) < max(self._warn_after, _ANSWER_SECONDS):
            return
        self._warned_at = now
        ranks = sorted({self._rank, *_overdue_on(read_records(self._status_table), running[key])})
        if ranks[0] == self._rank:
            log(
                f"{running[key].what} has been running for {now - since:.0f} s on {list_ranks(ranks)}; "
                "all its ranks have submitted it, so a rank, a link or a GPU is slow or stuck"
            )


def _overdue_on(records: Sequence[StatusRecord], wait: Wait) -> list[int]:
    return [
        rank
        for rank, record in enumerate(records)
        if wait.token in record.get("tokens", ())[: record.get("overdue", 0)]
    ]


class Deadlock:
    """A deadlock is proved once every rank says that it is still blocked after it has seen that all are.

    If any rank has a doubt, such as another thread that may yet submit a request, it is only reported.
    """

    def __init__(
        self, status_table: StatusTable, rank: int, settings: Settings, halt: Callable[[], None]
    ) -> None:
        self._status_table, self._rank, self._halt = status_table, rank, halt
        self._halt_after = settings.deadlock_timeout
        self._seen: int | None = None
        self._since = 0.0
        self._has_reported = False

    def see(self, now: float, period: int | None) -> int | None:
        """Update and return the digest of all ranks' blocked periods, or None unless all are blocked."""
        seen = None if period is None else self._digest(period)
        if seen != self._seen:
            self._seen, self._since, self._has_reported = seen, now - _NOTICE_SECONDS, False
        return seen

    def look(self, now: float) -> None:
        waited = now - self._since
        is_due = 0 < self._halt_after <= waited
        if self._seen is None or not (is_due or (waited >= _REPORT_SECONDS and not self._has_reported)):
            return
        job_status = JobStatus(read_records(self._status_table))
        present = [rank for rank, record in enumerate(job_status.records) if not record.get("left")]
        if (
            any(job_status.records[rank].get("seen") != self._seen for rank in present)
            or job_status.can_move()
        ):
            return
        doubts = [
            f"{record['doubt']} of rank {rank}"
            for rank, record in enumerate(job_status.records)
            if record.get("doubt")
        ]
        if is_due and not doubts:
            return self._halt()
        is_news, self._has_reported = not self._has_reported, True
        if is_news and self._rank == present[0]:
            when = f"; StallError follows after {self._halt_after:g} s" if self._halt_after else ""
            when = f"; they keep waiting, since {doubts[0]} may yet free them" if doubts else when
            log(f"all ranks are blocked on requests that cannot match{when}:{job_status.report()}")

    def _digest(self, own: int) -> int | None:
        periods = []
        for rank in range(self._status_table.size):
            record: StatusRecord = (
                {"blocked": own} if rank == self._rank else read_record(self._status_table, rank)
            )
            if not record.get("blocked") and not record.get("left"):
                return None
            periods.append(record.get("blocked"))
        return zlib.crc32(repr(periods).encode())
