"""The ranks of this host: starting them, and reporting what they do."""

import fcntl
import functools
import os
import pty
import signal
import struct
import termios
import tty
from collections.abc import Mapping, Sequence
from typing import Protocol

from engine._cores import usable_cores
from engine._settings import CHANNEL_VARIABLE, SECRET_VARIABLE
from engine.launch._loop import GRACE_SECONDS, Loop
from engine.launch.local._binding import BIND_VARIABLE, cpus_of_ranks
from engine.launch.local._processes import Processes
from engine.net._control_channel import LauncherEnd
from engine.net._protocol import Message

Window = Sequence[int] | None  # the lines and columns of a terminal


class RankEvents(Protocol):
    """What the ranks do. A process is known by the number under which it was started."""

    def on_output(self, process: int, target: int, data: bytes, /) -> None: ...
    def on_message(self, process: int, message: Message, /) -> None: ...
    def on_stop(self, process: int, is_stopped: bool, /) -> None: ...
    def on_exit(self, process: int, status: int, /) -> None: ...
    def on_failure(self, status: int, message: str, /, ranks: Sequence[int] = ()) -> None: ...


class LocalRanks:
    def __init__(self, loop: Loop, events: RankEvents) -> None:
        self._loop = loop
        self._events = events
        self._channels: dict[int, LauncherEnd] = {}
        loop.on_signal(signal.SIGCHLD, self._reap)
        self._processes = Processes()

    @property
    def running(self) -> list[int]:
        return self._processes.running

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        rank_variables: Mapping[int, Mapping[str, str]],
        windows: Sequence[Window],
        stdin_rank: int | None,
    ) -> None:
        """`windows` has the terminal sizes for stdout and stderr. Only `stdin_rank` gets our input."""
        # By default, each rank would start a compute thread for every core.
        allowed = os.sched_getaffinity(0)
        threads = max(1, usable_cores(allowed) // (len(self.running) + len(rank_variables)))
        environment = {"OMP_NUM_THREADS": str(threads), **environment}
        cpus: dict[int, list[int]] = {}
        if environment.pop(BIND_VARIABLE, None):
            cpus = dict(zip(sorted(rank_variables), cpus_of_ranks(allowed, len(rank_variables)), strict=True))
        for rank, own in rank_variables.items():
            self._channels[rank] = channel = LauncherEnd(environment[SECRET_VARIABLE].encode())
            self._loop.on_readable(channel.socket.fileno(), functools.partial(self._read_channel, rank))
            variables = {**environment, **own, CHANNEL_VARIABLE: channel.name}
            ends = [self._open_output(rank, target, window) for target, window in enumerate(windows, 1)]
            try:
                self._processes.start(rank, command, variables, cpus.get(rank, ()), rank == stdin_rank, *ends)
            except OSError as error:
                status = 127 if isinstance(error, FileNotFoundError) else 126
                return self._events.on_failure(status, f"cannot start {command[0]!r}: {error.strerror}")
            finally:
                for end in ends:
                    os.close(end)

    def send_signal(self, number: int, only: int | None = None) -> None:
        self._processes.send_signal(number, only)

    def send_message(self, rank: int, message: Message) -> None:
        if rank in self._channels:
            self._channels[rank].send(message)

    def close(self) -> None:
        self._processes.close()
        for rank in list(self._channels):
            self._close_channel(rank)

    def _read_channel(self, rank: int) -> None:
        for message in self._channels[rank].receive():
            self._events.on_message(rank, message)

    def _close_channel(self, rank: int) -> None:
        self._read_channel(rank)
        channel = self._channels.pop(rank)
        self._loop.forget(channel.socket.fileno())
        channel.close()

    def _open_output(self, rank: int, target: int, window: Window) -> int:
        """Returns the rank's end of a pipe, or of a terminal if the user has one, so progress bars work."""
        if window is None:
            ours, theirs = os.pipe()
        else:
            ours, theirs = pty.openpty()
            tty.setraw(theirs)
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *window, 0, 0))
        self._loop.on_data(ours, functools.partial(self._events.on_output, rank, target))
        return theirs

    def _reap(self, _: int) -> None:
        lingering = self._processes.lingering
        # Of ranks that are found dead together, one that was killed is the likelier cause.
        for rank, status in sorted(self._processes.reap(), key=lambda ended: ended[1] >= 0):
            self._close_channel(rank)
            self._events.on_exit(rank, status)
        for rank in self._processes.lingering - lingering:  # the signal may not have been the launcher's
            self._loop.after(GRACE_SECONDS, functools.partial(self.send_signal, signal.SIGKILL, rank))
        for rank, is_stopped in self._processes.stop_changes():
            self._events.on_stop(rank, is_stopped)
