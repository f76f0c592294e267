"""Count what each collective moves through shared memory, with more ranks than this machine has cores.

    python benchmarks/traffic.py [--ranks 8 16 64]

The ranks are real, and are told that each has a core, so they choose the algorithms and chunks of a large
host. The counts are the engine's own, from the rank with the most. The round of negotiation is
one of the steps, but its bytes are left out, and so is a tensor that travels with its announcement.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import numpy as np

import engine
from support.ranks import pretend_cores

SIZES = {"64 KiB": 1 << 16, "4 MiB": 1 << 22}
CACHE_LINE_BYTES = 64


def calls_with_results(count: int) -> dict[str, tuple[Callable[[], np.ndarray], np.ndarray]]:
    """`count` is the length of the larger of a rank's input and output."""
    rank, size = engine.rank(), engine.size()
    whole, part = (np.full(length, rank, np.float32) for length in (count, count // size))
    total, in_turn = np.float32(sum(range(size))), np.repeat(np.arange(size), len(part))
    return {
        "allreduce": (lambda: engine.allreduce(whole, name="x", op=engine.Sum), np.full(count, total)),
        "reducescatter": (lambda: engine.reducescatter(whole, "x", op=engine.Sum), np.full(len(part), total)),
        "allgather": (lambda: engine.allgather(part, name="x"), in_turn),
        "broadcast": (lambda: engine.broadcast(whole, 1, name="x"), np.ones(count)),
        "alltoall": (lambda: engine.alltoall(whole, name="x"), in_turn),
    }


def count_traffic(call: Callable[[], np.ndarray], expected: np.ndarray) -> np.ndarray:
    """The steps of a cached call, the bytes that it writes, and those that it reads."""
    communicator = engine.global_process_set._port.comm
    samples = []
    for _ in range(4):  # a rank that is late costs an extra round, so the least counts
        engine.barrier()
        before = communicator.traffic()
        result = call()
        counts = {key: value - before[key] for key, value in communicator.traffic().items()}
        if not np.array_equal(result, expected):
            raise AssertionError("a wrong result")
        samples.append([counts["steps"], counts["written"], counts["read"] + counts["single_copy"]])
    return engine.allreduce(np.min(samples, axis=0), op=engine.Max)


def report() -> None:
    pretend_cores(int(os.environ["HOROVOD_SIZE"]))
    engine.init()
    for label, nbytes in SIZES.items():
        for name, case in calls_with_results(nbytes // 4).items():
            steps, *moved = count_traffic(*case)
            cells = [f"{each / nbytes:9.2f} B{-(-each // CACHE_LINE_BYTES):>8} lines" for each in moved]
            if not any(moved):
                cells = ["  (it travels with its announcement)"]
            if engine.rank() == 0:
                print(f"{engine.size():>3} ranks  {name:<14}{label:>7}{steps:>5} steps", *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 64])
    options = parser.parse_args()
    if "HOROVOD_RANK" in os.environ:
        report()
    else:
        print("The steps, then what is written and what is read, in multiples of the size B and in lines.")
        for ranks in options.ranks:
            command = [sys.executable, "-m", "engine", "run", "-np", str(ranks), sys.executable, __file__]
            subprocess.run(command, check=True)
