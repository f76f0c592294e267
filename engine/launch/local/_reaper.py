"""Starting commands under the watch of the reaper process."""

import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from engine.launch.local import _reaper_process


class Reaper:
    """Starts the reaper process, and tells it which sessions to kill if the launcher dies."""

    def __init__(self) -> None:
        self._keys: dict[int, int] = {}  # maps a session to its key
        self._counter = itertools.count()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", _reaper_process.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def start(
        self, command: str | Sequence[str], cpus: Collection[int] = (), **options: Any
    ) -> "subprocess.Popen[bytes]":
        """Start a command in a session of its own, bound to `cpus` if there are any.

        The options are those of `Popen`.
        """
        key = next(self._counter)

        def prepare() -> None:
            self._send(f"{key} {os.getpid()}")
            if cpus:
                os.sched_setaffinity(0, cpus)

        try:
            process = subprocess.Popen(command, start_new_session=True, preexec_fn=prepare, **options)
        except OSError:
            self._send(str(key))
            raise
        self._keys[process.pid] = key
        return process

    def release(self, session: int) -> None:
        self._send(str(self._keys.pop(session)))

    def close(self) -> None:
        """End the reaper, which first kills the sessions that have not been released."""
        self._socket.close()
        self._process.wait()

    def _send(self, line: str) -> None:
        with suppress(ConnectionError):  # the job can go on without the reaper
            self._socket.sendall(f"{line}\n".encode(), socket.MSG_NOSIGNAL)
