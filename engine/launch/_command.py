"""The arguments of `engine run`."""

import argparse
import functools
import os
from collections.abc import Callable

from engine import __version__
from engine._settings import Settings, integer
from engine.launch import _elastic_command, _hosts
from engine.launch._job import run_job
from engine.launch._remote import Reach
from engine.net._placement import MAX_RANKS


def _from_one_to(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            return integer(1, most)(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}") from None

    return parse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run a command as N ranks, on this host or over ssh."
    add = parser.add_argument
    add("-v", "--version", action="version", version=__version__)
    add(
        "-np",
        "--num-proc",
        type=_from_one_to(MAX_RANKS),
        metavar="N",
        help="how many ranks; by default, all slots",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-H", "--hosts", metavar="HOST:SLOTS,...", help="where the ranks run")
    where.add_argument("-hostfile", "--hostfile", metavar="FILE", help="the same, with a host on each line")
    add("-p", "--ssh-port", type=_from_one_to(65535), metavar="PORT")
    add("-i", "--ssh-identity-file", metavar="FILE")
    add(
        "--network-interface",
        "--network-interfaces",
        action="append",
        default=[],
        metavar="NAME,...",
        help="use only these between hosts",
    )
    add("--start-timeout", metavar="SECONDS", help="how long to wait for hosts, and in init() for ranks")
    _elastic_command.configure(parser)
    add("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    parser.set_defaults(handler=functools.partial(_run, parser))


def _choose_hosts(options: argparse.Namespace) -> _hosts.Hosts:
    if options.hosts is not None:
        slots = _hosts.parse_list(options.hosts)
    elif options.hostfile is not None:
        slots = _hosts.read_file(options.hostfile)
    elif options.num_proc is None:
        raise ValueError("without -H or --hostfile, this is required: -np")
    else:
        slots = {"localhost": options.num_proc}
    if (size := options.num_proc or sum(slots.values())) > MAX_RANKS:
        raise ValueError(f"the hosts have {size} slots, and a job can have {MAX_RANKS} ranks; give -np")
    return _hosts.fill(slots, size)


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("give a command to run, as in: engine run -np 2 python train.py")
    environment = dict(os.environ)
    environment.setdefault("PYTHONUNBUFFERED", "1")
    if options.start_timeout is not None:
        environment["ENGINE_START_TIMEOUT"] = options.start_timeout
    if options.network_interface:
        environment["GLOO_SOCKET_IFNAME"] = ",".join(options.network_interface)
        environment.setdefault("NCCL_SOCKET_IFNAME", "=" + environment["GLOO_SOCKET_IFNAME"])  # exactly these
    try:
        settings = Settings.read(environment)  # one message now, and not one from each rank later
        if settings.backend == "mpi":
            raise ValueError("ENGINE_BACKEND is mpi, so the job must be started by mpirun")
        if options.ssh_identity_file and not os.access(options.ssh_identity_file, os.R_OK):
            raise ValueError(f"the identity file {options.ssh_identity_file} cannot be read")
        elastic = _elastic_command.read(options)
        hosts = _choose_hosts(options) if elastic is None else None
    except ValueError as error:
        parser.error(str(error))
    interfaces = environment.get("GLOO_SOCKET_IFNAME", "").replace(",", " ").split()
    reach = Reach(options.ssh_port, options.ssh_identity_file, interfaces, settings.start_timeout)
    if hosts is None:
        return _elastic_command.run(elastic, command, environment, reach)
    return run_job(command, environment, hosts, reach)
