"""Timing contenders in turn, in the processes of one `mpirun` job, and printing their ratios."""

import argparse
import itertools
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from engine.diagnostics.bench._report import duration

OURS, OPEN_MPI, GLOO, ALONE = "engine", "Open MPI", "Gloo", "no communication"


@dataclass
class Case:
    """`calls` calls of a contender make one sample. `prepare` and `check` surround it, untimed."""

    contenders: dict[str, Callable[[], object]]
    calls: int
    prepare: Callable[[], None] = lambda: None
    check: Callable[[str], None] = lambda contender: None
    conclude: Callable[[], None] = lambda: None
    goals: dict[str, float] = field(default_factory=dict)

    def among(self, *names: str) -> "Case":
        return replace(self, contenders={name: self.contenders[name] for name in names})


def after_writing(array: Any, call: Callable[[], Any]) -> Callable[[], Any]:
    """Return a call that first writes the array again, with the same values."""
    import numpy

    def run() -> Any:
        numpy.multiply(array, one, array)
        return call()

    one = numpy.ones((), array.dtype)
    return run


def isolate() -> None:
    """Start the program again in a network namespace that has only loopback, unless it is in one."""
    if "BENCHMARK_IS_ISOLATED" not in os.environ:
        os.environ["BENCHMARK_IS_ISOLATED"] = "1"
        only_loopback = Path(__file__).parents[1] / "tests/support/only-loopback"
        os.execv(only_loopback, [only_loopback, sys.executable, *sys.argv])


def launch(ranks: int, over_tcp: bool) -> int:
    folders = [Path(sys.executable).parent, Path(__file__).parents[1] / ".venv/bin", os.environ["PATH"]]
    mpirun = shutil.which("mpirun", path=os.pathsep.join(map(str, folders)))
    if mpirun is None:
        sys.exit("mpirun was not found; `make bench` installs Open MPI")
    flags = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca osc sm --mca btl "
    flags += "self,tcp --mca btl_tcp_if_include lo" if over_tcp else "self,sm"
    if "Open MPI" not in subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout:
        if over_tcp:
            sys.exit("--over-tcp needs Open MPI")
        flags = "-iface lo"
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "ENGINE_JOB_SECRET": secrets.token_hex(32),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "TMPDIR": folder,  # or the files of a job that was killed would stop the next
            "I_MPI_FABRICS": "shm",
            "BENCHMARK_STORE": f"file://{folder}/store",
        }
        return subprocess.call(
            [mpirun, *flags.split(), "-np", str(ranks), sys.executable, *sys.argv], env=environment
        )


def measure(case: Case, samples: int, distance: Callable[[], str]) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield the cores' distance, and each contender's seconds a call on the slowest rank.

    A sample in which the distance has changed is left out.
    """
    from mpi4py import MPI

    for sample in range(1 + samples):  # the first warms up
        times, distances = {}, {distance()}
        for name, call in case.contenders.items():
            call()  # or only MPI's code, which the barrier runs, would be in the caches
            case.prepare()
            MPI.COMM_WORLD.Barrier()
            start = time.perf_counter()
            for _ in range(case.calls):
                call()
            elapsed = time.perf_counter() - start
            times[name] = MPI.COMM_WORLD.allreduce(elapsed, MPI.MAX) / case.calls
            distances.add(distance())
            case.check(name)
            MPI.COMM_WORLD.Barrier()  # Open MPI sends what it has buffered only while a rank is in its calls
        if sample and len(distances) == 1:
            yield distances.pop(), times
    case.conclude()


def start(description: str, *flags: str) -> argparse.Namespace:
    """Returns the options in each rank. The process that the user started launches them, and exits."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--samples", type=int, default=15)
    parser.add_argument("--passes", type=int, default=1, help="over all cases, each with that many samples")
    parser.add_argument("--by-distance", action="store_true", help="part the samples by the cores' distance")
    for flag in flags:
        parser.add_argument(flag, action="store_true")
    parser.add_argument("cases", nargs="*", metavar="CASE")
    options = parser.parse_args()
    if options.by_distance and options.ranks != 2:
        parser.error("--by-distance needs 2 ranks")
    over_tcp, reno = getattr(options, "over_tcp", False), getattr(options, "reno", False)
    if reno and not over_tcp:
        parser.error("--reno needs --over-tcp")
    if "BENCHMARK_STORE" not in os.environ:
        if over_tcp:
            isolate()
        if reno:
            Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
        sys.exit(launch(options.ranks, over_tcp))
    from mpi4py import MPI

    options.mpi = MPI.get_vendor()[0]
    os.environ.update(HOROVOD_RANK=str(MPI.COMM_WORLD.rank), HOROVOD_SIZE=str(MPI.COMM_WORLD.size))
    return options


def _cells(samples: list[dict[str, float]], peers: Sequence[str], goals: dict[str, float]) -> list[str]:
    times = {name: statistics.median(each[name] for each in samples) for name in samples[0]}
    cells = [duration(times[OURS])]
    for peer in peers:
        ratio = times.get(peer, 0) / times[OURS]
        cell = f"{duration(times[peer])} {ratio:.2f}x" if peer in times else "-"
        if peer in goals:
            cell += f" ({'goal' if ratio >= goals[peer] else 'MISSES'} {goals[peer]:g}x)"
        cells.append(cell)
    return cells


def report(
    cases: Mapping[str, Callable[[], Case]], peers: Sequence[str], options: argparse.Namespace
) -> None:
    from bare import Bare
    from mpi4py import MPI

    for words in options.cases:
        if not any(words in name for name in cases):
            sys.exit(f"there is no case {words!r}; choose from {list(cases)}")

    def row(first: str, *cells: str) -> None:
        if MPI.COMM_WORLD.rank == 0:
            rest = "".join(f"{cell:<{32 if i else 11}}" for i, cell in enumerate(cells))
            print(f"{first:<{35 if options.by_distance else 23}}{rest}", flush=True)

    distance = Bare().distance if options.by_distance else lambda: ""
    row(f"{options.ranks} ranks", OURS, *peers)
    chosen = [name for name in cases if any(words in name for words in options.cases or [""])]
    samples: dict[str, dict[str, list[dict[str, float]]]] = {name: defaultdict(list) for name in chosen}
    for passes_left, name in itertools.product(reversed(range(options.passes)), chosen):
        case = cases[name]()
        for where, times in measure(case, options.samples, distance):
            samples[name][where].append(times)
        for where, taken in sorted(samples[name].items(), reverse=True) if passes_left == 0 else ():
            row(f"{name}, {where} ({len(taken)})" if where else name, *_cells(taken, peers, case.goals))
    row("A ratio is the peer's time over ours. Every result was checked.")
