"""Time engine.torch over Gloo in turn with torch.distributed, both on the loopback interface.

    python benchmarks/tcp.py [--tls] [--ranks 2] [--samples 15] [CASE ...]

With --tls the engine encrypts. PyTorch's wheel cannot.
"""

import dataclasses
import functools
import os
import sys
from pathlib import Path
from unittest import mock

from harness import GLOO, OURS, Case, report, start

GOALS = {"4 B": 4, "64 KiB": None, "1 MiB": 2, "64 MiB": None, "ResNet-50": 2, "1000 x 1 KiB": 50}


def against_gloo(name: str, has_goals: bool) -> Case:
    from cases import CASES

    case = CASES[name]()
    contenders = {each: case.contenders[each] for each in (OURS, GLOO)}
    goal = GOALS[name]
    return dataclasses.replace(case, contenders=contenders, goals={GLOO: goal} if goal and has_goals else {})


if __name__ == "__main__":
    options = start(__doc__, "--tls")
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import torch.distributed as dist
    from mpi4py import MPI

    import engine.torch as hvd
    from support.certificates import tls_variables

    variables = MPI.COMM_WORLD.bcast(tls_variables() if options.tls and MPI.COMM_WORLD.rank == 0 else {})
    with mock.patch.dict(os.environ, variables, ENGINE_BACKEND="gloo"):
        hvd.init()
    dist.init_process_group("gloo", os.environ["BENCHMARK_STORE"], rank=hvd.rank(), world_size=hvd.size())
    report({name: functools.partial(against_gloo, name, not options.tls) for name in GOALS}, [GLOO], options)
    dist.destroy_process_group()
