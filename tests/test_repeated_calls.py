"""Calls that are made again under one name, and so use the cache, payloads and the addresses of a round."""

import weakref

import numpy as np
import pytest

import engine
from engine.core.tensors._arrays import NUMPY_ARRAYS
from engine.training.adapter import calls
from support.backends import job_on
from support.reference import FLOATS, assert_same, ops_for, reduce, sample

SMALL = {"ENGINE_CHUNK_BYTES": 2048}
JOBS = {
    "2": ("shm", 2, SMALL | {"ENGINE_NON_TEMPORAL": 0, "ENGINE_SINGLE_COPY": 0}),
    "2-non-temporal": ("shm", 2, SMALL | {"ENGINE_NON_TEMPORAL": 1, "ENGINE_SINGLE_COPY": 0}),
    "2-long-payloads": ("shm", 2, {"ENGINE_NON_TEMPORAL": 0}),
    "3-single-copy": ("shm", 3, SMALL | {"ENGINE_SINGLE_COPY": 1}),
    "4-cores": ("shm", 4, {"TESTS_CORES": 4}),
    "gloo-2": ("gloo", 2, {"ENGINE_CHUNK_BYTES": 200_000}),
    "mpich-3": ("mpich", 3, {"ENGINE_DETERMINISTIC": 1}),
}
# A row has 4 bytes. A payload holds about 4,096, and over a network up to 16,384.
ROWS = [0, 1, 2, 64, 511, 512, 513, 4096, 4100, 9001, 16382, 16384, 40_001]
CALLS = 60


@pytest.fixture(scope="module", params=JOBS)
def job(request):
    backend, ranks, variables = JOBS[request.param]
    with job_on(backend, ranks, **variables) as job:
        yield job


def given(array, random):
    """Mostly as it is, and at times strided, or one element past an aligned address."""
    style = random.integers(8)
    if style == 0:
        return np.repeat(array, 2)[::2]
    return np.concatenate([array[:1], array])[1:] if style == 1 else array.copy()


def test_allgather_of_changing_lengths_and_layouts(job):
    @job.run
    def _(rank, size):
        own = np.random.default_rng(rank)
        for seed in range(CALLS):
            rows = np.random.default_rng(seed).choice(ROWS, (2, size))
            parts = [[sample([seed, i, each], (rows[i, each],)) for each in range(size)] for i in range(2)]
            inputs = [given(each[rank], own) for each in parts]
            assert_same(engine.allgather(inputs[0], name="gathered"), np.concatenate(parts[0]))
            for result, each in zip(engine.grouped_allgather(inputs, name="gathered"), parts, strict=True):
                assert_same(result, np.concatenate(each))


def test_alltoall_of_changing_splits_and_layouts(job):
    @job.run
    def _(rank, size):
        own = np.random.default_rng(rank)
        for seed in range(CALLS):
            rows = np.random.default_rng(seed).choice(ROWS, (size, size))
            parts = [[sample([seed, a, b], (rows[a, b],)) for b in range(size)] for a in range(size)]
            sent = given(np.concatenate(parts[rank]), own)
            result, received = engine.alltoall(sent, rows[rank], name="exchanged")
            assert_same(result, np.concatenate([each[rank] for each in parts]))
            assert received.tolist() == rows[:, rank].tolist()


@pytest.mark.parametrize("output", ["its input", "strided"])
def test_alltoall_into_an_output_that_no_peer_can_be_read_into(job, output):
    @job.run
    def _(rank, size):
        for seed in range(3):
            inputs = [sample([seed, each], (size * 9001,)) for each in range(size)]
            result = sent = inputs[rank].copy()
            if output == "strided":
                result = np.zeros(2 * len(sent), np.float32)[:: 2 if rank == 1 else 1][: len(sent)]
            calls.alltoall(NUMPY_ARRAYS, calls.INTO, (sent, result), "into", engine.global_process_set, None)
            assert_same(result, np.concatenate([np.split(each, size)[rank] for each in inputs]))


def test_allgather_into_an_output_that_holds_the_input_at_another_ranks_place(job):
    @job.run
    def _(rank, size):
        inputs = [np.arange(300_000, dtype=np.int32) * size + each for each in range(size)]
        for place in range(size):
            output = np.zeros((size, len(inputs[0])), np.int32)
            output[place] = inputs[rank]
            pair = output[place], output.reshape(-1)
            calls.allgather_evenly(NUMPY_ARRAYS, calls.INTO, pair, "into", engine.global_process_set)
            assert_same(output, np.stack(inputs))


def test_payloads_on_either_side_of_their_limits(job):
    @job.run
    def _(rank, size):
        for length in (4094, 4096, 4097, *range(5624, 5640), 10_920, 10_923, 16_384, 16_385):
            for seed in range(2):
                arrays = [sample([seed, each], (length,)) for each in range(size)]
                own, total, name = arrays[rank], reduce(arrays, engine.Sum), str(length)
                assert_same(engine.allreduce(own, name=name, op=engine.Sum), total)
                assert_same(engine.broadcast(own, size - 1, name=name), arrays[-1])
                scattered = engine.reducescatter(own, name=name, op=engine.Sum)
                assert_same(scattered, np.array_split(total, size)[rank])


def test_a_small_allreduce_gives_the_same_bits_once_it_is_cached(job):
    @job.run
    def _(rank, size):
        layouts = np.array, np.asfortranarray, lambda array: np.repeat(array, 2, 0)[::2]
        for dtype in [*FLOATS, np.dtype(np.int32)]:
            for op in ops_for(dtype):
                for relay in layouts:
                    for seed in range(3):
                        inputs = [sample([seed, each], (5, 7), dtype) for each in range(size)]
                        prescale, postscale = (2.0, 0.25) if dtype in FLOATS else (1.0, 1.0)
                        expected, array = reduce(inputs, op, prescale, postscale), relay(inputs[rank].copy())
                        how = {"op": op, "prescale_factor": prescale, "postscale_factor": postscale}
                        assert_same(engine.allreduce(array, name="new", **how), expected)
                        assert_same(engine.allreduce_(array, name="in place", **how), expected)


def test_a_finished_call_keeps_nothing_and_passes_nothing_on(job):
    """Its handle serves the next call."""

    @job.run
    def _(rank, size):
        for _ in range(3):
            array = np.ones(3)
            reference = weakref.ref(array)
            engine.synchronize(engine.allreduce_async_(array, name="kept", op=engine.Sum))
            with pytest.raises(engine.MismatchError):
                engine.allreduce(np.ones(1 + rank), name="refused")
            assert engine.allreduce(array, op=engine.Sum).tolist() == [size * size] * 3
            assert array.tolist() == [size] * 3
            del array
            assert reference() is None
