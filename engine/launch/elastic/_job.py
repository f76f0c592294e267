"""What the launcher knows of an elastic job, and how its workers' messages and exits change that."""

import math
import signal

from engine._settings import MAX_RANKS
from engine.launch._causes import Cause, exit_cause
from engine.launch._job import Job
from engine.launch._options import ElasticOptions, OutputOptions, SshOptions
from engine.launch.elastic._agents import ElasticAgents
from engine.launch.elastic._slots import Slots, Worker
from engine.launch.ssh._agents import SSH_FAILED, lost_connection
from engine.launch.ssh._connection import Failure
from engine.net._membership import NO_STATE
from engine.net._protocol import Message


class ElasticJob(Job):
    """The state that the driver, the rendezvous and the shutdown share. It survives a worker's failure."""

    tick_seconds = 0.1

    def __init__(self, options: ElasticOptions, ssh: SshOptions, output: OutputOptions, secret: str) -> None:
        is_bounded = options.max_size < MAX_RANKS
        size = options.max_size if is_bounded else max(options.start_size, sum(options.hosts.values()))
        super().__init__(size, output)
        self.options = options
        self.agents = ElasticAgents(self, ssh, secret, self._on_host_lost)
        self.slots = Slots(options.cooldown)
        self.slots.offered = options.hosts
        self.workers: dict[int, Worker] = {}  # the live ones, by number
        self.generation = 0
        self.has_news = False  # something has happened that the driver should act on at once
        self.has_reported_error = False  # true once a member of this generation has reported one
        self.has_discovered = not options.script
        self.has_state = False  # once true, the job cannot go on without a worker that holds the state
        self.is_finishing = False  # a rank has succeeded, so no more are started
        self.abort_reason: str | None = None
        self.saver: Worker | None = None  # the worker that has been told to save the last commit
        self.killed_at: dict[Worker, float] = {}  # for workers whose exit status no longer matters
        self.printed: set[str] = set()  # notices that need not be repeated in this generation

    def on_message(self, process: int, message: Message, /) -> None:
        if (worker := self.workers.get(process)) is None:
            return
        self.has_news = True
        kind = message["kind"]
        if kind == "join":
            worker.is_waiting, worker.is_at_fault = True, False
            worker.commits = message["commits"] if worker.is_member else NO_STATE
            self.note(f"rank {worker.rank} waits at the rendezvous")
        elif kind == "synced":
            worker.commits, worker.is_at_fault, self.has_state = message["commits"], False, True
        elif kind == "pause":
            worker.has_paused = True
        elif kind == "fault":
            worker.is_at_fault = True
        elif kind == "exit":
            worker.is_leaving = True
        elif worker.is_member:
            self.has_reported_error = True
            super().on_message(process, message)

    def on_exit(self, process: int, status: int, /) -> None:
        if (worker := self.workers.pop(process, None)) is None or self.is_stopping:
            return
        self.has_news = True
        if worker is self.saver:  # the others need no more time than after any failure
            self.next_signal = None
            self.stop_soon()
        cause = exit_cause(worker.rank, status)
        if worker in self.killed_at:
            del self.killed_at[worker]
        elif status or (self.generation and not worker.was_member and not self.is_finishing):
            self._blacklist(worker.host, worker.slot, [worker], cause)
        else:
            self.note(cause.message)
            self.is_finishing |= worker.was_member or not self.generation
        if status and worker.is_at_fault and worker.is_member:
            self.abort("the ranks disagree or have stalled, which a reset cannot mend")

    def is_running(self) -> bool:
        return bool(self.agents.running) or not (self.is_stopping or self.abort_reason or self.is_finishing)

    def finish(self) -> int:
        if self.abort_reason is not None:
            if self.causes.failures:
                self.console.say(self.abort_reason)
            self.causes.failures.append(Cause(1, self.abort_reason))
        return super().finish()

    def needed_size(self) -> int:
        is_start = not self.generation and not self.causes.failures
        return self.options.start_size if is_start else self.options.min_size

    def send(self, worker: Worker, message: Message) -> None:
        """Any message but an update answers the worker's request to join."""
        worker.is_waiting &= message["kind"] == "update"
        self.agents.by_host[worker.host].request("message", worker.number, message)

    def dismiss(self, worker: Worker, message: Message) -> None:
        """Send a message that makes the worker exit by itself, however long it takes."""
        self.send(worker, message)
        self._retire(worker, math.inf)

    def kill(self, worker: Worker) -> None:
        if worker not in self.killed_at:
            self.agents.by_host[worker.host].request("signal", signal.SIGKILL, worker.number)
            self._retire(worker, self.loop.now)

    def evict(self, worker: Worker, reason: str) -> None:
        """Kill a worker, and count that as a failure of its slot."""
        cause = Cause(1, f"{reason}, and was killed", (worker.rank,))
        self._blacklist(worker.host, worker.slot, [worker], cause)
        self.kill(worker)

    def abort(self, reason: str) -> None:
        if self.abort_reason is None:
            self.abort_reason, self.has_news = reason, True
            self.stop_soon()

    def say_once(self, notice: str) -> None:
        if notice not in self.printed:
            self.printed.add(notice)
            self.console.say(notice)

    def _retire(self, worker: Worker, killed_at: float) -> None:
        worker.is_leaving, worker.is_member, worker.is_at_fault = True, False, False
        worker.is_waiting, worker.commits = False, NO_STATE
        self.killed_at[worker] = killed_at

    def _on_host_lost(self, host: str, processes: list[int], failure: Failure | None) -> None:
        workers = [self.workers.pop(each) for each in processes if each in self.workers]
        ranks = sorted(each.rank for each in workers)
        status, message = failure or (SSH_FAILED, lost_connection(host, ranks))
        if not self.is_stopping:
            self._blacklist(host, None, workers, Cause(status, message, tuple(ranks)))

    def _blacklist(self, host: str, slot: int | None, workers: list[Worker], cause: Cause) -> None:
        """Take a slot or a host out. The failure is the job's own until the next generation is formed."""
        if not self.generation or any(each.is_member for each in workers):
            self.causes.failures.append(cause)
        seconds = self.slots.blacklist(host, slot, self.loop.now)
        what = host if slot is None else f"its slot on {host}"
        if self.abort_reason is None and not any(each.is_at_fault for each in workers):
            how_long = "" if seconds == math.inf else f" for {seconds:g} s"
            self.console.say(f"{cause.message}; {what} stays out{how_long}")
