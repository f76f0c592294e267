"""The arguments of `engine run` that make a job elastic."""

import argparse
import math
import os
import sys
from typing import Any

from engine._settings import MAX_RANKS, integer, positive_seconds, read_variable
from engine.launch import _hosts
from engine.launch._options import ElasticOptions
from engine.launch.cli._parser import FlagParser, flag_type

_TIMEOUT_SECONDS = 600.0
_NEED_ELASTIC = ("max_np", "slots_per_host", "elastic_timeout", "reset_limit", "blacklist_cooldown_range")


def add_flags(parser: FlagParser) -> None:
    group = parser.add_argument_group("elastic training", "--min-np or a script turns it on.")
    add = parser.recording(group.add_argument)
    count: dict[str, Any] = {"type": flag_type(integer(1, MAX_RANKS)), "metavar": "N"}
    add("--min-np", "--min-num-proc", **count, help="go on with as few ranks as this; by default, -np")
    add("--max-np", "--max-num-proc", **count, help="use no more slots than this")
    add("--host-discovery-script", metavar="FILE", help="it prints the hosts, and is run every second")
    add("--slots-per-host", **count, help="for hosts that the script prints with no number; by default, 1")
    add(
        "--elastic-timeout",
        type=flag_type(positive_seconds),
        metavar="SECONDS",
        help="how long to wait for slots",
    )
    add("--reset-limit", type=flag_type(integer(0, 1 << 31)), metavar="N", help="fail after so many resets")
    add(
        "--blacklist-cooldown-range",
        type=flag_type(positive_seconds),
        nargs=2,
        metavar=("MIN", "MAX"),
        help="use a failed slot again after MIN seconds, which double up to MAX; by default, never",
    )


def read(options: argparse.Namespace) -> ElasticOptions | None:
    """Returns None if the job is not elastic. A bad argument raises ValueError."""
    script = options.host_discovery_script
    if options.min_np is None and script is None:
        for name in (name for name in _NEED_ELASTIC if getattr(options, name) is not None):
            flag = "--" + name.replace("_", "-")
            print(f"engine run: {flag} does nothing without --min-np or a discovery script", file=sys.stderr)
        return None
    if options.torch:
        raise ValueError(
            "--torch cannot be used in an elastic job, since torch.distributed's ranks are fixed"
        )
    if options.num_proc is None and options.min_np is None:
        raise ValueError("with --host-discovery-script, this is required: -np")
    size, max_size = options.num_proc or options.min_np, options.max_np or MAX_RANKS
    min_size = options.min_np or size
    if min_size > size:
        raise ValueError(f"--min-np is {min_size}, which is more than -np, {size}")
    if size > max_size:
        raise ValueError(f"--max-np is {max_size}, but the job needs {size} ranks to start")
    cooldown = options.blacklist_cooldown_range
    if cooldown and cooldown[0] > cooldown[1]:
        raise ValueError("--blacklist-cooldown-range takes the shorter time first")
    return ElasticOptions(
        _fixed_hosts(options, size),
        script,
        options.slots_per_host or 1,
        size,
        min_size,
        max_size,
        options.elastic_timeout
        or read_variable(os.environ, "ELASTIC_TIMEOUT", positive_seconds, _TIMEOUT_SECONDS),
        math.inf if options.reset_limit is None else options.reset_limit,
        cooldown and (cooldown[0], cooldown[1]),
    )


def _fixed_hosts(options: argparse.Namespace, size: int) -> _hosts.Hosts:
    if (script := options.host_discovery_script) is not None:
        if options.hosts is not None or options.hostfile is not None:
            raise ValueError("--host-discovery-script takes the place of -H and --hostfile")
        if not script.strip() or (os.path.isfile(script) and not os.access(script, os.X_OK)):
            raise ValueError(f"the host discovery script {script!r} is not executable; use chmod +x")
        return {}
    hosts = _hosts.given(options.hosts, options.hostfile) or {"localhost": size}
    _hosts.fill(hosts, size)
    return hosts
