"""The command that starts an agent on a host, and which variables travel there."""

import os
import re
import shlex
import subprocess
import sys

from engine.launch._hosts import is_local
from engine.launch._options import SshOptions
from engine.launch.ssh import _agent_relay

AGENT = sys.executable, "-m", "engine.launch.ssh._agent"
_HOST_SPECIFIC = re.compile(
    r"SSH_.*|XDG_.*|DBUS_.*|DISPLAY|HOST|HOSTNAME|HOME|USER|LOGNAME|(OLD)?PWD|SHLVL|TMPDIR|_"
)


def is_forwarded(variable: str) -> bool:
    """Variables that describe the launcher's own host or login would be wrong on another host."""
    return not _HOST_SPECIFIC.fullmatch(variable)


def ssh_arguments(options: SshOptions) -> list[str]:
    words = ["-p", str(options.ssh_port)] if options.ssh_port else []
    return words + (["-i", os.path.abspath(options.identity_file)] if options.identity_file else [])


def agent_command(host: str, options: SshOptions) -> list[str]:
    if options.agent_socket:
        return [sys.executable, "-I", "-S", _agent_relay.__file__, options.agent_socket, host]
    agent = list(AGENT)
    if is_local(host):
        return agent
    ssh = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ServerAliveInterval=15", *ssh_arguments(options)]
    # Nobody can be asked about a new host's key, so "ask" becomes "accept-new". Other policies stand.
    settings = subprocess.run([*ssh, "-G", host], stdin=subprocess.DEVNULL, capture_output=True).stdout
    ssh += ["-o", "StrictHostKeyChecking=accept-new"] if b"stricthostkeychecking ask" in settings else []
    paths = [f"{name}={os.environ[name]}" for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ]
    return [*ssh, host, shlex.join(["exec", "env", *paths, *agent])]
