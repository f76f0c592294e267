"""ResNet-50's gradients over a limited link, in float32 and in int8. It makes network namespaces.

python benchmarks/int8.py [--mbit 1000] [--samples 5]
"""

import argparse
import functools
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from models import resnet50_shapes

import engine
from engine.training.adapter import Average, Options, op_with

GOAL = 3.5


def time_steps(shapes: list[tuple[int, ...]], samples: int, rank: int, size: int) -> dict[str, list[float]]:
    """Each tensor is a request of its own, as an optimizer makes it, with error feedback in int8."""

    def gradients(rank: int) -> list[np.ndarray]:
        random = np.random.default_rng(rank)
        return [random.standard_normal(shape, np.float32) for shape in shapes]

    own = gradients(rank)
    expected = [sum(each) / size for each in zip(*map(gradients, range(size)), strict=True)]
    ops = {"float32": Average, "int8": op_with(Options(engine.Compression.int8).compression, Average)}
    times: dict[str, list[float]] = {name: [] for name in ops}
    for _ in range(1 + samples):
        for name, op in ops.items():
            tensors = [each.copy() for each in own]
            engine.barrier()
            start = time.perf_counter()
            handles = [
                engine.allreduce_async_(each, name=f"{name} {i}", op=op) for i, each in enumerate(tensors)
            ]
            for handle in handles:
                engine.synchronize(handle)
            times[name].append(time.perf_counter() - start)
            for tensor, right in zip(tensors, expected, strict=True):
                if not np.linalg.norm(tensor - right) < (0.02 if name == "int8" else 1e-6) * np.linalg.norm(
                    right
                ):
                    raise AssertionError(f"a wrong average in {name}")
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mbit", type=int, default=1000)
    parser.add_argument("--samples", type=int, default=5)
    options = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.namespaces import Hosts
    from support.ranks import Job

    with Hosts(3) as hosts:
        hosts.limit_rate(f"{options.mbit}mbit")
        for label, places in {
            "2 hosts": [0, 1],
            "2 hosts x 2 ranks": [0, 0, 1, 1],
            "3 hosts": [0, 1, 2],
        }.items():
            prefix = [hosts.on(host) for host in places].__getitem__
            with Job(len(places), prefix=prefix, ENGINE_RENDEZVOUS=hosts.address(0)) as job:
                results = job.run(
                    functools.partial(time_steps, resnet50_shapes(), options.samples), timeout=600
                )
            exact, int8 = (
                statistics.median(map(max, zip(*(each[name][1:] for each in results), strict=True)))
                for name in ("float32", "int8")
            )
            verdict = f" ({'goal' if exact / int8 >= GOAL else 'MISSES'} {GOAL}x)" * (options.mbit == 1000)
            print(f"{label:<20}{exact * 1e3:6.0f} ms {int8 * 1e3:6.0f} ms {exact / int8:5.2f}x{verdict}")
