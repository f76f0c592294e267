"""Process sets that share ranks, on the double. It lets one NCCL kernel at a time be in flight on a GPU."""

import itertools
import os
import random
import time

import pytest

import engine
from support.gpu import arrays, driver
from support.gpu.ranks import GpuJob

pytestmark = pytest.mark.slow

SETS = ([0, 1], [1, 2], [0, 2])


@pytest.fixture(scope="module", params=["one host", "three hosts"])
def job(request):
    hosts = {} if request.param == "one host" else {"each": lambda rank: {"ENGINE_HOST_ID": rank}}
    with GpuJob(3, ENGINE_CHUNK_BYTES=1 << 16, **hosts) as job:
        job.run(lambda rank, size: [engine.add_process_set(ranks) for ranks in SETS] and None)
        yield job


def own_sets():
    everyone = engine.core.session._runtime.running().sets.values()
    return [each for each in everyone if each.included()]


def launched_lengths(since):
    return [count for _, function, count in driver.launch_log()[since:] if function == "ncclAllReduce"]


def test_any_order_of_calls_gives_one_order_of_launches(job):
    """An operation's length identifies it. The first round also starts the communicators."""

    def check(rank, size):
        chance, since = random.Random(rank), len(driver.launch_log())
        for turn in range(40):
            calls = [(each, 1 + each.process_set_id + 4 * turn) for each in own_sets()]
            chance.shuffle(calls)
            handles = []
            for each, length in calls:
                time.sleep(chance.choice([0, 0, 0.0003, 0.002]))
                array = arrays.full(length, rank)
                handles.append(engine.allreduce_async(array, name="x", op=engine.Sum, process_set=each))
            totals = [engine.synchronize(handle) for handle in handles]
            for total, (each, _) in zip(totals, calls, strict=True):
                assert set(total.get()) == {sum(each.ranks)}
        return launched_lengths(since)

    orders = job.run(check)
    assert [len(order) for order in orders] == [120] * 3
    # One order exists if some operation is always first on every rank that has it left.
    while any(orders):
        firsts = [each[0] for each in orders if each]
        ready = [first for first in firsts if all(first not in each[1:] for each in orders)]
        assert ready, f"the ranks would wait for each other in {firsts}"
        orders = [[length for length in each if length != ready[0]] for each in orders]


def test_new_sets_start_while_the_only_other_one_launches():
    """One rank may still have a single communicator when its peer has proposed a launch on the second."""
    with GpuJob(3, ENGINE_CHUNK_BYTES=1 << 16, each=lambda rank: {"ENGINE_HOST_ID": rank}) as job:

        @job.run
        def _(rank, size):
            for turn in range(80):
                new = engine.add_process_set([0, 1 + turn % 2])
                if new.included():
                    first = engine.allreduce_async(arrays.full(3, 1), op=engine.Sum, process_set=new)
                for _ in range(8):
                    assert engine.allreduce(arrays.full(3, 1), op=engine.Sum).get().tolist() == [3] * 3
                if new.included():
                    assert engine.synchronize(first).get().tolist() == [2] * 3
                engine.remove_process_set(new)


def test_a_set_that_waits_for_a_late_rank_holds_up_no_other(job):
    @job.run
    def _(rank, size):
        pair = next(each for each in own_sets() if each.ranks == [[0, 1], [0, 1], [1, 2]][rank])
        if rank == 0:
            waiting = engine.allreduce_async(arrays.full(3, rank), name="late")
        if rank < 2:
            assert engine.allreduce(arrays.full(3, rank), process_set=pair).get().tolist() == [0.5] * 3
        if rank > 0:
            waiting = engine.allreduce_async(arrays.full(3, rank), name="late")
        assert engine.synchronize(waiting).get().tolist() == [1] * 3


def test_messages_go_round_a_ring_as_sends_and_receives(job):
    @job.run
    def _(rank, size):
        with driver.counting("ncclSend", "ncclRecv", "ncclBroadcast") as made:
            for step, length in itertools.product((1, -1), (3, 40_000)):
                sent, received = arrays.full(length, rank), arrays.full(length, -1)
                handles = [
                    engine.send_async(sent, (rank + step) % size),
                    engine.recv_async_(received, (rank - step) % size),
                ]
                for handle in handles:
                    engine.synchronize(handle)
                assert set(received.get()) == {(rank - step) % size}
        assert made["ncclSend"] == made["ncclRecv"] >= 4
        assert made["ncclBroadcast"] == 0


def test_no_thread_is_started_for_an_operation_and_no_variable_is_set(job):
    @job.run
    def _(rank, size):
        engine.allreduce(arrays.full(3, 1)).get()
        assert driver.count("NCCL threads") == 0
        assert not [name for name in os.environ if name.startswith("NCCL_")]
