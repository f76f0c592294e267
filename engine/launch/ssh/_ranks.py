"""The ranks of a static job that has other hosts than this one."""

from collections.abc import Mapping, Sequence

from engine._settings import RENDEZVOUS_VARIABLE
from engine.launch.ssh import _routes
from engine.launch.ssh._agents import (
    SSH_FAILED,
    Agents,
    Steps,
    T,
    cannot_start,
    lost_connection,
    no_answer,
    no_program,
)
from engine.launch.ssh._connection import AgentConnection
from engine.net import _torch_variables
from engine.net._interfaces import INTERFACE_VARIABLE, loopback


class RemoteRanks(Agents):
    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        rank_variables: Mapping[str, Mapping[int, Mapping[str, str]]],
        for_torch: bool,
    ) -> None:
        """With `for_torch`, the ranks also get those of torchrun's variables that describe the whole job."""
        windows = self._job.windows()
        try:
            for host in rank_variables:
                self._connect(host, self._check_connection)
            network = self._find_network()
            if for_torch:
                counts = [len(each) for each in rank_variables.values()]
                store = self._find_store(network, _torch_variables.given_port(environment))
                environment = {**environment, **_torch_variables.of_job(counts, *store)}
        except FileNotFoundError as error:
            return self._job.on_failure(127, no_program(error))
        except ValueError as error:
            return self._job.on_failure(SSH_FAILED, str(error))
        for host, agent in self.by_host.items():
            variables = {**environment, **network.get(host, {})}
            if RENDEZVOUS_VARIABLE in environment and network:  # the user's value wins, as it may name a port
                variables[RENDEZVOUS_VARIABLE] = environment[RENDEZVOUS_VARIABLE]
            agent.start(command, variables, rank_variables[host], windows)
            self._check_connection(agent)

    def _check_connection(self, agent: AgentConnection) -> None:
        if agent.has_ended and agent.running:
            lost, agent.running = agent.running, []
            status, message = agent.failure or (SSH_FAILED, lost_connection(agent.host, lost))
            self._job.on_failure(status, message, lost)

    def _find_network(self) -> dict[str, dict[str, str]]:
        """For each host, the variables that tell its ranks how to reach the others."""
        hosts = list(self.by_host)
        if len(hosts) == 1:
            self._wait(self._ask({hosts[0]: ("ping",)}))
            return {}
        allowed = dict.fromkeys(hosts, self._options.interfaces)
        endpoints, routes = self._wait(self._probe(self._wait(self._listen(allowed)), [hosts]))
        try:
            chosen = _routes.choose(endpoints, routes)
        except ValueError:  # an interface that has both kinds of address has offered its IPv4 one
            offers = self._wait(self._listen(allowed, prefers_ipv6=True))
            if all(offers[host]["addresses"] == endpoints[host]["addresses"] for host in hosts):
                raise
            endpoints, routes = self._wait(self._probe(offers, [hosts]))
            chosen = _routes.choose(endpoints, routes)
        addresses = ",".join(endpoints[host]["addresses"][interface] for host, interface in chosen.items())
        return {
            host: {INTERFACE_VARIABLE: interface, RENDEZVOUS_VARIABLE: addresses}
            for host, interface in chosen.items()
        }

    def _find_store(self, network: Mapping[str, Mapping[str, str]], given_port: int) -> tuple[str, int]:
        """The address at which the other hosts have reached rank 0's host, and a port there."""
        first = next(iter(self.by_host))
        address = network[first][RENDEZVOUS_VARIABLE].partition(",")[0] if network else loopback()
        return address, given_port or self._wait(self._ask({first: ("reserve_port",)}))[first]

    def _wait(self, steps: Steps[T]) -> T:
        while True:
            try:
                next(steps)
            except StopIteration as end:
                result: T = end.value
                return result
            self._loop.run_once(0.1)

    def _keeps_waiting(self, silent: list[AgentConnection], is_late: bool) -> bool:
        """A static job needs every host, so one that has ended or is late raises ValueError."""
        if ended := [agent for agent in silent if agent.has_ended]:
            failure = ended[0].failure
            raise ValueError(
                failure[1] if failure else cannot_start([agent.host for agent in ended], self._options)
            )
        if is_late or self._job.is_stopping:
            raise ValueError(no_answer([agent.host for agent in silent], self._options))
        return True
