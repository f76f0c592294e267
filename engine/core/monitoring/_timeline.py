"""A timeline in Chrome's trace format. As in Horovod's, each tensor is a "process", and has its name.

The file is valid JSON after every write. Several ranks may share one file, which they lock to write.
"""

import fcntl
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from engine._settings import MAX_RANKS
from engine.core.calls._error_messages import collective
from engine.core.execution._communicator import Communicator
from engine.core.execution._progress import Progress
from engine.core.monitoring import _inspection

_SUBMITTED, _PLANNED, _FINISHED, _CYCLE = range(4)
_END = b"\n]\n"
_FORMAT_VERSION = 1


class Clock(NamedTuple):
    origin_ns: int  # on this rank's monotonic clock
    name: str  # an id that lets ranks tell this timeline's file from an older one


class Timeline:
    def __init__(self, path: str, rank: int, size: int, clock: Clock, marks_cycles: bool) -> None:
        self.marks_cycles = marks_cycles
        self._rank, self._size, self._origin = rank, size, clock.origin_ns
        self._rows: dict[str, int] = {}
        self._busy_rows: dict[int, tuple[str, list[str]]] = {}  # by request: its row, and its free list
        self._free_rows: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._row_counts: Counter[tuple[str, str]] = Counter()
        self._events: list[str] = []
        about = {
            "name": "timeline",
            "ph": "M",
            "pid": 0,
            "args": {"version": _FORMAT_VERSION, "id": clock.name},
        }
        start = b"[\n" + json.dumps(about).encode()
        try:
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o666)
        except OSError as error:
            raise ValueError(f"the timeline {path} cannot be written: {error.strerror}") from None
        try:
            with self._locked():
                if os.pread(self._file, len(start), 0) != start:
                    os.ftruncate(self._file, 0)
                    os.pwrite(self._file, start + _END, 0)
        except OSError as error:
            self.close()
            raise ValueError(f"the timeline {path} cannot be written: {error.strerror}") from None

    def close(self) -> None:
        os.close(self._file)

    def write(self, progress: Progress, comm: Communicator) -> None:
        """Write the communicator's events since the previous call."""
        events, dropped = _inspection.take_events(progress, comm)
        where = "" if len(comm.ranks) == self._size else f" (ranks {', '.join(map(str, comm.ranks))})"
        for moment, time, request, size, refused, (kind, grouped, purpose, name) in events:
            if moment == _CYCLE:
                self._mark("CYCLE_START", time)
                continue
            step = collective(kind, False, purpose).upper()
            was_seen = request in self._busy_rows and moment != _SUBMITTED
            if not was_seen:
                self._take_row(request, collective(kind, bool(grouped), purpose), name, where)
            title, free = self._busy_rows[request]
            fields = f'"ts":{(time - self._origin) / 1000:.3f},"pid":{self._rows[title]},"tid":0'
            if was_seen:
                arguments = f',"args":{{"bytes":{size},"refused":{json.dumps(bool(refused))}}}'
                self._events.append(f'{{"ph":"E",{fields}{arguments if moment == _FINISHED else ""}}}')
            if moment == _FINISHED:
                free.append(self._busy_rows.pop(request)[0])
            else:
                self._events.append(
                    f'{{"ph":"B","name":"{"NEGOTIATE_" * (moment == _SUBMITTED)}{step}",{fields}}}'
                )
        if dropped:
            self._mark(f"{dropped} EVENTS WERE DROPPED", events[-1][1])
            self._busy_rows.clear()
        self._flush()

    def _take_row(self, request: int, call: str, name: str | int | None, where: str) -> None:
        """Assign the request a row. Unnamed requests and messages reuse numbered rows that are free."""
        if isinstance(name, str) and call != "message":
            title, free = f"{call}.{name}{where}", []
        else:
            stem = f"{call}.{name.partition(', number ')[0] if isinstance(name, str) else 'noname'}"
            free = self._free_rows[stem, where]
            if not free:
                free.append(f"{stem}.{self._row_counts[stem, where]}{where}")
                self._row_counts[stem, where] += 1
            title = free.pop()
        self._busy_rows[request] = title, free
        if title not in self._rows:
            row = self._rows[title] = len(self._rows) * MAX_RANKS + self._rank + 1
            for key, arguments in (
                ("process_name", {"name": title}),
                ("process_labels", {"labels": f"rank {self._rank}"}),
                ("process_sort_index", {"sort_index": row}),
            ):
                self._events.append(json.dumps({"name": key, "ph": "M", "pid": row, "args": arguments}))

    def _mark(self, name: str, time: int) -> None:
        mark = {
            "ph": "i",
            "name": name,
            "s": "g",
            "ts": (time - self._origin) / 1000,
            "pid": 0,
            "tid": self._rank,
        }
        self._events.append(json.dumps(mark))

    def _flush(self) -> None:
        """Write the events in small pieces, since a kill can cut a large write short."""
        events, self._events = self._events, []
        for first in range(0, len(events), 32):
            text = "".join(f",\n{event}" for event in events[first : first + 32]).encode() + _END
            with self._locked():
                end = os.fstat(self._file).st_size - len(_END)
                if os.pwrite(self._file, text, end) < len(text):
                    os.ftruncate(self._file, end)
                    os.pwrite(self._file, _END, end)
                    raise OSError("the disk is full")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_UN)
