"""Order, threads, the cache, fusion, and ranks that disagree."""

import ctypes
import hashlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import engine
from support.backends import each_backend, job_on
from support.ranks import Job, counters
from support.reference import assert_same, reduce, sample


@pytest.fixture(scope="module", params=each_backend(3, "aba"), ids=str)
def trio(request):
    with job_on(*request.param) as job:
        yield job


@pytest.fixture(scope="module", params=["shm", "gloo", "tls", "openmpi", "mpich"])
def any_pair(request):
    with job_on(request.param, 2) as job:
        yield job


def test_named_requests_match_in_any_order(trio):
    @trio.run
    def _(rank, size):
        for step in range(3):
            order = random.Random(rank + 10 * step).sample(range(3000), 3000)
            handles = {i: engine.allreduce_async(np.full(i % 7, i + rank), name=f"t{i}") for i in order}
            for i in reversed(order):
                assert_same(engine.synchronize(handles[i]), np.full(i % 7, i + 1))


def test_unnamed_requests_match_by_order_however_they_are_awaited(trio):
    @trio.run
    def _(rank, size):
        for _ in range(2):
            results, handles = [], []
            for i in range(1500):
                handles.append(engine.allreduce_async(np.full(i % 3 + 1, i + rank)))
                if len(handles) == (1, 7, 1500)[rank] or i == 1499:
                    results += map(engine.synchronize, handles)
                    handles = []
            assert [result[0] for result in results] == list(range(1, 1501))


def test_many_threads(trio):
    @trio.run
    def _(rank, size):
        def work(thread):
            for step in range(150):
                length = 100_000 if step % 50 == thread else 3
                own = np.full(length, 1000 * thread + step + rank)
                if (step + rank) % 2:
                    result = engine.allreduce(own, name=f"thread {thread}")
                else:
                    result = engine.synchronize(engine.allreduce_async(own, name=f"thread {thread}"))
                assert_same(result, np.full(length, 1000 * thread + step + 1))

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(6)))


def test_requests_complete_while_the_caller_is_away(pair, tmp_path):
    @pair.run
    def _(rank, size):
        own = np.ones(1_000_000)
        if rank == 0:
            handle = engine.allreduce_async_(own, name="away", op=engine.Sum)
            assert not engine.poll(handle)
            (tmp_path / "submitted").touch()
            while not (tmp_path / "finished").exists() or not engine.poll(handle):
                time.sleep(0.01)
            assert (own == 2).all()
            assert engine.synchronize(handle) is own
            assert engine.synchronize(handle) is None
        else:
            while not (tmp_path / "submitted").exists():
                time.sleep(0.01)
            engine.allreduce_(own, name="away", op=engine.Sum)
            (tmp_path / "finished").touch()


@pytest.mark.parametrize("call", ["allreduce", "allgather", "alltoall", "reducescatter"])
def test_requests_complete_while_the_caller_holds_the_gil(any_pair, tmp_path, call):
    os.mkfifo(tmp_path / "fifo")

    @any_pair.run
    def _(rank, size):
        fifo = os.open(tmp_path / "fifo", os.O_RDWR)
        for length in (2, 2, 500_000):  # a miss, a hit, and many chunks
            time.sleep(0.1 * rank)
            handle = getattr(engine, f"{call}_async")(np.ones(length), name="gil")
            if rank == 0:  # PyDLL keeps the GIL during the call
                assert ctypes.PyDLL(None).read(fifo, ctypes.create_string_buffer(1), 1) == 1
            result = engine.synchronize(handle)
            if rank == 1:
                os.write(fifo, b"x")
            assert ((result[0] if call == "alltoall" else result) == 1).all()
            engine.barrier()
        os.close(fifo)


def test_a_request_keeps_its_tensor_alive(pair):
    @pair.run
    def _(rank, size):
        time.sleep(0.2 * rank)
        handle = engine.allreduce_async(np.full(5_000_000, 2.0 * rank), name="dropped")
        np.full(5_000_000, -1.0)
        assert (engine.synchronize(handle) == 1).all()


def test_repeated_calls_hit_the_cache_and_take_one_exchange(pair):
    @pair.run
    def _(rank, size):
        def step(rows):
            engine.allreduce(np.ones(3), name="cached")
            engine.allreduce(np.ones(4))
            engine.allreduce(np.ones(5))
            engine.barrier()
            engine.allgather(np.ones((rows, 2)))
            engine.broadcast(np.ones(3), 1)
            engine.reducescatter(np.ones(3))
            engine.alltoall(np.ones(rows), [rows // 2, rows - rows // 2])
            engine.allgather(np.ones((rows + 1, 5000)))  # only the row counts go with the announcement

        step(1)
        before = counters()
        for rows in range(20):
            step(rows + rank)
        change = {key: value - before[key] for key, value in counters().items()}
        assert change == {"hits": 180, "misses": 0, "rounds": 180, "operations": 20}


@pytest.mark.parametrize(("threshold", "operations"), [(0, 100), (4000, 10), (1 << 20, 1)])
def test_fusion_follows_its_threshold(threshold, operations):
    def count(rank, size):
        before = counters()["operations"]
        engine.grouped_allreduce([np.ones(100, np.float32)] * 100)
        return counters()["operations"] - before

    with Job(2, HOROVOD_FUSION_THRESHOLD=threshold) as job:
        assert job.run(count) == [operations] * 2


def test_separate_requests_are_fused(pair):
    @pair.run
    def _(rank, size):
        before = counters()["operations"]
        engine.barrier()
        time.sleep(0.3 * (1 - rank))  # rank 1's requests pile up meanwhile
        handles = [engine.allreduce_async(np.ones(9), name=f"fused {i}") for i in range(2000)]
        assert all((engine.synchronize(handle) == 1).all() for handle in handles)
        assert counters()["operations"] - before < 1000


def test_a_group_larger_than_an_announcement(pair):
    @pair.run
    def _(rank, size):
        for _ in range(2):
            results = engine.grouped_allreduce(
                [np.full((1, 1), i + 2 * rank) for i in range(10_000)], name="é" * 2048
            )
            assert [result.item() for result in results] == list(range(1, 10_001))


def test_bits_repeat_under_random_delays_and_any_settings():
    lengths = [1, 3, 100, 4097, 20_000, 300_001] * 4
    dtypes = ["float32", "float16", "float64", "bfloat16"]
    inputs = [
        [(sample((i, rank), n) * 10.0 ** (rank - 1)).astype(dtypes[i // 6]) for rank in range(3)]
        for i, n in enumerate(lengths)
    ]
    expected = hashlib.sha256(b"".join(reduce(each, engine.Average).tobytes() for each in inputs)).hexdigest()

    def digests(rank, size):
        results = set()
        for seed in range(6):
            rng, handles = random.Random(10 * seed + rank), {}
            for i in rng.sample(range(len(inputs)), len(inputs)):
                time.sleep(rng.choice([0, 0, 0.001, 0.004]))
                handles[i] = engine.allreduce_async(inputs[i][rank], name=str(i))
            data = b"".join(engine.synchronize(handles[i]).tobytes() for i in sorted(handles))
            results.add(hashlib.sha256(data).hexdigest())
        return results

    for variables in (
        {},
        {"ENGINE_FUSION_THRESHOLD": 0, "ENGINE_CHUNK_BYTES": 5000, "ENGINE_SIMD": "portable"},
    ):
        with Job(3, **variables) as job:
            assert job.run(digests) == [{expected}] * 3


ONES = np.ones((3, 2), np.float32)
# The usual call, rank 1's call, and what the message must say.
DISAGREEMENTS = {
    "shape": (
        lambda name: engine.allreduce(ONES, name=name),
        lambda name: engine.allreduce(ONES.T, name=name),
        "shape: rank 0 and rank 2 have (3, 2), rank 1 has (2, 3)",
    ),
    "dtype": (
        lambda name: engine.allreduce(ONES, name=name),
        lambda name: engine.allreduce(ONES.astype(np.int32), name=name),
        "dtype: rank 0 and rank 2 have float32, rank 1 has int32",
    ),
    "op": (
        lambda name: engine.allreduce(ONES, name=name),
        lambda name: engine.allreduce(ONES, name=name, op=engine.Sum),
        "rank 0 and rank 2 have Average, rank 1 has Sum",
    ),
    "scale": (
        lambda name: engine.reducescatter(ONES, name=name),
        lambda name: engine.reducescatter(ONES, name=name, postscale_factor=0.5),
        "postscale_factor: rank 0 and rank 2 have 1.0, rank 1 has 0.5",
    ),
    "root": (
        lambda name: engine.broadcast(ONES, 0, name),
        lambda name: engine.broadcast(ONES, 2, name),
        "rank 0 and rank 2 have root 0, rank 1 has root 2",
    ),
    "collective": (
        lambda name: engine.allreduce(ONES, name=name),
        lambda name: engine.broadcast(ONES, 0, name),
        "operation: rank 0 and rank 2 have allreduce, rank 1 has broadcast",
    ),
    "trailing shape": (
        lambda name: engine.allgather(ONES, name),
        lambda name: engine.allgather(ONES.T, name),
        "shape: rank 0 and rank 2 have (any, 2), rank 1 has (any, 3)",
    ),
    "group size": (
        lambda name: engine.grouped_allreduce([ONES], name=name),
        lambda name: engine.grouped_allreduce([ONES, ONES], name=name),
        "number of tensors: rank 0 and rank 2 have 1, rank 1 has 2",
    ),
    "group member": (
        lambda name: engine.grouped_allreduce([ONES, ONES], name=name),
        lambda name: engine.grouped_allreduce([ONES, ONES[0]], name=name),
        "shape of tensor 1: rank 0 and rank 2 have (3, 2), rank 1 has (2,)",
    ),
}


@pytest.mark.parametrize("named", [True, False], ids=["named", "unnamed"])
@pytest.mark.parametrize("aspect", DISAGREEMENTS)
def test_disagreement_fails_on_all_ranks_and_the_next_operation_works(trio, aspect, named):
    @trio.run
    def _(rank, size):
        usual, odd, words = DISAGREEMENTS[aspect]
        name = f"odd {aspect}" if named else None
        for _ in ("cold", "after a cache hit"):
            with pytest.raises(engine.MismatchError) as caught:
                (odd if rank == 1 else usual)(name)
            assert words in str(caught.value)
            assert (repr(name) if named else "unnamed") in str(caught.value)
            for call in (odd, usual, usual):
                assert (np.array(call(name)[0]) > 0).all()


def test_one_name_in_flight_for_two_collectives(pair):
    @pair.run
    def _(rank, size):
        starts = [
            lambda: engine.allreduce_async(ONES, name="both"),
            lambda: engine.allgather_async(ONES, "both"),
        ]
        first = starts[rank]()
        time.sleep(1.5 * rank)  # long enough for rank 0 to report that it is blocked
        second = starts[1 - rank]()
        shapes = [engine.synchronize(first).shape, engine.synchronize(second).shape]
        assert shapes == [(3, 2), (6, 2)][:: 1 - 2 * rank]


def test_barrier_waits_for_every_rank(trio):
    def times(rank, size):
        time.sleep(0.1 * rank)
        entered = time.monotonic()
        engine.barrier()
        return entered, time.monotonic()

    entered, left = zip(*trio.run(times), strict=True)
    assert max(entered) <= min(left)


def test_an_object_that_cannot_be_pickled_fails_on_all_ranks(pair):
    @pair.run
    def _(rank, size):
        for call in (lambda obj: engine.broadcast_object(obj, 1), engine.allgather_object):
            with pytest.raises(
                TypeError if rank else engine.EngineError, match="pickle" if rank else "rank 1"
            ):
                call(threading.Lock() if rank else 0)
        assert engine.allgather_object(rank) == [0, 1]
