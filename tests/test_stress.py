"""A seeded mix of everything at once, under each way of waiting."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import engine
from support.backends import job_on
from support.ranks import pretend_cores
from support.reference import assert_same

pytestmark = pytest.mark.slow


def mix(thread, rank, process_set, steps):
    """All members draw the same calls, and each makes them in its own order and at its own pace."""
    shared, own = random.Random(thread), random.Random(100 * thread + rank)
    ranks = process_set.ranks
    for step in range(steps):
        calls = []
        for slot in range(shared.randint(1, 6)):
            length = shared.choice([0, 1, 1, 1, 50, 3000, 40_000])
            values = {each: np.arange(length) + 7 * each + step for each in ranks}
            root = shared.choice(ranks)
            start, keywords, expected = shared.choice(
                [
                    (engine.allreduce_async_, {"op": engine.Sum}, sum(values.values())),
                    (engine.allreduce_async, {"op": engine.Max}, values[ranks[-1]]),
                    (engine.broadcast_async, {"root_rank": root}, values[root]),
                    (engine.allgather_async, {}, np.concatenate(list(values.values()))),
                ]
            )
            calls.append((start, values[rank], keywords | {"name": f"{thread}.{slot}"}, expected))
        own.shuffle(calls)
        handles = []
        for start, tensor, keywords, expected in calls:
            time.sleep(own.choice([0] * 9 + [0.003]))
            handles.append((start(tensor, process_set=process_set, **keywords), expected))
        own.shuffle(handles)
        for handle, expected in handles:
            while own.random() < 0.5 and not engine.poll(handle):
                time.sleep(0.0002)
            assert_same(engine.synchronize(handle), expected)


@pytest.mark.parametrize(("backend", "ranks"), [("shm", 3), ("gloo", "aab")])
def test_ranks_of_one_host_whose_quotas_differ(backend, ranks):
    def check(rank, size):
        pretend_cores(1 if rank % 2 else 64)
        engine.init()
        for count in (5, 20_000, 300_001):
            values = np.arange(count)
            assert np.array_equal(engine.allreduce(values + rank, op=engine.Sum), 3 * values + 3)
            assert np.array_equal(engine.broadcast(values + rank, 1), values + 1)

    with job_on(backend, ranks, init=False) as job:
        job.run(check)


@pytest.mark.parametrize("cores", [1, 3, 64], ids=["crowded", "a core each", "spare cores"])
@pytest.mark.parametrize(("backend", "ranks"), [("shm", 3), ("gloo", 3), ("tls", "aab"), ("mpich", "abb")])
def test_threads_and_sets_at_random(cores, backend, ranks):
    def check(rank, size):
        pretend_cores(cores)
        sets = [engine.ProcessSet([0, 1]), engine.ProcessSet([1, 2])]
        engine.init(process_sets=sets)
        work = enumerate([*sets, engine.global_process_set, engine.global_process_set])
        with ThreadPoolExecutor(4) as pool:
            for result in [
                pool.submit(mix, thread, rank, each, 150) for thread, each in work if each.included()
            ]:
                result.result()

    with job_on(backend, ranks, init=False, ENGINE_CACHE_CAPACITY=16) as job:
        job.run(check)
