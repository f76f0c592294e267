"""Running a function as an elastic job, on hosts that a cluster manager lists and starts agents on.

The launcher is `engine run`, as for `engine.run`. Its discovery script prints a file that this keeps up to
date, and in place of ssh it runs `ssh/_agent_relay.py`, which hands this process an agent's two pipes.
"""

import functools
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from engine._errors import log
from engine._threads import start_thread
from engine.launch.function import _task_server
from engine.launch.function._launcher import run_launcher
from engine.launch.function._task import RANK_ARGUMENTS, conclude, make_task
from engine.launch.ssh._command import AGENT
from engine.net._addresses import with_number

_PYTHON_VARIABLE = "COLLECTIVE_ENGINE_PYTHON"  # each host's own interpreter
_POLL_SECONDS = 0.5
_READ_BYTES = 1 << 16


class RemoteAgent(Protocol):
    """An agent's input and output. Empty bytes are the end, and a call raises if the host is lost."""

    def write(self, data: bytes, /) -> None: ...
    def read(self) -> bytes: ...
    def kill(self) -> None: ...


class AgentProcess:
    """An agent as a child of this process, which the cluster manager has started on the host."""

    def __init__(self) -> None:
        environment = os.environ | {_PYTHON_VARIABLE: sys.executable}
        self._process = subprocess.Popen(
            AGENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )

    def write(self, data: bytes) -> None:
        assert self._process.stdin
        self._process.stdin.write(data)
        self._process.stdin.flush() if data else self._process.stdin.close()

    def read(self) -> bytes:
        assert self._process.stdout
        return os.read(self._process.stdout.fileno(), _READ_BYTES)


def run_elastic_function(
    function: Callable[[], Any],
    flags: Sequence[str],
    variables: Mapping[str, str],
    interfaces: Sequence[str],
    find_hosts: Callable[[], Mapping[str, int]],
    start_agent: Callable[[str], RemoteAgent],
    callbacks: Sequence[Callable[[Any], object]],
) -> list[Any]:
    """Return the results of the last generation's ranks. `callbacks` get whatever the ranks `notify`.

    The ranks have their hosts' variables, and of this process's only `variables`.
    """
    environment = {name: os.environ[name] for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ}
    environment |= variables
    task = make_task(function, (), None, is_elastic=True)
    with (
        closing(_task_server.TaskServer(task, interfaces, environment)) as server,
        _serving_hosts(find_hosts, start_agent) as own,
    ):

        def call_back() -> None:
            for value in server.take_notices():
                for callback in callbacks:
                    callback(value)

        own += [f"--end-with={os.getpid()}", *(f"--network-interface={each}" for each in interfaces)]
        rank = ["/bin/sh", "-c", f'exec "${_PYTHON_VARIABLE}" {shlex.join(RANK_ARGUMENTS)}']
        environment[_task_server.VARIABLE] = server.location
        status, last_line = run_launcher([*flags, *own, "--", *rank], environment, call_back)
        call_back()
    return conclude(server, status, last_line)


@contextmanager
def _serving_hosts(
    find_hosts: Callable[[], Mapping[str, int]], start_agent: Callable[[str], RemoteAgent]
) -> Iterator[list[str]]:
    """Yields the flags with which the launcher finds its hosts and their agents."""
    is_over = threading.Event()

    def serve() -> None:
        last_error = ""
        while not is_over.is_set():
            with suppress(TimeoutError):
                copy = functools.partial(_serve, listener.accept()[0], start_agent)
                threads.append(start_thread("engine-agent", copy))
            try:
                _write_hosts(hosts, find_hosts())
            except Exception as error:
                if repr(error) != last_error:
                    log(f"the discovery of hosts has failed, so they stay as they were: {error!r}")
                last_error = repr(error)

    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(f"{folder}/agents")
        listener.listen()
        listener.settimeout(_POLL_SECONDS)
        _write_hosts(hosts := Path(folder, "hosts"), find_hosts())
        threads: list[threading.Thread] = []
        accepting = start_thread("engine-hosts", serve)
        script = shlex.join([shutil.which("cat") or "cat", str(hosts)])
        try:
            yield [f"--host-discovery-script={script}", f"--agent-socket={folder}/agents"]
        finally:
            is_over.set()
            accepting.join()
            for each in threads:
                each.join()


def notify(value: object) -> None:
    """Send a value from a rank to the callbacks of its job. Outside such a job, this does nothing."""
    for location in _task_server.this_ranks_server:
        _task_server.send_notice(location, value)


def _write_hosts(path: Path, hosts: Mapping[str, int]) -> None:
    draft = path.with_suffix(".new")
    draft.write_text("".join(f"{with_number(name, int(slots))}\n" for name, slots in hosts.items()))
    draft.replace(path)


def _serve(relay: socket.socket, start_agent: Callable[[str], RemoteAgent]) -> None:
    """Copy bytes between the launcher and one agent, until the agent or the relay ends."""
    host, (requests, replies), *_ = socket.recv_fds(relay, _READ_BYTES, 2)
    for descriptor in requests, replies:
        os.set_inheritable(descriptor, False)

    def send() -> None:
        with open(requests, "rb", 0) as source, suppress(Exception):  # `receive` fails too, and says why
            while data := source.read(_READ_BYTES):
                agent.write(data)
            agent.write(b"")

    def receive() -> None:
        with suppress(BrokenPipeError), open(replies, "wb") as target:
            try:
                while data := agent.read():
                    target.write(data)
                    target.flush()
            except Exception as error:
                _end(relay, error)
        _end(relay, None)

    with relay:
        try:
            agent = start_agent(host.decode())
        except Exception as error:
            _end(relay, error)
            os.close(requests)
            os.close(replies)
            return
        copiers = [start_thread("engine-agent", each) for each in (send, receive)]
        relay.recv(1)
        agent.kill()
        copiers[1].join()


def _end(relay: socket.socket, error: Exception | None) -> None:
    with suppress(OSError):
        if error is not None:
            relay.send(f"{error}".partition("\n")[0][:1000].encode() + b"\n", socket.MSG_NOSIGNAL)
        relay.shutdown(socket.SHUT_RDWR)
