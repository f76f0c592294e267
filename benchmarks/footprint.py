"""Measure the engine's memory, its idle processor time, and how its time grows with the tensor count.

python benchmarks/footprint.py [--ranks 2]
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

import engine.torch as hvd

IDLE_SECONDS = 5


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def report(label: str, value: float, unit: str) -> None:
    highest = max(hvd.allgather_object(value))
    if hvd.rank() == 0:
        print(f"{label:<58}{highest:8.3f} {unit}")


def reduce_all(tensors: Sequence[torch.Tensor], prefix: str) -> float:
    names = [f"{prefix}.{index}" for index in range(len(tensors))]
    for tensor in tensors:
        tensor.fill_(hvd.rank())
    hvd.barrier()
    start = time.perf_counter()
    for handle in [hvd.allreduce_async_(each, name=name) for each, name in zip(tensors, names, strict=True)]:
        hvd.synchronize(handle)
    elapsed = time.perf_counter() - start
    if any(tensor.min() != (hvd.size() - 1) / 2 or tensor.max() != tensor.min() for tensor in tensors):
        raise AssertionError("a wrong average")
    return elapsed


def measure() -> None:
    large, small = torch.ones(10 << 24), [torch.ones(256) for _ in range(10_000)]
    large.min(), large.max()  # so that PyTorch's own code is paged in
    before = memory_mib("VmRSS")
    hvd.init()
    reduce_all([large], "large")
    report("Peak memory beyond the tensors, 640 MiB", memory_mib("VmHWM") - before, "MiB")
    reduce_all(small, "small")
    report("The same, with 10,000 x 1 KiB in flight", memory_mib("VmHWM") - before, "MiB")

    for state, prefix in (("cached", lambda _: "small"), ("new names", str)):
        times: dict[int, list[float]] = {1000: [], 10_000: []}
        for sample in range(9):
            for count, samples in times.items():
                samples.append(reduce_all(small[:count], prefix(count + sample)))
        few, many = map(statistics.median, times.values())
        report(f"Time for 10,000 tensors over time for 1,000, {state}", many / few, "x")

    start = time.process_time()
    time.sleep(IDLE_SECONDS)
    report("Processor time while idle", (time.process_time() - start) / IDLE_SECONDS * 100, "% of a core")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", default="2")
    options = parser.parse_args()
    if "HOROVOD_RANK" not in os.environ:
        sys.exit(
            subprocess.call(
                [sys.executable, "-m", "engine", "run", "-np", options.ranks, sys.executable, __file__]
            )
        )
    measure()
