"""The arguments of `engine run` where a scheduler, such as Kubernetes, starts it once on each node.

They are torchrun's, and so are their variables, which Kubeflow's trainer sets.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from engine._cores import usable_cores
from engine._settings import MAX_RANKS, SECRET_VARIABLE, integer
from engine.launch._options import NodeOptions
from engine.launch.cli._parser import FlagParser

_FLAGS = {
    "nnodes": ("N", "how many nodes start `engine run`"),
    "node-rank": ("I", "this node's number, from 0; an indexed Job's JOB_COMPLETION_INDEX serves too"),
    "nproc-per-node": (
        "N",
        "ranks on each node: a number, gpu, cpu, or auto for gpu if there is one; by default, 1",
    ),
    "master-addr": ("HOST", "node 0's name or address, which need not resolve yet"),
    "master-port": ("PORT", "for torch.distributed's store; by default, 29500"),
}
_START_SECONDS = 600  # a scheduler starts nodes at different times, as when they pull an image
_COUNT_GPUS = "from engine.diagnostics._self_test import gpu_platform; print(gpu_platform().count_gpus())"


def add_flags(parser: FlagParser) -> None:
    group = parser.add_argument_group("one launcher on each node", "Each defaults to PET_ and its name.")
    for name, (metavar, words) in _FLAGS.items():
        parser.recording(group.add_argument)(f"--{name}", metavar=metavar, help=words)


def read(options: argparse.Namespace, environment: dict[str, str]) -> NodeOptions | None:
    """Returns None if this launcher starts the whole job. Otherwise it adds to the ranks' `environment`."""
    flags = [f"--{name}" for name in _FLAGS if getattr(options, name.replace("-", "_")) is not None]
    others = options.num_proc, options.hosts, options.hostfile, options.min_np, options.host_discovery_script
    if any(each is not None for each in others) or options.controller in ("mpi", "jsrun"):
        if flags:
            raise ValueError(f"{flags[0]} does not go with -np, a list of hosts, MPI or an elastic job")
        if os.environ.get("PET_NNODES", "1") != "1":
            print(
                "engine run: with -np or hosts, this job has nothing to do with PET_NNODES", file=sys.stderr
            )
        return None
    if not flags and not os.environ.get("PET_NNODES"):
        return None

    def value(name: str, parse: Callable[[str], Any], default: Any, *variables: str) -> Any:
        sources = {f"--{name}": getattr(options, name.replace("-", "_"))}
        sources |= {
            each: os.environ.get(each) for each in (f"PET_{name.replace('-', '_').upper()}", *variables)
        }
        if (source := next((each for each, text in sources.items() if text), None)) is None:
            if default is None:
                raise ValueError(f"a job on several nodes needs {' or '.join(sources)}")
            return default
        try:
            return parse(sources[source])
        except ValueError as error:
            raise ValueError(f"{source} is {sources[source]!r}, but must be {error}") from None

    count = value("nnodes", integer(1, MAX_RANKS), 1 if flags == ["--nproc-per-node"] else None)
    node = NodeOptions(
        count,
        value("node-rank", integer(0, count - 1), None, "JOB_COMPLETION_INDEX") if count > 1 else 0,
        value("nproc-per-node", _ranks_per_node, 1),
        value("master-addr", lambda text: text.strip("[]"), "" if count == 1 else None, "MASTER_ADDR"),
    )
    if count * node.ranks_per_node > MAX_RANKS:
        raise ValueError(
            f"the nodes have {count * node.ranks_per_node} ranks, and a job can have {MAX_RANKS}"
        )
    if count > 1:
        if not environment.get(SECRET_VARIABLE):
            raise ValueError(f"give all nodes the same random {SECRET_VARIABLE}, as from a Kubernetes Secret")
        environment["MASTER_PORT"] = str(value("master-port", integer(1, 65535), 29500, "MASTER_PORT"))
        if not environment.keys() & {"ENGINE_START_TIMEOUT", "HOROVOD_START_TIMEOUT"}:
            environment["ENGINE_START_TIMEOUT"] = str(_START_SECONDS)
    return node


def _ranks_per_node(text: str) -> int:
    if text not in ("auto", "cpu", "gpu"):
        try:
            return int(integer(1, MAX_RANKS)(text))
        except ValueError as error:
            raise ValueError(f"auto, cpu, gpu, or {error}") from None
    if text != "cpu":  # a GPU's driver must not be started in a process that goes on to fork
        if gpus := subprocess.run([sys.executable, "-c", _COUNT_GPUS], capture_output=True).stdout.strip():
            return int(gpus)
        if text == "gpu":
            raise ValueError("something else on a node that has no GPU")
    return usable_cores(os.sched_getaffinity(0))
