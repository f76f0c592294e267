"""The arguments of `engine.run`, and the flags of `engine run` that they stand for."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

from engine._errors import warn
from engine.launch import _hosts
from engine.launch.function import _task_server
from engine.launch.function._launcher import run_launcher
from engine.launch.function._task import RANK_ARGUMENTS, conclude, make_task

T = TypeVar("T")
FileName = str | os.PathLike[str]


def run(
    func: Callable[..., T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | None = None,
    hostfile: FileName | None = None,
    host_discovery_script: FileName | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: FileName | None = None,
    disable_cache: bool | None = None,
    output_filename: FileName | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Iterable[str] | None = None,
    executable: FileName | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[T]:
    """Call `func(*args, **kwargs)` on every rank of a new job, and return the results in rank order.

    The other arguments are the flags of `engine run`. A rank's exception is raised here, with its traceback.
    """
    num_proc = _renamed("np", np, "num_proc", num_proc)
    min_num_proc = _renamed("min_np", min_np, "min_num_proc", min_num_proc)
    max_num_proc = _renamed("max_np", max_np, "max_num_proc", max_num_proc)
    named = _renamed("network_interface", network_interface, "network_interfaces", network_interfaces)
    interfaces = named.split(",") if isinstance(named, str) else list(named or ())
    if not callable(func):
        raise TypeError(f"func must be callable, not {type(func).__name__}")
    if hosts is not None and hostfile is not None:
        raise ValueError("give hosts or hostfile, not both")
    if use_gloo and use_mpi:
        raise ValueError("give use_gloo or use_mpi, not both")
    values = {
        "num-proc": num_proc,
        "min-num-proc": min_num_proc,
        "max-num-proc": max_num_proc,
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "hosts": hosts,
        "hostfile": hostfile,
        "host-discovery-script": host_discovery_script,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "mpi-args": mpi_args,
        "network-interfaces": ",".join(interfaces) or None,
        "end-with": os.getpid(),
    }
    switches = {"disable-cache": disable_cache, "verbose": verbose, "gloo": use_gloo, "mpi": use_mpi}
    flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    flags += [f"--{name}" for name, is_on in switches.items() if is_on]
    flags += ["--blacklist-cooldown-range", *map(str, cooldown_range)] if cooldown_range else []

    is_elastic = min_num_proc is not None or host_discovery_script is not None
    task = make_task(func, args, kwargs, is_elastic)
    is_spread = host_discovery_script is not None or not all(
        map(_hosts.is_local, _host_names(hosts, hostfile))
    )
    with closing(_task_server.TaskServer(task, interfaces if is_spread else None)) as server:
        rank = [os.fspath(executable or sys.executable), *RANK_ARGUMENTS]
        status, last_line = run_launcher(
            [*flags, "--", *rank], os.environ | {_task_server.VARIABLE: server.location}
        )
    return conclude(server, status, last_line)[:min_num_proc]


def _renamed(old_name: str, old: Any, new_name: str, new: Any) -> Any:
    if old is None:
        return new
    warn(f"{old_name} is deprecated; use {new_name}", DeprecationWarning)
    return old


def _host_names(hosts: str | None, hostfile: FileName | None) -> Iterable[str]:
    path = hostfile or os.environ.get("LSB_DJOB_HOSTFILE")
    return _hosts.given(hosts, os.fspath(path) if path else None) or ()
