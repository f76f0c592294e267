"""Time whole jobs of two ranks, from the command to a first result, in turn with the peers' launchers.

python benchmarks/launch.py
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

SAMPLES = 15
ROOT = Path(__file__).parents[1]
BIN, HOROVOD = Path(sys.executable).parent, ROOT / "build/horovod/bin"
RUN = [BIN / "engine", "run", "-np", "2", sys.executable]
MPIRUN = [BIN / "mpirun", "--allow-run-as-root", "--mca", "btl", "self,sm", "-np", "2", sys.executable]
TORCHRUN = [BIN / "torchrun", "--nproc-per-node", "2", "--no-python", sys.executable]
ON_TORCH = "import torch, {}.torch as hvd; hvd.init(); x = hvd.allreduce(torch.ones(1), op=hvd.Sum)"
ON_MPI = "import numpy; from mpi4py import MPI; x = numpy.ones(1); MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x)"
# What our launcher pays before any code of its own: an interpreter, and the standard modules that it needs.
THROUGH_PYTHON = [
    sys.executable,
    "-c",
    "import argparse, ctypes, json, os, pathlib, secrets, socket, subprocess, sys, typing; "
    "argparse.ArgumentParser(); os.execv(sys.argv[1], sys.argv[1:])",
]
JOBS = {
    "engine run, NumPy": (
        RUN,
        "import numpy, engine; engine.init(); x = engine.allreduce(numpy.ones(1), op=engine.Sum)",
    ),
    "mpirun, mpi4py": (MPIRUN, ON_MPI),
    "mpirun, from Python": ([*THROUGH_PYTHON, *MPIRUN], ON_MPI),
    "engine run, PyTorch": (RUN, ON_TORCH.format("engine")),
    "torchrun, Gloo": (
        TORCHRUN,
        "import torch, torch.distributed as d; d.init_process_group('gloo'); x = torch.ones(1); "
        "d.all_reduce(x)",
    ),
}
if HOROVOD.exists():
    JOBS["horovodrun, PyTorch 2.1"] = (
        [HOROVOD / "horovodrun", "-np", "2", HOROVOD / "python"],
        ON_TORCH.format("horovod"),
    )


def seconds_to_result(launcher: list[Path | str], program: str) -> float:
    folder = Path(launcher[0]).parent
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or a checkout's modules are compiled in every job
    command = [*launcher, "-c", f"{program}; print(f'sum={{float(x[0])}}', flush=True)"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment) as job:
        lines = [(time.perf_counter() - start, line) for line in job.stdout or ()]
    times = [seconds for seconds, line in lines if b"sum=2.0" in line]
    if not times:
        sys.exit(f"{launcher[0]} gave no right result: {b''.join(line for _, line in lines).decode()}")
    return times[0]


if __name__ == "__main__":
    samples = [[seconds_to_result(*job) for job in JOBS.values()] for _ in range(1 + SAMPLES)]
    for name, times in zip(JOBS, zip(*samples[1:], strict=True), strict=True):
        print(f"{name:<26}{statistics.median(times):.3f} s")
