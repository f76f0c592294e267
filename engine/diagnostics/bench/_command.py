"""The `engine bench` command."""

import argparse
import functools
import json
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from engine import __version__
from engine._cores import usable_cores
from engine._errors import EngineError
from engine._settings import MAX_RANKS, Settings, integer
from engine.diagnostics.bench import _jobs, _report, _sweep
from engine.launch import _hosts
from engine.launch.cli._parser import flag_type
from engine.net._launchers import find_launch

_COLLECTIVES = ("allreduce", "allgather", "broadcast", "alltoall", "reducescatter")
_PEERS = [key for key in _sweep.LIBRARIES["numpy"] if key != "engine"]
_HOST_FLAGS = ("num_proc", "hosts", "hostfile", "ssh_port", "ssh_identity_file", "network_interface")
_MOST_BYTES = 1 << 33
Events = Callable[[], Iterator[dict[str, Any]]]


def _sizes(text: str) -> list[int]:
    def size(word: str) -> int:
        if (found := re.fullmatch(r"\s*(\d+)\s*(?:([kmg])i?)?b?\s*", word, re.IGNORECASE)) is None:
            raise argparse.ArgumentTypeError(f"{word!r} is not a size such as 512, 64K or 16MiB")
        nbytes = int(found[1]) << 10 * " kmg".index((found[2] or " ").lower())
        if not 4 <= nbytes <= _MOST_BYTES:
            raise argparse.ArgumentTypeError(f"a size is from 4 B to 8 GiB, not {word.strip()}")
        return nbytes

    sizes = set()
    for part in text.split(","):
        first, dots, last = part.partition("..")
        low, high = size(first), size(last if dots else first)
        if low > high:
            raise argparse.ArgumentTypeError(f"the range {part} is empty")
        sizes |= {high, *(low << 2 * step for step in range(32) if low << 2 * step < high)}
    return sorted(sizes)


def _peers(text: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    if not names or (names != ["none"] and set(names) - set(_PEERS)):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(_PEERS)}, or none; not {text!r}")
    return [] if names == ["none"] else names


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Time a collective over a range of sizes, beside the peers that are installed."
    add = parser.add_argument
    add("collective", nargs="?", choices=_COLLECTIVES, default="allreduce")
    add("--arrays", choices=list(_sweep.LIBRARIES), default="numpy", help="jax times calls under jit")
    add("--sizes", type=_sizes, default="4..64M", help="as 1K,1M or, in steps of 4, %(default)s")
    add("--samples", type=flag_type(integer(1, 1000)), default=7, help="at each size")
    add("--peers", type=_peers, metavar="NAME,...", help=f"of {', '.join(_PEERS)}, or none; by default, all")
    add("--peer-python", action="append", default=[], metavar="PATH", help="also its MPI or Horovod")
    add("--json", action="store_true", help="print the results as JSON")
    add("--plot", metavar="FILE", help="draw them, as .png, .svg or .pdf")
    group = parser.add_argument_group("where the ranks run, as for `engine run`; by default, 2 on this host")
    group.add_argument("-np", "--num-proc", type=flag_type(integer(1, MAX_RANKS)), metavar="N")
    where = group.add_mutually_exclusive_group()
    where.add_argument("-H", "--hosts", metavar="HOST:SLOTS,...")
    where.add_argument("-hostfile", "--hostfile", metavar="FILE")
    group.add_argument("-p", "--ssh-port", metavar="PORT")
    group.add_argument("-i", "--ssh-identity-file", metavar="FILE")
    group.add_argument("--network-interface", metavar="NAME,...")
    parser.set_defaults(handler=functools.partial(_run, parser))


def _check_plot(path: str) -> None:
    """Check the plot's file before the benchmark runs, since its results would be lost otherwise."""
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot takes a file that ends in .png, .svg or .pdf, not {path!r}")
    if os.path.isdir(path) or not os.access(Path(path).parent, os.W_OK):
        raise ValueError(f"the plot cannot be written to {path}")
    _report.new_figure()


def _chosen(options: argparse.Namespace, found: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """The (library, Python) pairs in `found` that --peers asks for."""
    libraries = _sweep.LIBRARIES[options.arrays]
    if "engine" not in dict(found):
        raise ValueError(f"--arrays {options.arrays} needs {options.arrays}, which is not installed")
    if options.arrays == "jax" and (options.peer_python or set(options.peers or ()) - dict(found).keys()):
        raise ValueError(
            "the one peer for --arrays jax is gloo, and only where `engine bench` starts the ranks"
        )
    for key in options.peers or ():
        if key not in dict(found):
            needs = " and ".join(each for each in libraries[key].needs if each != "engine")
            raise ValueError(f"the peer {key} needs {needs}{', and mpirun' * (key != 'gloo')}")
    return [each for each in found if options.peers is None or each[0] in ("engine", *options.peers)]


def _as_jobs(options: argparse.Namespace) -> list[tuple[str, Events]]:
    slots = _hosts.given(options.hosts, options.hostfile)
    if slots is None and options.num_proc is None:
        options.num_proc = 2
    host_flags = [
        f"--{name.replace('_', '-')}={value}" for name in _HOST_FLAGS if (value := getattr(options, name))
    ]
    is_local = all(map(_hosts.is_local, slots or ()))
    local_ranks = options.num_proc or sum((slots or {}).values()) if is_local else None
    found = [(key, sys.executable) for key in _sweep.installed(options.arrays)]
    for python in options.peer_python:
        keys = _jobs.installed_for(python)
        if "horovod" not in keys and "mpi" not in keys:
            raise ValueError(f"{python} has neither Horovod with PyTorch nor mpi4py")
        found.append(("horovod" if "horovod" in keys else "mpi", python))
    task = [str(each) for each in (options.arrays, options.collective, options.samples, *options.sizes)]
    return [
        (key, functools.partial(_jobs.events_of, key, python, host_flags, local_ranks, task))
        for key, python in _chosen(options, found)
    ]


def _in_this_job(options: argparse.Namespace) -> list[tuple[str, Events]]:
    if options.peer_python or any(getattr(options, name) for name in _HOST_FLAGS):
        raise ValueError("a launcher has placed these ranks; leave out -np, the hosts and --peer-python")
    has_mpirun = "OMPI_COMM_WORLD_SIZE" in os.environ or "MPI_LOCALNRANKS" in os.environ
    found = [(key, "") for key in _sweep.installed(options.arrays) if has_mpirun or key in ("engine", "gloo")]
    if options.arrays == "jax":  # JAX cannot join other processes once it has run anything
        found = found[:1]
    task = options.arrays, options.collective, options.samples, options.sizes
    return [(key, functools.partial(_sweep.sweep, key, *task)) for key, _ in _chosen(options, found)]


def _processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def _collect(options: argparse.Namespace, libraries: list[tuple[str, Events]]) -> _report.Report:
    """A peer that fails is left out, with its reason."""
    report: _report.Report = {"version": 1, "engine": __version__, "collective": options.collective}
    report |= {"processor": _processor(), "cores": usable_cores(os.sched_getaffinity(0))}
    report |= {"contenders": [], "failures": []}
    steps, total = len(options.sizes), len(options.sizes) * len(libraries)
    for index, (key, events) in enumerate(libraries):
        name, points = key, []
        _report.show_progress(index * steps, total, f"starting {key}")
        try:
            for event in events():
                name, report["ranks"] = event.pop("name"), event.pop("ranks")
                moved = _report.bus_bytes(options.collective, event["bytes"], report["ranks"])
                points.append({**event, "bus_bytes_per_second": moved / event["seconds"]})
                label = f"{name}, {_report.size_label(event['bytes'])}"
                _report.show_progress(index * steps + len(points), total, label)
            report["contenders"].append({"name": name, "points": points})
        except _jobs.JobError as error:
            if key == "engine":
                raise
            report["failures"].append({"name": name, "cause": str(error)})
        finally:
            _report.show_progress(0, total, "")
    return report


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    try:
        launch = find_launch(os.environ, Settings.read({**os.environ, "ENGINE_BACKEND": "auto"}))
        if options.plot is not None and launch.rank == 0:
            _check_plot(options.plot)
        libraries = _in_this_job(options) if launch.size > 1 else _as_jobs(options)
    except ValueError as error:
        parser.error(str(error))
    try:
        report = _collect(options, libraries)
    except (_jobs.JobError, EngineError) as error:
        print(f"engine bench: the job failed: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if launch.rank == 0:
        print(json.dumps(report, indent=2) if options.json else _report.table(report), flush=True)
        for each in report["failures"]:
            print(f"engine bench: {each['name']} is left out: {each['cause']}", file=sys.stderr)
        if options.plot is not None:
            _report.plot(report, options.plot)
    return 1 if report["failures"] and options.peers else 0
