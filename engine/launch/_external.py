"""All that an adapter needs to run a job on processes that another system starts, such as Ray's actors.

The adapter groups its processes by host, gives each one `job_variables` and its own `rank_variables`, and
lets the program call `init()`. It can call `shutdown` in a process to free the ranks that wait for that one.

To run a function as `engine.run` does, it serves `make_task` from a `TaskServer`, calls `run_rank` in each
of its processes, and `conclude`s. For an elastic job, it leaves all that to `run_elastic_function`.
"""

import os
import secrets
from collections.abc import Iterable, Mapping, Sequence

import engine
from engine import _horovod_variables
from engine._errors import warn as warn
from engine._settings import RENDEZVOUS_VARIABLE, SECRET_VARIABLE, Settings
from engine.launch import _hosts
from engine.launch.function._managed import AgentProcess as AgentProcess
from engine.launch.function._managed import notify as notify
from engine.launch.function._managed import run_elastic_function as run_elastic_function
from engine.launch.function._task import conclude as conclude
from engine.launch.function._task import make_task as make_task
from engine.launch.function._task_rank import run_rank as run_rank
from engine.launch.function._task_server import VARIABLE
from engine.launch.function._task_server import TaskServer as TaskServer
from engine.net._addresses import split_port as split_port
from engine.net._interfaces import INTERFACE_VARIABLE, split_names
from engine.net._placement import shm_domain as shm_domain

shutdown = engine.shutdown
TASK_SERVER_VARIABLE = VARIABLE


def interface_list(interfaces: str | Iterable[str] | None) -> list[str]:
    return split_names(interfaces) if isinstance(interfaces, str) else sorted(interfaces or ())


def settings_with(given: Mapping[str, object] | None) -> dict[str, str]:
    """The variables that the user has given, over this process's settings of the engine, Gloo and NCCL."""
    own = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("ENGINE_", "HOROVOD_", "GLOO_", "NCCL_"))
        and name not in (SECRET_VARIABLE, RENDEZVOUS_VARIABLE, INTERFACE_VARIABLE)
    }
    return own | {name: str(value) for name, value in (given or {}).items()}


def visible_gpus(by_local_rank: Sequence[Sequence[object]]) -> dict[str, str]:
    """List all GPUs of a host's ranks, so that NCCL sees them, with each rank's own at its local rank."""
    interleaved = [str(gpu) for gpus in zip(*by_local_rank, strict=True) for gpu in gpus]
    return {"CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(interleaved))} if interleaved else {}


def job_variables(
    launcher: str,
    start_timeout: float,
    interfaces: str | Iterable[str] | None,
    given: Mapping[str, str],
) -> dict[str, str]:
    """The variables that all ranks share, with a fresh secret. Those that the user has `given` win.

    A bad setting raises ValueError here, so that the user sees one message and not one from each rank.
    `launcher` names the adapter in the notice about Horovod's variables that have no effect.
    """
    variables = {SECRET_VARIABLE: secrets.token_hex(32), "HOROVOD_CONTROLLER": "gloo"}
    variables["HOROVOD_START_TIMEOUT"] = str(start_timeout)
    if names := ",".join(interface_list(interfaces)):
        variables |= {INTERFACE_VARIABLE: names, "NCCL_SOCKET_IFNAME": f"={names}"}
    variables |= given
    _horovod_variables.notice_for_the_job(launcher, variables)
    Settings.read(variables)
    return variables


def rank_variables(
    hosts: Mapping[str, int], root_address: str, shared: Mapping[str, str]
) -> dict[str, dict[int, dict[str, str]]]:
    """By host and rank, each rank's complete variables. `shared` is the result of `job_variables`.

    `hosts` has the number of ranks on each host, in rank order. `root_address` is where the others reach the
    first host, and is empty if there are no others.
    """
    return {
        host: {rank: {RENDEZVOUS_VARIABLE: root_address, **shared, **own} for rank, own in ranks.items()}
        for host, ranks in _hosts.rank_variables(dict(hosts)).items()
    }
