"""Telling from the environment which launcher has started this process, and as which rank."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

from engine._settings import CHANNEL_VARIABLE, MAX_RANKS, integer, read_variable
from engine.net import _torch_variables

TO_RUN_ALONE = "to run this process alone, set HOROVOD_SIZE=1"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers a batch script and an interactive shell from here

Kind = Literal["engine", "torchrun", "mpi", "srun"]


class _Names(NamedTuple):
    kind: Kind
    rank: str
    size: str = ""  # empty if only MPI can ask the launcher for it
    local_size: str = ""
    host_count: str = ""


class Found(NamedTuple):
    kind: Kind
    variable: str  # the one that holds the rank
    rank: int
    size: int | None
    local_size: int | None = None
    is_spread: bool = False  # over several hosts


# The first match counts, since a launcher may run inside another, or set another's variables too.
_LAUNCHERS = [
    _Names("engine", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    _Names("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Names("mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Names("mpi", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    _Names("mpi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    _Names("mpi", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_SIZE"),
    _Names("mpi", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", host_count="FLUX_JOB_NNODES"),
    _Names("mpi", "PMI_ID", local_size="MPI_LOCALNRANKS"),
    _Names("mpi", "PMIX_RANK", local_size="PALS_LOCAL_SIZE"),
    _Names("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", host_count="SLURM_STEP_NUM_NODES"),
    # srun sets these as well, on a Cray or for an old MPI.
    _Names("mpi", "MPIRUN_RANK", "MPIRUN_NPROCS"),
    _Names("mpi", "MPI_RANKID", "MPI_NRANKS"),
    _Names("mpi", "PALS_RANKID", local_size="PALS_LOCAL_SIZE"),
    _Names("mpi", "ALPS_APP_PE"),
    _Names("mpi", "PMI_RANK"),
]


def find(environ: Mapping[str, str]) -> Found | None:
    """Returns None if no launcher has started this process, and raises ValueError for an unsupported one."""
    candidates = [names for names in _LAUNCHERS if not _is_overridden(names, environ)]
    found = next(filter(None, (_read(names, environ) for names in candidates)), None)
    if found is None:
        for names in candidates:
            _check_is_complete(names, environ)
    # A launcher of one process, such as `srun --pty bash`, may have another inside it.
    if (found is None or (found.kind == "srun" and found.size == 1)) and (sign := _sign_of_others(environ)):
        raise ValueError(
            f"{sign}, so this process is one of several, but the engine cannot follow their launcher; start "
            f"the job with `engine run`, torchrun, mpirun or srun; {TO_RUN_ALONE}"
        )
    return found


def _number(environ: Mapping[str, str], name: str, low: int, high: int = MAX_RANKS) -> int | None:
    value: int | None = read_variable(environ, name, integer(low, high), None, [""])
    return value


def _count(environ: Mapping[str, str], name: str) -> int:
    """Read a variable that may belong to another program, and so may hold anything."""
    text = environ.get(name, "").strip()
    return int(text) if text.isdecimal() else 0


def _read(names: _Names, environ: Mapping[str, str]) -> Found | None:
    size = _number(environ, names.size, 1)
    if names.size and size is None:
        return None
    rank = _number(environ, names.rank, 0, (size or MAX_RANKS) - 1)
    if size == 1:
        return Found(names.kind, names.rank, 0, 1)
    if rank is None:  # a batch script may have exported the size, for a launcher that comes later
        return None
    local_size = _number(environ, names.local_size, 1)
    if names.host_count:
        is_spread = _number(environ, names.host_count, 1) != 1
    else:
        is_spread = local_size < (size or 0) if local_size else names.kind != "engine"
    return Found(names.kind, names.rank, rank, size, local_size, is_spread)


def _is_overridden(names: _Names, environ: Mapping[str, str]) -> bool:
    """Whether these variables, if they are set, say less than those of a launcher further down the list."""
    step_size = environ.get("SLURM_STEP_NUM_TASKS")
    if names.kind == "engine":  # `engine run` passes on none of torchrun's, so that one runs inside it
        is_alone = CHANNEL_VARIABLE in environ and environ.get(names.size) == "1"
        return is_alone and _torch_variables.are_torchruns(environ) and _count(environ, "WORLD_SIZE") > 1
    if names.kind == "torchrun":  # `engine run --mpi` sets these too, and so do scripts for one process
        return _torch_variables.are_ours(environ) or _count(environ, names.size) == 1
    # srun sets those of PMI and PMIx, and works without MPI.
    if names.size == "PMI_SIZE":
        return names.local_size not in environ and environ.get(names.size) == step_size
    if names.rank == "PMIX_RANK":
        return step_size is not None and environ.get("PMIX_NAMESPACE", "slurm").startswith("slurm")
    return False


def _check_is_complete(names: _Names, environ: Mapping[str, str]) -> None:
    """No launcher has been found, so a size above 1 lacks its rank, or a rank above 0 its size."""
    has_rank = _count(environ, names.rank) > 0
    if names.kind == "torchrun":  # the name alone may mean something else, such as the rank of a matrix
        has_rank &= "MASTER_ADDR" in environ or "LOCAL_RANK" in environ
    if names.kind == "srun" and "SLURM_STEP_ID" in environ:
        is_step = environ["SLURM_STEP_ID"].isdecimal() and int(environ["SLURM_STEP_ID"]) < _FIRST_SPECIAL_STEP
        has_rank |= is_step and _count(environ, "SLURM_NTASKS") > 1
    if has_rank or _count(environ, names.size) > 1:
        raise ValueError(
            f"{names.rank} and {names.size} must be set together, as a launcher does; {TO_RUN_ALONE}"
        )


def _sign_of_others(environ: Mapping[str, str]) -> str | None:
    """Describe any sign of a launcher that gives no global rank, or no way to find the other ranks."""
    if "LOCAL_RANK" in environ and (size := _count(environ, "WORLD_SIZE")) > 1:  # as Lightning's own does
        return f"WORLD_SIZE is {size} and LOCAL_RANK is set, without RANK"
    if _count(environ, "WORLD_SIZE") != 1 and (local_rank := _count(environ, "LOCAL_RANK")):
        return f"LOCAL_RANK is {local_rank}"
    if environ.get("DMLC_ROLE") == "worker" and (workers := _count(environ, "DMLC_NUM_WORKER")) > 1:
        return f"DMLC_NUM_WORKER is {workers}"
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        cluster = json.loads(environ["TF_CONFIG"])["cluster"]
        if (workers := sum(len(cluster.get(job, ())) for job in ("chief", "master", "worker"))) > 1:
            return f"TF_CONFIG lists {workers} workers"
    return None
