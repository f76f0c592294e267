"""A million mixed operations, and 200 kills at random moments. `make soak` runs it."""

import argparse
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import engine
from support.backends import job_on
from support.ranks import GONE, heap_in_use

PLACES = [("shm", 2), ("shm", 3), ("gloo", 3), ("gloo", "aabb"), ("tls", "abb")]


def operate(dice, rank, size, lengths=(0, 1, 5, 64, 1000, 1000, 5000)):
    """One batch of checked operations, the same on all ranks. Returns how many."""
    length, value = dice.choice(lengths), dice.randrange(100)
    own, total = np.full(length, value + rank, np.float32), size * value + sum(range(size))
    name, root = dice.choice([None, "a", "b", f"once {dice.random()}"]), dice.randrange(size)
    kind = dice.randrange(8)
    if kind == 0:
        names = random.sample(range(8), 8)  # in another order on each rank
        for handle in [engine.allreduce_async(own, name=f"many {each}", op=engine.Sum) for each in names]:
            assert (engine.synchronize(handle) == total).all()
        return 8
    if kind == 1:
        assert (engine.allreduce_(own, name=name, op=engine.Sum) == total).all()
    elif kind == 2:
        assert (engine.broadcast(own, root, name=name) == value + root).all()
    elif kind == 3:
        assert (value + np.arange(size) == engine.allgather(own, name=name).reshape(size, length).T).all()
    elif kind == 4:
        received = engine.alltoall(np.tile(own, size), name=name)
        assert (value + np.arange(size) == received.reshape(size, length).T).all()
    elif kind == 5:
        assert (engine.reducescatter(own, name=name, op=engine.Sum) == total).all()
    elif kind == 6:
        handle = engine.send_async(own, (rank + 1) % size)
        assert (engine.recv_(np.empty_like(own), (rank - 1) % size) == value + (rank - 1) % size).all()
        engine.synchronize(handle)
        return 2
    elif dice.random() < 0.002:
        part = engine.add_process_set([root])
        engine.barrier()
        engine.remove_process_set(part)
    else:
        engine.barrier()
    return 1


def endure(place, operations, seed):
    def check(rank, size):
        dice, done, samples = random.Random(seed), 0, []
        for part in range(1, 11):
            while done < operations * part // 10:
                done += operate(dice, rank, size)
            engine.barrier()
            samples.append((heap_in_use(), psutil.Process().num_fds()))
            engine.barrier()
        return samples

    # A small cache is full early, so what grows after that is a leak.
    with job_on(*place, ENGINE_CACHE_CAPACITY=256) as job:
        samples = job.run(check, timeout=3600)
    growth = max(each[-1][0] - each[2][0] for each in samples)
    descriptors = {each[part][1] - each[2][1] for each in samples for part in range(2, 10)}
    print(f"{place}: {operations:,} operations; over the last 70% the heap grew by {growth / 1024:.0f} KiB")
    assert growth < 256 << 10 and descriptors == {0}, samples


def kill_one(place, seed):
    """Returns the seconds until the last survivor knew."""
    dice = random.Random(seed)
    with job_on(*place, ENGINE_CHUNK_BYTES=dice.choice([0, 4096])) as job:
        victim, delay = dice.randrange(job.size), dice.expovariate(1 / 0.05)

        def check(rank, size):
            shared = random.Random(seed)
            try:
                while True:
                    operate(shared, rank, size, (1, 1000, 100_000, 1_000_000))
            except engine.PeerError as error:
                assert error.rank == victim, error
                noticed_at = time.monotonic()
                engine.shutdown()
                assert threading.active_count() == 1
                return noticed_at

        processes = job.run(lambda rank, size: os.getpid())
        job.start(check)
        time.sleep(delay)
        killed_at = time.monotonic()
        os.kill(processes[victim], signal.SIGKILL)
        return max(each for each in job.results(20, may_die=True) if each != GONE) - killed_at


def traces(folder):
    sockets = [line for line in Path("/proc/net/unix").read_text().splitlines() if "@engine-" in line]
    return sorted([*os.listdir("/dev/shm"), *os.listdir(folder)]), len(sockets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 30))
    options = parser.parse_args()
    print(f"--seed {options.seed}")
    if options.operations:
        endure(PLACES[1], options.operations, options.seed)
        endure(PLACES[-1], options.operations // 10, options.seed)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = folder
        before = traces(folder)
        seconds = [kill_one(PLACES[each % len(PLACES)], options.seed + each) for each in range(options.kills)]
        assert traces(folder) == before, "something was left behind, or another job has run meanwhile"
    print(
        f"{len(seconds)} kills: every survivor named the victim, after a median of "
        f"{statistics.median(seconds):.2f} s and at most {max(seconds):.2f} s"
    )
