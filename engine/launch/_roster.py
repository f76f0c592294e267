"""Who works where in an elastic job. These decisions do no I/O, and are given the time."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from engine.launch._hosts import Hosts, places
from engine.net._membership import NO_STATE

_WHOLE_HOST = -1  # in place of a seat


@dataclass(eq=False)
class Worker:
    """A process of the job, whose rank may change."""

    number: int  # in the order of starting
    host: str
    seat: int  # the lowest number that was free on its host
    rank: int = 0  # provisional until it is a member
    commits: int = NO_STATE
    is_member: bool = False  # of the current generation
    was_member: bool = False  # of any
    is_waiting: bool = False  # for a place
    has_paused: bool = False  # it has stopped its engine of its own accord
    is_at_fault: bool = False  # it has met an error that no reset can mend
    is_leaving: bool = False  # it is exiting, or has been told to


class Slots:
    """The hosts on offer, less the slots and hosts that have failed."""

    def __init__(self, cooldown: tuple[float, float] | None) -> None:
        self.offered: Hosts = {}
        self._cooldown = cooldown
        self._failures: Counter[tuple[str, int]] = Counter()
        self._bans: list[tuple[str, int, float]] = []  # each with its end

    def ban(self, host: str, seat: int | None, now: float) -> float:
        """A slot or, with no seat, the whole host. Returns for how long; that doubles with each failure."""
        key = host, _WHOLE_HOST if seat is None else seat
        seconds = math.inf
        if self._cooldown is not None:
            seconds = min(self._cooldown[0] * 2 ** min(self._failures[key], 64), self._cooldown[1])
        self._failures[key] += 1
        self._bans = [ban for ban in self._bans if ban[2] > now] + [(*key, now + seconds)]
        return seconds

    def usable(self, now: float) -> Hosts:
        usable = dict(self.offered)
        for host, seat, end in self._bans:
            if end > now and host in usable:
                usable[host] = 0 if seat == _WHOLE_HOST else usable[host] - 1
        return {host: count for host, count in usable.items() if count > 0}

    def surplus(self, workers: Iterable[Worker]) -> list[Worker]:
        """Those whose slots are no longer on offer."""
        room, surplus = Counter(self.offered), []
        for worker in sorted(workers, key=lambda each: (not each.is_member, each.seat)):
            room[worker.host] -= 1
            if room[worker.host] < 0:
                surplus.append(worker)
        return surplus

    def vacancies(self, workers: Collection[Worker], most: int, now: float) -> list[tuple[str, int]]:
        """The hosts and seats on which more can start. A process holds its seat until it has exited."""
        wanted = max(most - len(workers) + len(self.surplus(workers)), 0)
        taken, counts = {(each.host, each.seat) for each in workers}, Counter(each.host for each in workers)
        found: list[tuple[str, int]] = []
        for host, count in self.usable(now).items():
            seats = (seat for seat in itertools.count() if (host, seat) not in taken)
            room = min(max(count - counts[host], 0), wanted - len(found))
            found += [(host, seat) for seat in itertools.islice(seats, room)]
        return found


def _seniority(worker: Worker) -> tuple[bool, int]:
    return not worker.is_member, worker.rank


def choose(arrived: Sequence[Worker], surplus: Collection[Worker], most: int) -> list[Worker]:
    """In the order of their ranks, with each host's together.

    The first has the newest commit. If only workers on withdrawn slots have that, one stays to hand it over.
    """
    first = min(arrived, key=lambda each: (-each.commits, each in surplus, _seniority(each)))
    if first in surplus and first.commits == NO_STATE:
        return []
    others = sorted((each for each in arrived if each is not first and each not in surplus), key=_seniority)
    chosen = [first, *others][: max(most, 1 + (first in surplus))]
    hosts = list(dict.fromkeys(each.host for each in chosen))
    return sorted(chosen, key=lambda each: hosts.index(each.host))


def variables(ordered: Sequence[Worker]) -> dict[Worker, dict[str, str]]:
    """HOROVOD_RANK and its kin. Local ranks follow the seats, whatever the order of the ranks."""
    by_host = places(dict(Counter(each.host for each in ordered)))
    free = {host: iter(each.values()) for host, each in by_host.items()}
    seated = {worker: next(free[worker.host]) for worker in sorted(ordered, key=lambda each: each.seat)}
    return {worker: seated[worker] | {"HOROVOD_RANK": str(rank)} for rank, worker in enumerate(ordered)}
