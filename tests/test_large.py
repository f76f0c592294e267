"""Sizes past 2 GiB, and the engine's own memory."""

import re
from pathlib import Path

import numpy as np
import pytest

import engine
from support.backends import job_on
from support.ranks import Job

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
LARGE = 2**31 + 4099
BLOCK = np.arange(251 * 100_000).astype(np.uint8) % 61  # its length divides no power of two


def pattern(length, offset):
    return np.resize(BLOCK + np.uint8(offset), length)


def assert_pattern(array, block):
    for start in range(0, len(array), len(block)):
        part = array[start : start + len(block)]
        assert np.array_equal(part, block[: len(part)]), start


@pytest.mark.extended
@pytest.mark.parametrize("backend", ["shm", "gloo", "openmpi"])
def test_tensors_past_2_gib(backend):
    def check(rank, size):
        own = pattern(LARGE, rank)
        assert_pattern(engine.allreduce_(own, op=engine.Sum), 2 * BLOCK + 1)
        own += np.uint8(rank)
        assert_pattern(engine.broadcast_(own, 1), 2 * BLOCK + 2)
        gathered = engine.allgather(own[: 5 if rank else LARGE])
        assert len(gathered) == LARGE + 5
        assert_pattern(gathered[:LARGE], 2 * BLOCK + 2)
        assert_pattern(gathered[LARGE:], 2 * BLOCK + 2)
        del gathered
        received, rows = engine.alltoall(own, [0, LARGE] if rank == 0 else [LARGE, 0])
        assert rows.tolist() == ([LARGE, 0] if rank else [0, LARGE])
        assert_pattern(received, 2 * BLOCK + 2)
        del received
        share = engine.reducescatter(own, op=engine.Sum)
        assert_pattern(share, np.roll(4 * BLOCK + 4, -rank * (LARGE // 2 + 1)))

    with job_on(backend, 2) as job:
        job.run(check, timeout=380)


@pytest.mark.extended
def test_objects_past_2_gib(pair):
    def check(rank, size):
        received = engine.broadcast_object(b"abc" * (LARGE // 3) if rank else None, 1)
        assert (len(received), received[-4:]) == (LARGE // 3 * 3, b"cabc")
        small, large = engine.allgather_object(received if rank else "small")
        assert small == "small"
        assert large == received

    pair.run(check, timeout=380)


@pytest.mark.parametrize("size", [2, 3, pytest.param(8, marks=pytest.mark.extended)])
def test_the_engines_memory_does_not_grow_with_the_tensors(size):
    def growth(rank, size):
        def kib(field):
            return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

        large, small = np.ones((8192, 8192), np.float32), [np.ones(256, np.float32) for _ in range(10_000)]
        assert not engine.is_initialized()  # this imports the modules, which are not to be counted
        before = kib("VmRSS") - kib("RssFile")  # a forked rank maps the code of its libraries as it goes
        engine.init()
        engine.allreduce_(large)
        engine.allreduce_(large[:, ::2])
        # The worst case, whatever the timing: every shared page is touched, and since the orders
        # are opposite, thousands of descriptions wait for their match.
        for root in range(size):
            engine.broadcast_(large[:1024], root)
        order = range(len(small))[:: 1 if rank else -1]
        for _ in range(2):
            for handle in [engine.allreduce_async_(small[i], name=f"layer.{i}") for i in order]:
                engine.synchronize(handle)
        return kib("VmHWM") - kib("RssFile") - before  # the peak, with the peers' shared pages too

    with Job(size, init=False) as job:
        assert max(job.run(growth, timeout=300)) < 32 * 1024
