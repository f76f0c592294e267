"""An engine separate from the one that `init()` starts, for a framework with its own groups and store."""

import atexit
import json
import multiprocessing.util
import os
import secrets
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable

from engine._settings import Settings
from engine.core.calls._calls import port_of
from engine.core.monitoring import _inspection
from engine.core.session._context import Context, contexts
from engine.core.session._process_set import ProcessSet
from engine.net._interfaces import chosen_address
from engine.net._placement import Placement, given_addresses, shm_domain


class GroupRanks(ProcessSet):
    """The process set of one group. Its ranks are in the group's order, which need not be sorted."""

    def checked_ranks(self) -> list[int]:
        """Return `ranks`, or raise if the group has been closed."""
        return port_of(self).ranks

    def gpus_used(self) -> list[int]:
        return _inspection.gpus(port_of(self).comm)

    def completed_requests(self) -> int:
        """How many of the group's collectives all its ranks have made."""
        port = port_of(self)
        return int(_inspection.counters(port.progress, port.comm)["requests"])

    @property
    def is_open(self) -> bool:
        return self._port is not None

    def _why_unusable(self) -> ValueError:
        return ValueError("the process group has been destroyed")


class StandaloneEngine(Context, ABC):
    """A subclass says how the ranks reach each other at the start, and may set `find_call_site`.

    An adapter may also use `rank`, `size`, `forked`, `refuse_if_forked`, `point_to_point` and
    `start_timeline_if_set`.
    """

    user: str  # the adapter's name in error messages

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        """Start the engine. Ranks may be up to `timeout` seconds late, both to start and for a call."""
        settings = Settings.read(os.environ)
        if settings.backend == "mpi":
            raise ValueError(f"ENGINE_BACKEND is mpi, which {self.user} does not use")
        timeout = min(timeout, 1e6)
        self._follows_timeouts = not settings.stall_shutdown_time_seconds
        settings = settings._replace(
            stall_shutdown_time_seconds=settings.stall_shutdown_time_seconds or timeout
        )
        super().__init__(self._find_placement(rank, size, timeout), settings, lambda: None)
        self._close_callbacks: list[Callable[[], None]] = []
        self._labels: Counter[str] = Counter()
        # A child of multiprocessing ends without `atexit`, and would seem to have died.
        self._undo.callback(multiprocessing.util.Finalize(None, self.close, exitpriority=0).cancel)

    @abstractmethod
    def rendezvous(
        self, rank: int, size: int, timeout: float, entry: str, decide: Callable[[list[str]], str]
    ) -> str:
        """Call `decide` on rank 0 with every rank's `entry`, and return its answer on all ranks."""

    @abstractmethod
    def own_address(self) -> str:
        """The address at which the other hosts can reach this one, unless the user has chosen one."""

    def open_group(self, ranks: list[int], name: str, timeout: float) -> tuple[GroupRanks, str]:
        """Return the group's process set, and a label that no other group of these ranks has had."""
        self.allow_lateness(timeout)
        self._labels[key := f"{name} {ranks}"] += 1
        label = name if self._labels[key] == 1 else f"{name}.{self._labels[key]}"
        group = GroupRanks(ranks)
        group.ranks = ranks
        group._port = self.open_port(ranks, f"group {label}")
        return group, label

    def close_group(self, group: GroupRanks, closes_engine: bool, stop_callbacks: Callable[[], None]) -> None:
        """Close a group. It refuses further calls before `stop_callbacks` or `close` is called."""
        assert group._port is not None
        comm, group._port = group._port.comm, None
        if closes_engine:
            return self.close()
        stop_callbacks()
        self.wait_for_gpus([comm])
        if not self.progress.has_halted and not self.progress.in_flight(comm):
            self.close_comm(comm, unused=False)

    def allow_lateness(self, seconds: float) -> None:
        """Let calls wait that long for a late rank, unless the user has set the engine's own limit."""
        if self._follows_timeouts:
            self.monitor.lateness.allow(seconds)

    def on_close(self, callback: Callable[[], None]) -> None:
        """Register a callback that `close` runs once all operations are over."""
        self._close_callbacks.append(callback)

    def close(self) -> None:
        if not self.forked and self in contexts:
            self.wait_for_gpus(_inspection.comms(self.progress))
            super().close()
            for callback in self._close_callbacks:
                callback()

    def _find_placement(self, rank: int, size: int, timeout: float) -> Placement:
        if size == 1:
            return Placement(0, 1, b"")

        def decide(hosts: list[str]) -> str:
            addresses = self._addresses() if len(set(hosts)) > 1 else []
            return json.dumps([secrets.token_hex(32), addresses])

        secret, addresses = json.loads(self.rendezvous(rank, size, timeout, shm_domain(), decide))
        return Placement(rank, size, secret.encode(), tuple(addresses))

    def _addresses(self) -> list[str]:
        return list(given_addresses(os.environ)) or [chosen_address(os.environ) or self.own_address()]


def _for_each_engine(action: Callable[[StandaloneEngine], None]) -> None:
    for context in list(contexts):
        if isinstance(context, StandaloneEngine):
            action(context)


atexit.register(_for_each_engine, StandaloneEngine.close)
os.register_at_fork(after_in_child=lambda: _for_each_engine(StandaloneEngine.disown))
