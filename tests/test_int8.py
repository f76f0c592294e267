"""`Compression.int8` against exact sums, on every back end that carries it in its own way."""

import gc
import os

import numpy as np
import pytest

import engine
from engine.core.execution._kernels import LEVELS
from engine.training._compression import Int8WithErrorFeedback
from engine.training._naming import Namespace
from support.backends import job_on
from support.ranks import Job
from support.reference import FLOATS

INT8 = engine.Compression.int8
SMALL = {"ENGINE_CHUNK_BYTES": 5000}
JOBS = {
    "shm-2": ("shm", 2, {}),
    "gloo-2": ("gloo", 2, {}),
    "gloo-3-small": ("gloo", 3, SMALL | {"ENGINE_SIMD": "baseline"}),
    "gloo-uneven-small": ("gloo", "abacbca", SMALL),
    "openmpi-2x2": ("openmpi", "abba", {}),
    "nccl-2-small": ("nccl", 2, {"ENGINE_CHUNK_BYTES": 30_000, "ENGINE_BACKEND": "gloo"}),
}


@pytest.fixture(scope="module", params=JOBS)
def job(request):
    backend, ranks, variables = JOBS[request.param]
    with job_on(backend, ranks, **variables) as job:
        yield job


def gaussian(rank, shape, dtype="float32"):
    return np.random.default_rng(rank).standard_normal(shape).astype(dtype)


def error(result, expected):
    return np.linalg.norm(result.astype("float64") - expected) / np.linalg.norm(expected)


def assert_ranks_agree(result):
    assert len(set(engine.allgather_object(result.tobytes()))) == 1


def uses_network():
    return "ENGINE_BACKEND" in os.environ or "ENGINE_HOST_ID" in os.environ


def test_the_error_is_small_and_all_ranks_get_the_same_bits(job):
    @job.run
    def _(rank, size):
        length = 30_011 if "ENGINE_CHUNK_BYTES" in os.environ else 600_007
        for dtype in FLOATS:
            expected = sum(gaussian(each, length, dtype).astype("float64") for each in range(size))
            own = gaussian(rank, length, dtype)
            for op, divisor in (engine.Sum, 1), (engine.Average, size):
                result = engine.allreduce(
                    own, compression=INT8, op=op, prescale_factor=3, postscale_factor=0.5
                )
                assert result.dtype == dtype
                assert 0.004 < error(result, expected * 1.5 / divisor) < 0.011
                assert_ranks_agree(result)
            assert np.array_equal(own, gaussian(rank, length, dtype))


def test_tensors_of_a_group_keep_their_own_scales(job):
    """Their lengths are no multiples of a block, and they are of any strides. Integers stay exact."""

    def tensors(rank):
        shapes = [(), (0,), (3,), (127,), (129,), (70, 50), (5, 0), (1000,)]
        made = [
            np.asarray(gaussian(rank, shape) + 5) * np.float32(1e-25 if i % 2 else 1e25)
            for i, shape in enumerate(shapes)
        ]
        return [*map(np.asarray, made), made[5].T, made[7][::3], np.arange(300) * (rank + 1)]

    @job.run
    def _(rank, size):
        *results, integers = engine.grouped_allreduce(tensors(rank), compression=INT8, op=engine.Sum)
        *expected, exact = (
            sum(each.astype("float64") for each in parts)
            for parts in zip(*map(tensors, range(size)), strict=True)
        )
        assert np.array_equal(integers, exact)
        for result, wanted in zip(results, expected, strict=True):
            assert result.shape == wanted.shape
            assert not result.size or error(result, wanted) < 0.01


@pytest.mark.parametrize("compression", [INT8, Int8WithErrorFeedback])
def test_zeros_infinities_and_nans_stay_what_they_are(job, compression):
    @job.run
    def _(rank, size):
        for step in range(3):
            values = gaussian(rank + step, 3000)
            values[step::5] = values[1024:1500] = 0
            values[2560:2688] *= 1e-42
            values[2688:2816] = np.finfo("float32").max
            if step == 1:
                values[[7, 207, 407]] = [np.inf, -np.inf, np.nan] if rank == size - 1 else 1
                values[607] = np.inf if rank else -np.inf
            result = engine.allreduce(values, name=compression.__name__, compression=compression)
            assert not result[step::5][:500].any() and not result[1024:1500].any()
            if step == 1:
                np.testing.assert_array_equal(result[[7, 207, 407, 607]], [np.inf, -np.inf, np.nan, np.nan])
            assert np.isfinite(result).sum() == 3000 - 4 * (step == 1)
            assert_ranks_agree(result)


def test_error_feedback_delivers_what_is_too_small_for_one_call(job):
    @job.run
    def _(rank, size):
        values = np.full(20_000, 1e-3 * (rank + 1) / size, "float32")
        values[::128] = 1
        expected = np.where(values == 1, 1, 1e-3 * (size + 1) / 2 / size)
        tensors = [values, values[:300].astype("float64")]
        assert not engine.allreduce(values, compression=INT8)[1:128].any()
        calls = [
            engine.grouped_allreduce(tensors, name="g", compression=Int8WithErrorFeedback) for _ in range(100)
        ]
        for results in zip(*calls, strict=True):
            mean = np.mean(results, 0, "float64")
            np.testing.assert_allclose(mean, expected[: len(mean)], atol=9e-5 if uses_network() else 1e-7)


def test_a_spike_does_not_reach_the_next_step(job):
    @job.run
    def _(rank, size):
        engine.allreduce(gaussian(rank, 5000) * 1e6, name="spike", compression=Int8WithErrorFeedback)
        result = engine.allreduce(gaussian(rank, 5000), name="spike", compression=Int8WithErrorFeedback)
        assert error(result, np.mean([gaussian(each, 5000) for each in range(size)], 0)) < 0.011


@pytest.mark.parametrize("backend", ["gloo"])
def test_a_rank_that_has_joined_adds_zeros(backend):
    with job_on(backend, "aab") as job:

        @job.run
        def _(rank, size):
            for step in range(rank):
                result = engine.allreduce(gaussian(rank, 999), name="x", compression=Int8WithErrorFeedback)
                assert error(result, sum(gaussian(each, 999) for each in range(step + 1, size)) / size) < 0.02
            engine.join()


@pytest.mark.parametrize("backend", ["gloo"])
def test_deterministic_bits_depend_on_neither_fusion_nor_the_processor(backend):
    def run(rank, size):
        op = engine.Sum + INT8._added_to_op
        handles = [engine.allreduce_async(gaussian(rank, 900 + i), name=str(i), op=op) for i in range(20)]
        together = [engine.synchronize(each).tobytes() for each in handles]
        alone = [
            engine.allreduce(gaussian(rank, 900 + i), op=engine.Sum, compression=INT8) for i in range(20)
        ]
        assert together == [each.tobytes() for each in alone]
        return together

    results = []
    for level in LEVELS[1:]:
        with job_on(backend, 3, ENGINE_DETERMINISTIC=1, ENGINE_SIMD=level) as job:
            results += job.run(run)
    assert all(each == results[0] for each in results)


@pytest.mark.parametrize("backend", ["gloo"])
def test_the_errors_go_with_their_optimizer(backend):
    with Job(2, ENGINE_BACKEND=backend) as job:

        @job.run
        def _(rank, size):
            def call(name):
                return engine.allreduce(gaussian(rank, 999), name=name, compression=Int8WithErrorFeedback)

            spaces = [Namespace(None, engine.global_process_set) for _ in range(11)]
            dropped, kept = spaces[1].name("w"), spaces[10].name("w")
            first = call(dropped)
            assert np.array_equal(first, call(kept))
            del spaces[1]
            gc.collect()
            assert np.array_equal(first, call(dropped)) and not np.array_equal(first, call(kept))


def test_what_int8_cannot_do_is_refused(pair):
    @pair.run
    def _(rank, size):
        values = np.ones(4, "float32")
        with pytest.raises(ValueError, match="int8 needs op=Average or op=Sum, not op=Max"):
            engine.allreduce(values, op=engine.Max, compression=INT8)
        with pytest.raises(ValueError, match="int8 is for allreduce only"):
            engine.reducescatter(values, compression=INT8)
        with pytest.raises(ValueError, match="op must be Average"):
            engine.allreduce(values, op="sum", compression=INT8)
        with pytest.raises(engine.MismatchError, match=r"compression: rank 0 has no int8.* rank 1 has int8"):
            engine.allreduce(values, compression=INT8 if rank else engine.Compression.none)
        with pytest.warns(DeprecationWarning):
            assert engine.allreduce(values, False, compression=INT8) == pytest.approx(2)
