"""The main loop of an elastic job: discovering hosts, and starting workers on the free slots."""

import itertools
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, closing

from engine._settings import SECRET_VARIABLE, Settings
from engine.launch._options import ElasticOptions, OutputOptions, SshOptions
from engine.launch.elastic._discovery import Discovery
from engine.launch.elastic._job import ElasticJob
from engine.launch.elastic._rendezvous import Rendezvous
from engine.launch.elastic._shutdown import Shutdown
from engine.launch.elastic._slots import Worker, hosts_of, list_workers, worker_variables
from engine.net._addresses import with_number
from engine.net._membership import ELASTIC_VARIABLE, NO_STATE


def run_elastic_job(
    command: Sequence[str],
    environment: dict[str, str],
    options: ElasticOptions,
    ssh: SshOptions,
    output: OutputOptions,
) -> int:
    """Returns 0 if the ranks of the last generation succeed."""
    secret = secrets.token_hex(32)
    environment = environment | {SECRET_VARIABLE: secret, ELASTIC_VARIABLE: "1"}
    job = ElasticJob(options, ssh, output, secret)
    with ExitStack() as stack:
        stack.enter_context(closing(job.agents))
        discovery = None
        if options.script:
            discovery = Discovery(options.script, options.default_slots, ssh.start_timeout)
            stack.callback(discovery.close)
        driver = _Driver(job, command, environment, discovery)
        job.watch(job.agents, driver.step, driver.step)
    return job.finish()


class _Driver:
    def __init__(
        self,
        job: ElasticJob,
        command: Sequence[str],
        environment: dict[str, str],
        discovery: Discovery | None,
    ) -> None:
        self._job, self._command, self._environment, self._discovery = job, command, environment, discovery
        self._rendezvous = Rendezvous(job, Settings.read(environment).peer_timeout)
        self._shutdown = Shutdown(job)
        self._numbers = itertools.count()
        self._next_step = 0.0

    def step(self) -> None:
        job = self._job
        job.agents.step()
        # The loop also wakes for each piece of the ranks' output, which calls for no decision.
        if job.loop.now < self._next_step and not job.has_news:
            return
        self._next_step, job.has_news = job.loop.now + job.tick_seconds / 2, False
        if job.is_stopping or job.abort_reason:
            return self._shutdown.step()
        self._discover_hosts()
        self._check_for_the_end()
        if not job.abort_reason and not job.is_finishing:
            self._start_workers(self._prepare_hosts())
        if not job.abort_reason:
            self._rendezvous.step()

    def _discover_hosts(self) -> None:
        job = self._job
        try:
            hosts = self._discovery.poll(job.loop.now) if self._discovery else None
        except ValueError as error:
            if not job.has_discovered:
                return job.abort(str(error))
            return job.say_once(f"{error}; keeping the hosts that it gave before")
        if hosts is not None and hosts != job.slots.offered:
            job.note(f"the hosts are now {', '.join(map(with_number, hosts, hosts.values())) or 'none'}")
            job.slots.offered = hosts
        job.has_discovered |= hosts is not None

    def _check_for_the_end(self) -> None:
        job, workers = self._job, self._job.workers.values()
        has_members = any(each.was_member or not job.generation for each in workers)
        if job.is_finishing:
            if job.generation and not any(each.is_member for each in workers):
                for worker in workers:
                    if not worker.was_member:
                        job.kill(worker)
                job.stop_soon()
        elif job.has_state and all(each.commits == NO_STATE for each in workers):
            job.abort("no rank that holds the training state is left")
        elif job.rank_of and job.causes.failures and not has_members:
            job.abort("all ranks have failed")  # workers on spare slots would only fail in their turn

    def _prepare_hosts(self) -> list[tuple[str, int]]:
        """Keep agents on just the hosts that are needed. Returns the slots on which to start workers now."""
        job, agents, now = self._job, self._job.agents, self._job.loop.now
        workers = list(job.workers.values())
        free = job.slots.free(workers, job.options.max_size, now)
        for host in agents.by_host.keys() - {*hosts_of(workers), *(host for host, _ in free)}:
            agents.release(host)
        for host, _ in free:
            if host in agents.by_host or host in job.slots.usable(now):
                agents.add(host)
        ready = [(host, slot) for host, slot in free if host in agents.ready]
        # The first ranks start together, so that their variables are right before init() too.
        is_too_early = not job.rank_of and len(ready) < max(len(free), job.needed_size())
        return [] if is_too_early else ready

    def _start_workers(self, slots: list[tuple[str, int]]) -> None:
        if not slots:
            return
        job, old = self._job, list(self._job.workers.values())
        new = [Worker(next(self._numbers), host, slot) for host, slot in slots]
        variables = worker_variables(old + new)
        for rank, worker in enumerate(new, max((each.rank + 1 for each in old), default=0)):
            worker.rank = rank
            job.workers[worker.number] = worker
            job.set_rank(worker.number, rank)
        for host in hosts_of(new):
            own = [each for each in new if each.host == host]
            job.note(f"starting {list_workers(own)} on {host}")
            by_number = {each.number: variables[each] for each in own}
            job.agents.by_host[host].start(self._command, self._environment, by_number, job.windows())
