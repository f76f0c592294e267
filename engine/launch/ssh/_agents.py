"""The agents of a job's hosts: starting them, asking them things, and probing the network between them.

A method that must wait for agents is a generator. It yields whenever the caller is to run the event loop, so
a static job can block on it, while an elastic job goes on with its other work.
"""

import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from engine._errors import list_ranks
from engine.launch._job import Job
from engine.launch._options import SshOptions
from engine.launch.ssh import _routes
from engine.launch.ssh._command import agent_command
from engine.launch.ssh._connection import AgentConnection

T = TypeVar("T")
Steps = Generator[None, None, T]
SSH_FAILED = 255  # ssh's own status for a failed connection
_CLOSE_SECONDS = 5.0


def cannot_start(hosts: Sequence[str], options: SshOptions) -> str:
    if options.agent_socket:
        return f"cannot start the engine on {', '.join(hosts)}; it must be installed on every node"
    return (
        f"cannot start the engine on {', '.join(hosts)}; it needs ssh with no password, and the "
        f"engine installed for {sys.executable} there too"
    )


def no_answer(hosts: Sequence[str], options: SshOptions) -> str:
    return f"{', '.join(hosts)} did not answer within {options.start_timeout:g} s (--start-timeout)"


def lost_connection(host: str, ranks: Sequence[int]) -> str:
    return f"lost the connection to {host}" + (f", with {list_ranks(ranks)}" if ranks else "")


def no_program(error: FileNotFoundError) -> str:
    return f"cannot start {error.filename!r}, which other hosts need"


class Agents(ABC):
    def __init__(self, job: Job, options: SshOptions, secret: str) -> None:
        self.by_host: dict[str, AgentConnection] = {}  # those that belong to the job now
        self._connections: list[AgentConnection] = []  # these include former hosts that have yet to exit
        self._job, self._loop, self._options, self._secret = job, job.loop, options, secret

    @property
    def running(self) -> list[int]:
        return [process for agent in self._connections for process in agent.running]

    def send_signal(self, number: int) -> None:
        for agent in self._connections:
            agent.request("signal", number)
            if number == signal.SIGKILL:  # a host that no longer answers must not keep the launcher waiting
                agent.close()
                agent.running.clear()

    def close(self) -> None:
        for agent in self._connections:
            agent.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        while time.monotonic() < deadline and any(
            agent.replies and not agent.has_ended for agent in self._connections
        ):
            if self._loop.run_once(0.1):  # the last of the output may take a while
                deadline = time.monotonic() + _CLOSE_SECONDS
        for agent in self._connections:
            with suppress(subprocess.TimeoutExpired):
                agent.process.wait(1 if agent.has_ended else 0)
            agent.process.kill()
            agent.process.wait()

    @abstractmethod
    def _keeps_waiting(self, silent: list[AgentConnection], is_late: bool) -> bool:
        """Deal with the agents that have not replied yet, and return whether to wait any longer."""

    def _connect(self, host: str, on_end: Callable[[AgentConnection], object]) -> None:
        command = agent_command(host, self._options)
        agent = AgentConnection(host, command, self._loop, self._job, self._job.output_sink(host), on_end)
        self._connections.append(agent)
        self.by_host[host] = agent

    def _ask(self, requests: Mapping[str, Sequence[Any]]) -> Steps[dict[str, Any]]:
        """Send each host its request. Returns the replies of the hosts that still belong to the job."""
        deadline = self._loop.now + self._options.start_timeout
        counts = {self.by_host[host]: len(self.by_host[host].replies) for host in requests}
        for agent in counts:
            agent.request(*requests[agent.host])
        while silent := [agent for agent, count in counts.items() if len(agent.replies) == count]:
            if not self._keeps_waiting(silent, self._loop.now > deadline):
                break
            yield
        return {agent.host: agent.replies[-1] for agent in counts if self.by_host.get(agent.host) is agent}

    def _listen(
        self, allowed: Mapping[str, Sequence[str]], prefers_ipv6: bool = False
    ) -> Steps[dict[str, _routes.Endpoints]]:
        """Let each host listen for probes on its `allowed` interfaces."""
        return self._ask(
            {host: ("listen", self._secret, host, names, prefers_ipv6) for host, names in allowed.items()}
        )

    def _probe(
        self, endpoints: Mapping[str, _routes.Endpoints], groups: Sequence[Sequence[str]]
    ) -> Steps[tuple[dict[str, _routes.Endpoints], _routes.Routes]]:
        """Let the hosts of each group try each other's addresses, and then stop listening.

        Returns what `_routes.choose` needs, for the hosts that have lasted to the end.
        """
        targets: dict[str, list[_routes.Target]] = {host: [] for host in endpoints}
        for group in groups:
            if endpoints.keys() >= set(group):
                for host, own in _routes.plan({each: endpoints[each] for each in group}).items():
                    targets[host] += own
        results = yield from self._ask({host: ("probe", own) for host, own in targets.items()})
        routes = {}
        for host in results:
            self.by_host[host].request("stop_listening")
            for (target, address, _), route in zip(targets[host], results[host], strict=True):
                routes[host, target, address] = route
        return {host: endpoints[host] for host in results}, routes
