"""The `engine run` command: its flags, the ranks' variables, and which kind of job it starts."""

import argparse
import ctypes
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from engine import __version__, _horovod_path, _horovod_variables
from engine._errors import RESOURCE_ERRORS
from engine._settings import MAX_RANKS, Settings, integer
from engine.launch import _hosts
from engine.launch._causes import shortage
from engine.launch._options import MpirunOptions, SshOptions
from engine.launch._static import run_static_job
from engine.launch.cli import (
    _build_report,
    _config_file,
    _elastic_flags,
    _node_flags,
    _output_flags,
    _setting_flags,
    _torch_flag,
)
from engine.launch.cli._parser import FlagParser, flag_type
from engine.launch.local._binding import BIND_VARIABLE
from engine.net import _torch_variables
from engine.net._interfaces import INTERFACE_VARIABLE, allowed_interfaces

_PR_SET_PDEATHSIG = 1


def make_parser() -> FlagParser:
    parser = FlagParser("engine run")
    parser.description = "Run a command as N ranks, on this host or over ssh."
    parser.usage = "%(prog)s [-np N] [FLAG ...] COMMAND [ARGUMENT ...]"
    add = parser.recording(parser.add_argument)
    add("-v", "--version", action="version", version=__version__)
    add("-cb", "--check-build", action="store_true", help="list the frameworks and back ends, and stop")
    add("--horovod", action="store_true", help="make `import horovod` give the engine")
    add("--torch", action="store_true", help="make torch.distributed use the engine for Gloo and NCCL")
    add(
        "-np",
        "--num-proc",
        type=flag_type(integer(1, MAX_RANKS)),
        metavar="N",
        help="how many ranks; by default, all slots",
    )
    add_hosts = parser.recording(parser.add_mutually_exclusive_group().add_argument)
    add_hosts("-H", "--hosts", metavar="HOST:SLOTS,...", help="where the ranks run")
    add_hosts("-hostfile", "--hostfile", metavar="FILE", help="the same, with a host on each line")
    add("-p", "--ssh-port", type=flag_type(integer(1, 65535)), metavar="PORT")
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
    add("--config-file", metavar="FILE", help="settings in YAML; flags win over it")
    add("--bind", action="store_true", help="bind each rank to its own share of its host's cores")
    add("--tcp", action="store_true", help="keep NCCL off InfiniBand")
    add("--end-with", type=int, help=argparse.SUPPRESS)  # the process that has called engine.run()
    add("--agent-socket", help=argparse.SUPPRESS)  # where a cluster manager starts agents, in place of ssh
    add("--mpi-beside", help=argparse.SUPPRESS)  # the Python whose MPI `engine bench` wants
    _add_launcher_flags(parser)
    _node_flags.add_flags(parser)
    _output_flags.add_flags(parser)
    _elastic_flags.add_flags(parser)
    _setting_flags.add_flags(parser)
    add("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    return parser


def _add_launcher_flags(parser: FlagParser) -> None:
    group = parser.add_argument_group("launchers")
    add_choice = parser.recording(group.add_mutually_exclusive_group().add_argument)
    for name, words in {
        "gloo": "start the ranks ourselves, which is the default",
        "mpi": "start them through mpirun",
        "jsrun": "start them through LSF's jsrun",
    }.items():
        add_choice(f"--{name}", action="store_const", const=name, dest="controller", help=words)
    add = parser.recording(group.add_argument)
    for flag in ("--mpi-args", "--binding-args"):
        add(flag, type=_words, default=[], metavar="WORDS", help="passed on to mpirun or jsrun")


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be split into words: {error}") from None


def _lsf_allocation(size: int | None) -> _hosts.Hosts | None:
    """The hosts of an LSF job. If there is only one, its slots do not limit -np."""
    if not (path := os.environ.get("LSB_DJOB_HOSTFILE")):
        return None
    slots = _hosts.read_file(path)
    return slots if size is None or len(slots) > 1 else None


def _choose_hosts(options: argparse.Namespace) -> _hosts.Hosts:
    slots = _hosts.given(options.hosts, options.hostfile) or _lsf_allocation(options.num_proc)
    if slots is None and options.num_proc is None:
        raise ValueError("without -H or --hostfile, this is required: -np")
    slots = slots or {"localhost": options.num_proc}
    if (size := options.num_proc or sum(slots.values())) > MAX_RANKS:
        raise ValueError(f"the hosts have {size} slots, and a job can have {MAX_RANKS} ranks; give -np")
    return _hosts.fill(slots, size)


def environment_for(options: argparse.Namespace) -> dict[str, str]:
    """The ranks' variables. This reads the config file, and gives the job's notice of what has no effect."""
    if options.config_file is not None:
        config = _config_file.read(options.config_file)
        options.controller = options.controller or config.controller
        options.settings = [*config.settings, *options.settings]
    environment = _torch_variables.without_inherited(os.environ)
    environment.setdefault("PYTHONUNBUFFERED", "1")
    sources = _setting_flags.apply(options.settings, environment)
    if options.start_timeout is not None:
        environment["ENGINE_START_TIMEOUT"] = options.start_timeout
    if options.network_interface:
        environment[INTERFACE_VARIABLE] = ",".join(options.network_interface)
        environment.setdefault("NCCL_SOCKET_IFNAME", "=" + environment[INTERFACE_VARIABLE])  # no prefix match
    if options.bind:
        environment[BIND_VARIABLE] = "1"
    if options.tcp:
        environment["NCCL_IB_DISABLE"] = "1"
    if options.horovod:
        _horovod_path.add_to(environment)
    if options.torch:
        _torch_flag.substitute(environment)
    if options.controller or options.horovod:
        environment["HOROVOD_CONTROLLER"] = "mpi" if _uses_mpi(options) else "gloo"

    ignored = {"--disable-cache": "hosts are checked afresh for every job"} if options.disable_cache else {}
    for flag, words in (("--mpi-args", options.mpi_args), ("--binding-args", options.binding_args)):
        if words and not _uses_mpi(options):
            ignored[flag] = "it needs --mpi"
    _horovod_variables.notice_for_the_job("engine run", environment, sources, ignored)
    return environment


def _uses_mpi(options: argparse.Namespace) -> bool:
    return options.controller in ("mpi", "jsrun")


def _exec_mpirun(
    options: argparse.Namespace, command: list[str], environment: dict[str, str], ssh: SshOptions
) -> NoReturn:
    from engine.launch import _mpirun  # a job does not wait for the code of other kinds of job to load

    if options.bind:
        raise ValueError(f"--bind cannot bind what {options.controller} starts; give --binding-args")
    if options.min_np or options.host_discovery_script:
        raise ValueError(
            f"an elastic job cannot be started through MPI; give --gloo, not {options.controller}"
        )
    mpirun = MpirunOptions(
        options.mpi_args,
        options.binding_args,
        options.output_filename,
        options.prefix_output_with_timestamp,
        _torch_flag.wants_variables(options, environment),
        options.mpi_beside,
    )
    program = "jsrun" if options.controller == "jsrun" else "mpirun"
    words = _mpirun.command_line(program, command, environment, _choose_hosts(options), ssh, mpirun)
    if options.verbose:
        print(f"engine run: {shlex.join(words)}", file=sys.stderr, flush=True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    os.execve(words[0], words, environment)


def _end_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (signal.SIGTERM, 0, 0, 0)))
    if os.getppid() != parent:
        sys.exit("engine run: the process that asked for this job has gone")


def main(arguments: Sequence[str]) -> int:
    parser = make_parser()
    options = parser.parse(arguments)
    if options.check_build:
        print(_build_report.report())
        return 0
    if options.end_with:
        _end_with(options.end_with)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("give a command to run, as in: engine run -np 2 python train.py")
    try:
        environment = environment_for(options)
        node = _node_flags.read(options, environment)
        settings = Settings.read(environment)  # so that a bad setting is reported once, not by each rank
        if for_torch := _torch_flag.wants_variables(options, environment):
            _torch_variables.given_port(environment)
        if options.ssh_identity_file and not os.access(options.ssh_identity_file, os.R_OK):
            raise ValueError(f"the identity file {options.ssh_identity_file} cannot be read")
        interfaces = allowed_interfaces(environment)
        ssh = SshOptions(
            options.ssh_port,
            options.ssh_identity_file,
            interfaces,
            settings.start_timeout,
            options.agent_socket,
        )
        if _uses_mpi(options):
            _exec_mpirun(options, command, environment, ssh)
        if settings.backend == "mpi":
            raise ValueError("ENGINE_BACKEND is mpi, so the job must be started by mpirun; give --mpi")
        output = _output_flags.read(options)
        elastic = _elastic_flags.read(options)
        if elastic is not None and options.bind:
            raise ValueError("--bind needs a fixed number of ranks on each host, which an elastic job lacks")
        hosts = node.hosts if node else _choose_hosts(options) if elastic is None else {}
    except ValueError as error:
        parser.error(str(error))
    try:
        if elastic is not None:
            from engine.launch.elastic._driver import run_elastic_job

            return run_elastic_job(command, environment, elastic, ssh, output)
        return run_static_job(command, environment, hosts, ssh, output, for_torch, node)
    except RESOURCE_ERRORS as error:
        print(f"engine run: {shortage(error)}", file=sys.stderr)
        return 1
