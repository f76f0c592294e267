"""Measure how long an elastic job stands still when its rank 0 is killed.

python benchmarks/recovery.py [--ranks 4] [--samples 5] [--megabytes 100]

The time runs from the SIGKILL until the last survivor has finished its next training step. It covers noticing
the loss, meeting again, and restoring and syncing the model and the optimizer.
"""

import argparse
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import time

GOAL_SECONDS = 2.0
STEPS_BETWEEN = 3


def train_and_die(megabytes: float, ranks: int) -> None:
    import torch

    import engine.torch as hvd

    hvd.init()
    width = math.isqrt(int(megabytes * 1e6 / 4 / 8))
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8)))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9))

    def step() -> None:
        optimizer.zero_grad()
        model(torch.randn(2, width)).square().mean().backward()
        optimizer.step()

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        step()
        print("stepped", time.monotonic() if hvd.size() < ranks else 0)
        while state.steps < STEPS_BETWEEN:
            step()
            state.steps += 1
            state.commit()
        if hvd.size() == ranks and hvd.rank() == 0:
            print("killed", time.monotonic())
            os.kill(os.getpid(), signal.SIGKILL)
        step()
        sums = hvd.allgather_object([each.sum().item() for each in model.parameters()])
        if sums != sums[:1] * hvd.size():
            raise AssertionError("the ranks' weights differ")

    train(hvd.elastic.TorchState(model, optimizer, steps=0))


def sample(ranks: int) -> float:
    launcher = [sys.executable, "-m", "engine", "run", "-np", str(ranks), "--min-np", str(ranks - 1)]
    result = subprocess.run([*launcher, sys.executable, *sys.argv], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    killed, stepped = (re.findall(rf"{word} (\S+)", result.stdout) for word in ("killed", "stepped"))
    return max(map(float, stepped)) - float(killed[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--megabytes", type=float, default=100, help="of weights; ResNet-50 has 102")
    options = parser.parse_args()
    if options.ranks < 2 or options.samples < 1 or not options.megabytes >= 0.01:
        parser.error("it needs 2 ranks, 1 sample and 0.01 megabytes, or more")
    if "HOROVOD_RANK" in os.environ:
        train_and_die(options.megabytes, options.ranks)
    else:
        times = [sample(options.ranks) for _ in range(options.samples)]
        print(
            f"From killing rank 0 of {options.ranks} to the end of the next step, "
            f"with {options.megabytes:g} MB of weights: "
            f"median {statistics.median(times):.2f} s, worst {max(times):.2f} s "
            f"({'goal' if max(times) < GOAL_SECONDS else 'MISSES'} {GOAL_SECONDS:g} s)"
        )
