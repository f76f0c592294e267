"""The agents of an elastic job, on hosts that come and go. Nothing here waits."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

from engine._settings import RENDEZVOUS_VARIABLE
from engine.launch import _probing
from engine.launch._hosts import is_local
from engine.launch._local import Events
from engine.launch._loop import Loop
from engine.launch._remote import SSH_FAILED, Agent, Agents, Reach, cannot_start, no_answer, no_program
from engine.net._interfaces import LOOPBACK

Failure = tuple[int, str]  # a status, and words


class Fleet(Agents):
    """A host is *ready* once its agent has answered and, if it must, has been reached by another host."""

    def __init__(
        self,
        loop: Loop,
        events: Events,
        reach: Reach,
        shower: Callable[[str], Callable[[bytes], object]],
        secret: str,
        on_loss: Callable[[str, list[int], Failure | None], object],
    ) -> None:
        """`on_loss` gets a host, the processes that were on it, and why, unless its connection just ended."""
        super().__init__(loop, events, reach, shower)
        self.agents: dict[str, Agent] = {}
        self.ready: set[str] = set()
        self._secret, self._on_loss = secret, on_loss
        self._deadlines: dict[str, float] = {}  # for a first answer
        self._local: set[str] = set()
        self._routes: dict[str, tuple[str, str]] = {}  # by host: an interface, and its address
        self._surveys = self._survey_for_ever()

    def add(self, name: str) -> None:
        if name in self.agents:
            return
        try:
            self.agents[name] = self._connect(name, self._on_end)
        except FileNotFoundError as error:
            self._on_loss(name, [], (127, no_program(error)))
            return
        self.agents[name].order("offer", self._secret, name, None)
        self._deadlines[name] = self._loop.now + self._reach.start_timeout
        if is_local(name):
            self._local.add(name)

    def release(self, name: str) -> None:
        """Its agent kills what still runs there."""
        agent = self.agents.pop(name)
        self.ready.discard(name)
        self._deadlines.pop(name, None)
        self._routes.pop(name, None)
        agent.running = []
        agent.dismiss()

    def drop(self, name: str, failure: Failure | None) -> None:
        if (agent := self.agents.get(name)) is not None:
            lost = agent.running
            self.release(name)
            if name not in self._local:
                agent.process.kill()
            self._on_loss(name, lost, failure)

    def step(self) -> None:
        for name, deadline in list(self._deadlines.items()):
            if self.agents[name].answers:
                del self._deadlines[name]
            elif self._loop.now > deadline:
                self.drop(name, (SSH_FAILED, no_answer([name], self._reach)))
        self._hosts = [each for each in self._hosts if not each.has_ended or each.process.poll() is None]
        next(self._surveys)

    def network(self, names: Sequence[str]) -> dict[str, dict[str, str]]:
        """By host: the variables that tell its ranks how to reach the others. Rank 0 is on the first."""
        if len(names) == 1 or self._local.issuperset(names):
            return {name: {RENDEZVOUS_VARIABLE: LOOPBACK if len(names) > 1 else ""} for name in names}
        address = self._routes[names[0]][1]
        return {
            name: {RENDEZVOUS_VARIABLE: address, "GLOO_SOCKET_IFNAME": self._routes[name][0]}
            for name in names
        }

    def can_link(self, names: Sequence[str]) -> bool:
        return len(names) == 1 or self._local.issuperset(names) or self._routes.keys() >= set(names)

    def _on_end(self, agent: Agent) -> None:
        if not agent.is_dismissed:
            unstarted = None if agent.answers else (SSH_FAILED, cannot_start([agent.name]))
            self.drop(agent.name, agent.failure or unstarted)

    def _survey_for_ever(self) -> Iterator[None]:
        while True:
            answering = [name for name in self.agents if name not in self._deadlines]
            answering.sort(key=lambda name: (name not in self._routes, name not in self.ready))
            if len(answering) == 1 or self._local.issuperset(answering):
                self.ready.update(answering)
            elif unknown := [name for name in answering[1:] if name not in self._routes]:
                yield from self._survey(answering[0], unknown)
            yield

    def _survey(self, known: str, names: list[str]) -> Iterator[None]:
        """Each new host and the known one try each other's addresses."""
        allowed = dict.fromkeys([known, *names], self._reach.interfaces)
        if known in self._routes:
            allowed[known] = [self._routes[known][0]]
        offers = yield from self._ask(
            {name: ("offer", self._secret, name, allowed[name]) for name in allowed}
        )
        names = [name for name in names if name in offers and known in offers]
        probes: dict[str, list[_probing.Probe]] = {name: [] for name in offers}
        for name in names:
            for prober, each in _probing.plan({known: offers[known], name: offers[name]}).items():
                probes[prober] += each
        answers = yield from self._ask({name: ("probe", each) for name, each in probes.items()})
        routes = {name: dict(zip(probes[name], answers[name], strict=True)) for name in answers}
        for name in answers:
            self.agents[name].order("withdraw")
        for name in (name for name in names if name in routes and known in routes):
            pair = {known: offers[known], name: offers[name]}
            results = {by: [routes[by][each] for each in own] for by, own in _probing.plan(pair).items()}
            try:
                chosen = _probing.choose(pair, results)
            except ValueError as error:
                self.drop(name, (SSH_FAILED, str(error)))
                continue
            self._routes |= {host: (each, pair[host]["addresses"][each]) for host, each in chosen.items()}
            offers[known] = {**offers[known], "addresses": dict([self._routes[known]])}
            self.ready.update(pair)

    def _ask(self, orders: Mapping[str, Sequence[Any]]) -> Generator[None, None, dict[str, Any]]:
        """The answers of those that are still there."""
        deadline = self._loop.now + self._reach.start_timeout
        counts = {self.agents[name]: len(self.agents[name].answers) for name in orders}
        for agent in counts:
            agent.order(*orders[agent.name])
        while silent := [
            each for each in counts if not each.is_dismissed and len(each.answers) == counts[each]
        ]:
            for agent in silent if self._loop.now > deadline else ():
                self.drop(agent.name, (SSH_FAILED, no_answer([agent.name], self._reach)))
            yield
        return {each.name: each.answers[-1] for each in counts if not each.is_dismissed}
