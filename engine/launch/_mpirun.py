"""Handing a job to MPI's own launcher."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from engine._cores import usable_cores
from engine.launch import _store_port, _torch_rank
from engine.launch._hosts import Hosts, is_local
from engine.launch._options import MpirunOptions, SshOptions
from engine.launch.ssh._command import is_forwarded, ssh_arguments
from engine.net import _mpi, _torch_variables
from engine.net._addresses import is_ipv6, is_loopback
from engine.net._interfaces import chosen_address, loopback


def command_line(
    program: str,
    command: Sequence[str],
    environment: dict[str, str],
    hosts: Hosts,
    ssh: SshOptions,
    options: MpirunOptions,
) -> list[str]:
    """The command line of `program`, which is mpirun or jsrun. This also sets variables that it reads."""
    if options.python is None and not _mpi.is_installed():
        raise ValueError(f"{program} needs mpi4py: {_mpi.HOW_TO_INSTALL}; or leave the flag out")
    # The mpirun beside Python belongs to the MPI wheel that mpi4py uses.
    folders = os.pathsep.join(
        [str(Path(options.python or sys.executable).parent), environment.get("PATH", "")]
    )
    if (path := shutil.which(program, path=folders)) is None:
        raise ValueError(f"there is no {program} on the PATH")
    for name in ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_HOSTNAME"):  # an outer job's would win over MPI's
        environment.pop(name, None)
    size = sum(hosts.values())
    if program == "jsrun":
        return [path, *_for_jsrun(size, options), *command]
    if address := next(filter(is_ipv6, hosts), None):
        raise ValueError(f"mpirun's host lists cannot hold an IPv6 address, such as {address}; give its name")
    if all(map(is_local, hosts)):
        threads = max(1, usable_cores(os.sched_getaffinity(0)) // size)
        environment.setdefault("OMP_NUM_THREADS", str(threads))
    if options.for_torch:
        counts = list(hosts.values())
        environment |= _torch_variables.of_job(counts, *_find_store(hosts, environment))
        command = _torch_rank.wrap(command, counts)
    version = subprocess.run([path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if re.search(r"Open MPI|OpenRTE|Spectrum MPI", version.stdout):
        is_5_or_later = bool(re.search(r"Open MPI\) [5-9]", version.stdout))
        own = _for_open_mpi(environment, hosts, ssh, options, is_5_or_later)
    elif re.search(r"HYDRA|Intel\(R\) MPI", version.stdout):
        own = _for_hydra(environment, hosts, ssh, options)
    else:
        words = (version.stdout + version.stderr).strip()
        raise ValueError(f"{path} is not of Open MPI, Spectrum MPI, MPICH or Intel MPI; it says: {words}")
    return [path, "-np", str(size), *own, *options.binding, *options.arguments, *command]


def _find_store(hosts: Hosts, environment: dict[str, str]) -> tuple[str, int]:
    """Only mpirun knows how to reach the other hosts, so nothing can be tried there first."""
    first = next(iter(hosts)).rpartition("@")[2]
    is_here = is_local(first)
    port = _torch_variables.given_port(environment)
    port = port or (_store_port.reserve(is_inherited=True) if is_here else _store_port.guess())
    if all(map(is_local, hosts)):
        return loopback(), port
    address = environment.get("MASTER_ADDR") or (chosen_address(environment) if is_here else None)
    return address or (socket.gethostname() if is_loopback(first) else first), port


def _with_slots(hosts: Hosts) -> str:
    return ",".join(f"{name}:{count}" for name, count in hosts.items())


def _set_ssh_arguments(environment: dict[str, str], ssh: SshOptions, *variables: str) -> None:
    if words := ssh_arguments(ssh):
        environment.update(dict.fromkeys(variables, " ".join(words)))


def _for_open_mpi(
    environment: dict[str, str], hosts: Hosts, ssh: SshOptions, options: MpirunOptions, is_5_or_later: bool
) -> list[str]:
    for name, value in _mpi.PREFER_SYSTEM_V.items():
        environment.setdefault(name, value)
    # Variables are forwarded by name, so that no value is on the command line.
    forwarded = [name for name in environment if name.isidentifier() and is_forwarded(name)]
    words = [
        "--allow-run-as-root",
        "-H",
        _with_slots(hosts),
        *(word for name in forwarded for word in ("-x", name)),
    ]
    given = {word.lstrip("-").partition("=")[0] for word in [*options.binding, *options.arguments]}
    defaults = {"bind-to": ["none"], "map-by": ["slot"], "tag-output": []}  # mpirun refuses a repeated flag
    defaults |= {"timestamp-output": []} if options.timestamps else {}
    if folder := options.output_folder:  # version 5 takes the old flag's folder for the start of files' names
        defaults |= {"output": [f"dir={folder}"]} if is_5_or_later else {"output-filename": [folder]}
    words += [
        word for name, values in defaults.items() if name not in given for word in (f"--{name}", *values)
    ]
    # Open MPI 4 and 5 have different names for each of these variables.
    _set_ssh_arguments(environment, ssh, "OMPI_MCA_plm_rsh_args", "PRTE_MCA_plm_ssh_args")
    if ssh.interfaces:
        for name in ("OMPI_MCA_btl_tcp", "OMPI_MCA_oob_tcp", "PRTE_MCA_prte"):
            environment.setdefault(f"{name}_if_include", ",".join(ssh.interfaces))
    return words


def _for_hydra(
    environment: dict[str, str], hosts: Hosts, ssh: SshOptions, options: MpirunOptions
) -> list[str]:
    """Hydra, the launcher of MPICH and Intel MPI, forwards all variables by itself."""
    *counts, last = hosts.values()
    if all(count == counts[0] >= last for count in counts):  # Intel MPI takes only this form
        words = ["-l", "-hosts", ",".join(hosts), "-ppn", str(max(hosts.values()))]
    else:
        words = ["-l", "-hosts", _with_slots(hosts)]
    words += ["-iface", ssh.interfaces[0]] if ssh.interfaces else []
    if options.output_folder:
        os.makedirs(options.output_folder, exist_ok=True)
        for flag, stream in (("-outfile-pattern", "stdout"), ("-errfile-pattern", "stderr")):
            words += [flag, f"{options.output_folder}/rank.%r.{stream}"]
    _set_ssh_arguments(environment, ssh, "HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS")
    return words


def _for_jsrun(size: int, options: MpirunOptions) -> list[str]:
    """jsrun places the ranks on LSF's allocation. By default it would fill the first host's cores."""
    whole_hosts = "--nrs ALL_HOSTS --rs_per_host 1 --cpu_per_rs ALL_CPUS --gpu_per_rs ALL_GPUS --bind none"
    words = options.binding or [*whole_hosts.split(), "--np", str(size), "--launch_distribution", "cyclic"]
    if options.output_folder:  # these flags name files, in which %t stands for the rank
        os.makedirs(options.output_folder, exist_ok=True)
        words = [*words, "--stdio_mode", "individual"]
        for stream in ("stdout", "stderr"):
            words += [f"--stdio_{stream}", f"{options.output_folder}/rank.%t.{stream}"]
    elif not any(word.startswith(("-e", "--stdio_mode")) for word in words):
        words = [*words, "--stdio_mode", "prepended"]
    return [*words, *([f"--smpiargs={shlex.join(options.arguments)}"] if options.arguments else [])]
