"""Seeded simulations of the real planner, cache and announcer, with no processes and no I/O."""

import collections
import contextlib
import itertools
import random
import struct
from typing import NamedTuple

import pytest

from engine.backends._interface import Kind
from engine.core.negotiation._simulation import SimulatedHost, SimulatedRank

INT32, FLOAT32 = 5, 11


class Call(NamedTuple):
    number: int  # the same on every rank that makes this call
    kind: Kind
    name: str | None
    tensors: list


def as_merged(messages, per_host):
    """What each rank hears if the messages go between hosts."""
    ranks = list(range(len(messages)))
    members = [ranks[first : first + per_host] for first in ranks[::per_host]]
    hosts = [SimulatedHost(members, host, True) for host in range(len(members))]
    for host, own in zip(hosts, members, strict=True):
        host.begin([messages[rank] for rank in own])
    for step in range(hosts[0].steps):
        for target, packet in [host.send(step) for host in hosts]:
            hosts[target].receive(step, packet)
    return [hosts[rank // per_host].messages() for rank in ranks]


class World:
    """Checks at every round that all ranks derive the same plan and hold the same cache."""

    def __init__(self, size, capacity=64, sequence_limit=512, record_limit=16384, threshold=1 << 20):
        self.ranks = [
            SimulatedRank(rank, size, capacity, sequence_limit, record_limit, threshold)
            for rank in range(size)
        ]
        self.capacity, self.threshold = capacity, threshold
        self.posted = {}
        self.plans = []
        self.outcomes = collections.defaultdict(dict)  # by call number and rank: (outcome, round)

    def submit(self, rank, call):
        self.ranks[rank].submit(call, call.kind, call.name, call.tensors)

    def nudge(self, rank):
        """Let one rank run. Returns whether it posted."""
        if rank in self.posted or (message := self.ranks[rank].announce(bool(self.posted))) is None:
            return False
        self.posted[rank] = message
        if len(self.posted) == len(self.ranks):
            self._finish_round()
        return True

    def settle(self):
        for _ in range(10_000):
            if not sum(self.nudge(rank) for rank in range(len(self.ranks))):
                return
        raise AssertionError("the ranks hold rounds for ever")

    def everywhere(self, *calls):
        """Returns whether each call hit the cache."""
        start = len(self.plans)
        for rank, call in itertools.product(range(len(self.ranks)), calls):
            self.submit(rank, call)
        self.settle()
        return [step[1] for plan in self.plans[start:] for step in plan["steps"]]

    def _finish_round(self):
        messages = [self.posted.pop(rank) for rank in range(len(self.ranks))]
        # The first rank goes by the messages as they were posted, and the others by what their hosts merged.
        heard = [messages, *as_merged(messages, 1 + len(self.plans) % 3)[1:]]
        decisions = [rank.decide(each) for rank, each in zip(self.ranks, heard, strict=True)]
        plan = decisions[0][0]
        assert all(other == plan for other, _ in decisions)
        assert len(set(plan["cache"].values())) == len(plan["cache"]) <= self.capacity
        self.plans.append(plan)
        runnable = {}
        for index, (outcome, *_) in enumerate(plan["steps"]):
            calls = {rank: tags[index] for rank, (_, tags) in enumerate(decisions) if tags[index] is not None}
            assert len({call.number for call in calls.values()}) == 1, "a step mixes different calls"
            for rank, call in calls.items():
                assert rank not in self.outcomes[call.number]
                self.outcomes[call.number][rank] = outcome, len(self.plans)
            if outcome == "run":
                runnable |= {(index, i): (call.kind, *tensor) for i, tensor in enumerate(call.tensors)}
        assert sorted(part for batch in plan["batches"] for part in batch) == sorted(runnable)
        for batch in plan["batches"]:
            members = [runnable[part] for part in batch]
            assert len({member[:2] for member in members}) == 1
            if len(batch) > 1 and members[0][0] != Kind.ALLGATHER:
                assert sum(4 * member[2] for member in members) <= self.threshold


def random_programs(rng, size, numbers, joins):
    """What each rank submits in one phase, and the outcome that each call must have."""
    names = [*rng.sample("abcdefghijkl", rng.randint(0, 9)), *[None] * rng.randint(0, 7)]
    turns = [rng.randint(0, names.count(None)) if joins else len(names) for _ in range(size)]
    programs, expected, turn = [[] for _ in range(size)], {}, 0
    for name in names:
        kind = rng.choice([Kind.ALLREDUCE] * 6 + [Kind.BROADCAST, Kind.ALLGATHER])
        tensors = [(FLOAT32, 10)]
        if rng.random() < 0.25:
            tensors = [
                (rng.choice([INT32, FLOAT32]), rng.choice([0, 10, 30])) for _ in range(rng.randint(1, 4))
            ]
        call = Call(next(numbers), kind, name, tensors)
        if name is None:  # a rank makes the first so many unnamed calls
            makers, turn = [rank for rank in range(size) if turns[rank] > turn], turn + 1
        else:
            makers = [rank for rank in range(size) if not joins or rng.random() < 0.7]
        odd = rng.choice(makers) if len(makers) > 1 and rng.random() < 0.15 else None
        for rank in makers:
            programs[rank].append(call._replace(tensors=[*tensors, (INT32, 1)]) if rank == odd else call)
        stranded = len(makers) < size and kind != Kind.ALLREDUCE
        expected[call.number] = makers, "mismatch" if odd is not None else "joined" if stranded else "run"
    for program in programs:
        unnamed = iter([call for call in program if call.name is None])
        rng.shuffle(program)
        program[:] = [call if call.name else next(unnamed) for call in program]
    return programs, expected


def simulate(rng, world, phases):
    size, numbers, clock = len(world.ranks), itertools.count(), itertools.count(1)
    for _ in range(phases):
        joins = rng.random() < 0.3
        programs, expected = random_programs(rng, size, numbers, joins)
        left = {
            rank: [*program, *["join"] * joins] for rank, program in enumerate(programs) if program or joins
        }
        eagerness, last = rng.choice([0.1, 0.6, 0.9]), None
        while left:
            if rng.random() < eagerness:
                world.nudge(rng.randrange(size))
                continue
            rank = rng.choice(list(left))
            call = left[rank].pop(0)
            if call == "join":
                world.ranks[rank].join("join", next(clock))
                last = rank
            else:
                world.submit(rank, call)
                if call.name and rng.random() < 0.1:
                    world.ranks[rank].report_overdue(call.kind, call.name)
            if not left[rank]:
                del left[rank]
        world.settle()
        for number, (makers, outcome) in expected.items():
            results = world.outcomes[number]
            assert {rank: result[0] for rank, result in results.items()} == dict.fromkeys(makers, outcome)
            assert len({result[1] for result in results.values()}) <= 1
        if joins:
            assert world.plans[-1]["last_joined"] == last


@pytest.mark.parametrize("seed", range(20))
def test_ranks_derive_the_same_plan_under_any_order_of_arrival(seed):
    rng = random.Random(seed)
    for _ in range(25):
        limits = [[0, 1, 3, 8, 200], [1, 3, 512], [24, 100, 16384], [0, 100, 1 << 20]]
        simulate(rng, World(rng.choice([1, 2, 3, 4, 8]), *map(rng.choice, limits)), phases=12)


def test_a_thousand_ranks():
    world = World(1000)
    calls = [allreduce(0, "a"), allreduce(1, None)]
    assert world.everywhere(*calls) == [False, False]
    assert world.everywhere(*(call._replace(number=call.number + 2) for call in calls)) == [True, True]


def allreduce(number, name, length=10):
    return Call(number, Kind.ALLREDUCE, name, [(FLOAT32, length)])


@pytest.mark.parametrize("seed", range(5))
def test_cache_behaves_as_a_least_recently_used_map(seed):
    rng, world, model = random.Random(seed), World(2, capacity=5), collections.OrderedDict()
    for number in range(400):
        name, length = rng.choice([*"abcdefg", None]), rng.choice([1, 1, 1, 1, 2])
        key = name or length
        assert world.everywhere(allreduce(number, name, length)) == [model.pop(key, None) == length]
        model[key] = length
        if len(model) > 5:
            model.popitem(last=False)


def test_a_cached_request_is_one_bit():
    world = World(2, capacity=1024)
    world.everywhere(*(allreduce(i, f"layer.{i}") for i in range(640)))
    for i in range(640):
        world.submit(0, allreduce(1000 + i, f"layer.{i}"))
    assert len(world.ranks[0].announce(False)) == 16 + 640 // 8


def test_rounds_stop_when_nobody_has_news():
    world = World(3)
    world.submit(0, allreduce(0, "a"))
    world.submit(1, allreduce(1, "b"))
    world.settle()
    assert (len(world.plans), sorted(world.posted)) == (0, [0, 1])  # rank 2 was left alone
    world.submit(2, allreduce(2, "c"))
    world.settle()
    assert (len(world.plans), world.posted) == (1, {})


@pytest.mark.parametrize("seed", range(30))
def test_one_name_may_be_in_flight_for_two_collectives(seed):
    rng, world = random.Random(seed), World(3, record_limit=40)
    for number in range(0, 10, 2):
        calls = [allreduce(number, "x"), Call(number + 1, Kind.BROADCAST, "x", [(INT32, 1)])]
        for rank in rng.sample(range(3), 3):
            for call in rng.sample(calls, 2):
                world.submit(rank, call)
                world.nudge(rng.randrange(3))
            world.ranks[rank].report_overdue(rng.choice(calls).kind, "x")
        world.settle()
        for call in calls:
            assert [outcome for outcome, _ in world.outcomes[call.number].values()] == ["run"] * 3


def test_a_damaged_announcement_is_refused_or_harmless():
    rng, world = random.Random(0), World(1)
    world.submit(0, allreduce(0, "a"))
    message = world.ranks[0].announce(False)
    for damaged in (
        b"",
        message[:15],
        struct.pack("4I", 0, 2**32 - 1, 0, 0),
        message[:16] + b"\x09" + message[17:],
    ):
        with pytest.raises(ValueError, match="malformed"):
            World(1).ranks[0].decide([damaged])
    for _ in range(3000):
        damaged = bytearray(message)
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        with contextlib.suppress(ValueError):
            assert len(World(2).ranks[0].decide([message, bytes(damaged)])[0]["steps"]) <= 1
