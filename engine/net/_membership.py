"""A worker's side of an elastic job.

The job goes through *generations*, each with its own ranks. Before each one, the workers join a rendezvous at
the launcher: they report how new their last commit is, and wait to be assigned their ranks. The worker with
the newest commit becomes rank 0.
"""

import os
import select
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from engine._errors import EngineError
from engine._settings import CHANNEL_VARIABLE
from engine.net._control_channel import RankEnd, as_report
from engine.net._protocol import Message

ELASTIC_VARIABLE = "HOROVOD_ELASTIC"
NO_STATE = -1  # the number of commits of a worker that does not hold the state yet


class JobIsOver(EngineError):
    """The elastic job is being stopped, or cannot go on. The engine is no longer running.

    `should_save` is true on at most one process of the job: one that holds the newest commit.
    """

    __module__ = "engine.elastic"

    def __init__(self, message: str, should_save: bool = False) -> None:
        super().__init__(message)
        self.should_save = should_save


def is_elastic(environ: Mapping[str, str]) -> bool:
    return environ.get(ELASTIC_VARIABLE) == "1" and CHANNEL_VARIABLE in environ


class Member:
    def __init__(self) -> None:
        self.commits = NO_STATE
        self.generation = 0
        self.init_timeout = 0.0  # how long the ranks of this generation wait for each other in init()
        self._launcher_timeout: float | None = None  # a new worker waits without a limit
        try:
            self._channel = RankEnd(os.environ)
        except OSError as error:
            raise EngineError(
                f"this process cannot reach `engine run` ({error.strerror}); the ranks of an elastic job "
                "must be in the network namespace in which they were started"
            ) from None

    def notify(self, kind: str, **fields: Any) -> None:
        self._send({"kind": kind, **fields})

    def report(self, error: BaseException | None) -> None:
        self._send(as_report(error))

    def count_commit(self) -> None:
        self.commits += self.commits != NO_STATE

    def mark_synced(self, commits: int) -> None:
        """Record that this process now has the job's state, as of that commit."""
        self.commits = max(commits, 0)
        self.notify("synced", commits=self.commits)

    def updates(self) -> list[bool]:
        """For each change of hosts that was announced since the last call, whether it adds ranks."""
        return [each["adds"] for each in self._channel.receive() if each["kind"] == "update"]

    def join(self) -> None:
        """Wait to be assigned a rank, and set HOROVOD_RANK and the like. Exits if the slot is withdrawn."""
        try:
            self._channel.send({"kind": "join", "commits": self.commits})
        except OSError as error:
            raise JobIsOver(f"`engine run` does not answer: {error}") from None
        reply = self._wait_for_reply()
        if reply["kind"] == "dismiss":
            raise SystemExit(0)
        if reply["kind"] == "over":
            raise JobIsOver(f"the elastic job cannot go on: {reply['reason']}", reply["should_save"])
        self.generation, self.init_timeout = reply["generation"], reply["init_timeout"]
        self._launcher_timeout = reply["launcher_timeout"]
        for name, value in reply["variables"].items():
            if os.environ.get(name) != value:
                os.environ[name] = value

    def _wait_for_reply(self) -> Message:
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        seconds = 0  # counting polls leaves out the time for which the job was suspended
        while self._launcher_timeout is None or seconds < self._launcher_timeout:
            seconds += not poller.poll(1000)
            for message in self._channel.receive():
                if message["kind"] != "update":
                    return message
        raise JobIsOver(f"`engine run` has not answered for {seconds} s, so this host is cut off from it")

    def _send(self, message: Message) -> None:
        with suppress(OSError):  # the next join() will notice that the launcher is gone
            self._channel.send(message)
