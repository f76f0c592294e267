"""How much of a slow link's rate each collective uses, with 64 MiB. It makes network namespaces.

python benchmarks/link.py [--mbit 1000]
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import engine

BYTES = 64 << 20  # of the larger of a rank's input and output
GOAL = 0.9  # for allreduce


def time_collectives(rank: int, size: int) -> dict[str, list[float]]:
    pattern = np.arange(BYTES // 4 // size * size, dtype=np.float32) % 251
    inputs = [pattern * (each + 1) for each in range(size)]
    parts, total = [np.split(each, size)[rank] for each in inputs], sum(inputs)
    length = len(parts[0])
    cases = {
        "allreduce": (lambda own: engine.allreduce_(own, name="x", op=engine.Sum), total),
        "reducescatter": (lambda own: engine.reducescatter(own, name="x", op=engine.Sum), sum(parts)),
        "allgather": (
            lambda own: engine.allgather(own[:length], name="x"),
            np.concatenate([each[:length] for each in inputs]),
        ),
        "alltoall": (lambda own: engine.alltoall(own, name="x"), np.concatenate(parts)),
        "broadcast": (lambda own: engine.broadcast_(own, 0, name="x"), inputs[0]),
    }
    times: dict[str, list[float]] = {name: [] for name in cases}
    for name, (call, expected) in cases.items():
        for _ in range(4):
            own = inputs[rank].copy()
            engine.barrier()
            start = time.perf_counter()
            result = call(own)
            times[name].append(time.perf_counter() - start)
            engine.barrier()  # so that no rank's check takes a core from another
            if not np.array_equal(result, expected):
                raise AssertionError(f"{name} gave a wrong result")
    return {name: each[1:] for name, each in times.items()}


def least_bytes(collective: str, hosts: int, per_host: int) -> float:
    """What the busiest host must send."""
    share = (hosts - 1) / hosts
    return BYTES * {"allreduce": 2 * share, "alltoall": per_host * share, "broadcast": 1}.get(
        collective, share
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mbit", type=int, default=1000)
    rate = parser.parse_args().mbit
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.certificates import tls_variables
    from support.namespaces import Hosts
    from support.ranks import Job

    with Hosts(4) as hosts:
        hosts.limit_rate(f"{rate}mbit")
        for label, count, per_host, variables in [
            ("2 hosts", 2, 1, {}),
            ("2 hosts, TLS", 2, 1, tls_variables()),
            ("2 hosts x 2 ranks", 2, 2, {}),
            ("4 hosts", 4, 1, {}),
            ("3 hosts x 2 ranks", 3, 2, {}),
        ]:
            on_hosts = [hosts.on(host) for host in range(count) for _ in range(per_host)]
            with Job(
                len(on_hosts), prefix=on_hosts.__getitem__, ENGINE_RENDEZVOUS=hosts.address(0), **variables
            ) as job:
                ranks = job.run(time_collectives, timeout=120 * 1000 / min(rate, 1000))
            for name in ranks[0]:
                seconds = statistics.median(map(max, zip(*(each[name] for each in ranks), strict=True)))
                share = 8 * least_bytes(name, count, per_host) / seconds / (rate * 1e6)
                verdict = f" ({'goal' if share >= GOAL else 'MISSES'} {GOAL:.0%})" * (name == "allreduce")
                print(
                    f"{label:<20}{name:<15}{seconds * 1e3:6.0f} ms {share:7.1%} of the link{verdict}",
                    flush=True,
                )
