"""A stand-in for jsrun, the launcher of IBM's Job Step Manager, on two hosts of four cores.

It takes the options of jsrun's manual that describe resource sets, tasks and output, and refuses all others.
Open MPI's launcher provides the PMIx server, and each host is only a value of ENGINE_HOST_ID.
"""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path

HOSTS, CPUS, GPUS = 2, 4, 2


def number_or(word, value):
    return lambda text: value if text == word else int(text)


def parse():
    parser = argparse.ArgumentParser("jsrun", allow_abbrev=False)
    add = parser.add_argument
    add("-n", "--nrs", type=number_or("ALL_HOSTS", HOSTS), required=True)
    add("-r", "--rs_per_host", type=int)
    add("-c", "--cpu_per_rs", type=number_or("ALL_CPUS", CPUS), default=1)
    add("-g", "--gpu_per_rs", type=number_or("ALL_GPUS", GPUS), default=0)
    add_count = parser.add_mutually_exclusive_group().add_argument
    add_count("-p", "--np", type=int)
    add_count("-a", "--tasks_per_rs", type=int)
    add("-d", "--launch_distribution", choices=["packed", "cyclic"], default="packed")
    add("-b", "--bind", choices=["none", "rs"])
    add("-e", "--stdio_mode", choices=["individual", "collected", "prepended"], default="collected")
    add("-o", "--stdio_stdout")
    add("-k", "--stdio_stderr")
    add("-M", "--smpiargs", type=shlex.split, default=[])
    add("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    fitting = min(CPUS // options.cpu_per_rs, GPUS // options.gpu_per_rs if options.gpu_per_rs else CPUS)
    options.rs_per_host = options.rs_per_host or fitting
    if options.rs_per_host > fitting or options.nrs > HOSTS * options.rs_per_host:
        parser.error("the allocation has too few resources for these resource sets")
    for path in filter(None, (options.stdio_stdout, options.stdio_stderr)):
        if Path(path).is_dir() or not Path(path).parent.is_dir():
            parser.error(f"cannot open the file {path}")
    return options


def hosts_of_tasks(options):
    """Packed gives a resource set a task for each of its CPUs before it goes on to the next."""
    in_turn = options.tasks_per_rs or options.cpu_per_rs if options.np or options.tasks_per_rs else 1
    in_turn = 1 if options.launch_distribution == "cyclic" else in_turn
    tasks = options.np or options.nrs * (options.tasks_per_rs or 1)
    return [task // in_turn % options.nrs // options.rs_per_host for task in range(tasks)]


def become_task(options):
    hosts, task = hosts_of_tasks(options), int(os.environ["PMIX_RANK"])
    own = {
        "RANK": task,
        "SIZE": len(hosts),
        "LOCAL_RANK": hosts[:task].count(hosts[task]),
        "LOCAL_SIZE": hosts.count(hosts[task]),
    }
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("OMPI_COMM_WORLD")
    }
    environment |= {f"JSM_NAMESPACE_{name}": str(value) for name, value in own.items()}
    environment |= {"ENGINE_HOST_ID": str(hosts[task]), "SMPI_ARGUMENTS": json.dumps(options.smpiargs)}
    for descriptor, path in enumerate((options.stdio_stdout, options.stdio_stderr), 1):
        if path:
            path = path.replace("%t", str(task)) if options.stdio_mode == "individual" else path
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.execvpe(options.command[0], options.command, environment)


if __name__ == "__main__":
    from support.ranks import MPI_LIBRARIES

    chosen = parse()
    if "PMIX_RANK" in os.environ:
        become_task(chosen)
    mpirun = [*MPI_LIBRARIES["openmpi"][1], *["--tag-output"] * (chosen.stdio_mode == "prepended")]
    os.execv(mpirun[0], [*mpirun, "-n", str(len(hosts_of_tasks(chosen))), sys.executable, *sys.argv])
