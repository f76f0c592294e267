"""The agents of an elastic job, on hosts that come and go. Nothing here blocks."""

from collections.abc import Callable, Iterator, Sequence

from engine._settings import RENDEZVOUS_VARIABLE
from engine.launch._hosts import is_local
from engine.launch._job import Job
from engine.launch._options import SshOptions
from engine.launch.ssh import _routes
from engine.launch.ssh._agents import SSH_FAILED, Agents, cannot_start, no_answer, no_program
from engine.launch.ssh._connection import AgentConnection, Failure
from engine.net._interfaces import INTERFACE_VARIABLE, loopback


class ElasticAgents(Agents):
    """A host is *ready* once its agent has replied and, if there are remote hosts, it has been probed."""

    def __init__(
        self,
        job: Job,
        options: SshOptions,
        secret: str,
        on_loss: Callable[[str, list[int], Failure | None], object],
    ) -> None:
        """`on_loss` gets the host, its processes, and the failure, or None if the connection just ended."""
        super().__init__(job, options, secret)
        self.ready: set[str] = set()
        self._on_loss = on_loss
        self._deadlines: dict[str, float] = {}  # for each new agent's first reply
        self._local: set[str] = set()
        self._interfaces: dict[str, tuple[str, str]] = {}  # each host's chosen interface, and its address
        self._probing = self._probe_new_hosts()

    def add(self, host: str) -> None:
        if host in self.by_host:
            return
        try:
            self._connect(host, self._on_end)
        except FileNotFoundError as error:
            self._on_loss(host, [], (127, no_program(error)))
            return
        self.by_host[host].request("ping")
        self._deadlines[host] = self._loop.now + self._options.start_timeout
        if is_local(host.rpartition("@")[2]):
            self._local.add(host)

    def release(self, host: str) -> None:
        """Let go of a host. Its agent kills whatever still runs there."""
        agent = self.by_host.pop(host)
        self.ready.discard(host)
        self._deadlines.pop(host, None)
        self._interfaces.pop(host, None)
        agent.running = []
        agent.close()

    def drop(self, host: str, failure: Failure | None) -> None:
        """Give up on a host that has failed, and report its loss."""
        if (agent := self.by_host.get(host)) is not None:
            lost = agent.running
            self.release(host)
            if host not in self._local:
                agent.process.kill()
            self._on_loss(host, lost, failure)

    def step(self) -> None:
        for host, deadline in list(self._deadlines.items()):
            if self.by_host[host].replies:
                del self._deadlines[host]
            elif self._loop.now > deadline:
                self.drop(host, (SSH_FAILED, no_answer([host], self._options)))
        self._connections = [
            agent for agent in self._connections if not agent.has_ended or agent.process.poll() is None
        ]
        next(self._probing)

    def network(self, hosts: Sequence[str]) -> dict[str, dict[str, str]]:
        """For each host, the variables that tell its ranks how to reach rank 0, which is on the first."""
        if self._is_one_machine(hosts):
            return {host: {RENDEZVOUS_VARIABLE: loopback() if len(hosts) > 1 else ""} for host in hosts}
        address = self._interfaces[hosts[0]][1]
        return {
            host: {RENDEZVOUS_VARIABLE: address, INTERFACE_VARIABLE: self._interfaces[host][0]}
            for host in hosts
        }

    def can_connect(self, hosts: Sequence[str]) -> bool:
        return self._is_one_machine(hosts) or self._interfaces.keys() >= set(hosts)

    def _is_one_machine(self, hosts: Sequence[str]) -> bool:
        return len(hosts) == 1 or self._local.issuperset(hosts)

    def _on_end(self, agent: AgentConnection) -> None:
        if not agent.is_closed:
            unstarted = None if agent.replies else (SSH_FAILED, cannot_start([agent.host], self._options))
            self.drop(agent.host, agent.failure or unstarted)

    def _keeps_waiting(self, silent: list[AgentConnection], is_late: bool) -> bool:
        """The job goes on without a host that is late."""
        awaited = [agent for agent in silent if self.by_host.get(agent.host) is agent]
        if is_late:
            for agent in awaited:
                self.drop(agent.host, (SSH_FAILED, no_answer([agent.host], self._options)))
        return bool(awaited)

    def _probe_new_hosts(self) -> Iterator[None]:
        while True:
            live = [host for host in self.by_host if host not in self._deadlines]
            live.sort(key=lambda host: (host not in self._interfaces, host not in self.ready))
            if self._is_one_machine(live):
                self.ready.update(live)
            elif new := [host for host in live[1:] if host not in self._interfaces]:
                yield from self._choose_interfaces(live[0], new)
            yield

    def _choose_interfaces(self, known: str, new: list[str]) -> Iterator[None]:
        """Each new host is probed against one known host, which keeps its interface once it has one."""
        allowed = dict.fromkeys([known, *new], self._options.interfaces)
        if known in self._interfaces:
            allowed[known] = [self._interfaces[known][0]]
        endpoints = yield from self._listen(allowed)
        endpoints, routes = yield from self._probe(endpoints, [(known, host) for host in new])
        for host in new:
            if known not in endpoints or host not in endpoints:
                continue
            pair = {known: endpoints[known], host: endpoints[host]}
            try:
                chosen = _routes.choose(pair, routes)
            except ValueError as error:
                self.drop(host, (SSH_FAILED, str(error)))
                continue
            self._interfaces |= {each: (name, pair[each]["addresses"][name]) for each, name in chosen.items()}
            endpoints[known] = {**endpoints[known], "addresses": dict([self._interfaces[known]])}
            self.ready.update(pair)
