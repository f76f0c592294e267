"""Running one rank of a function as a child of a cluster manager's task, and relaying its output."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from engine.launch._causes import exit_cause
from engine.launch.function import _task_server
from engine.launch.function._task import RANK_ARGUMENTS
from engine.launch.local._reaper import Reaper

_RELAY_SECONDS = 0.5
_MOST_BYTES = 1 << 22  # of output in one notice


class Progress(NamedTuple):
    """A notice from a rank's task. The first has no lines, and the last has the rank's exit status."""

    rank: int
    lines: tuple[list[str], list[str]]  # of its stdout and stderr
    status: int | None = None

    @property
    def cause(self) -> str:
        return exit_cause(self.rank, self.status or 0).message


def run_rank(rank: int, variables: Mapping[str, str], python: str | None) -> None:
    """The rank is killed, with all that it has started, if this process ends first."""
    environment, location = os.environ | variables, variables[_task_server.VARIABLE]
    _task_server.send_notice(location, Progress(rank, ([], [])), environment)
    with ExitStack() as undo:
        reaper = undo.enter_context(closing(Reaper()))
        # A file needs no reader, so a rank never waits for the network to take its output.
        files = [undo.enter_context(tempfile.TemporaryFile()).fileno() for _ in range(2)]
        command = [python or sys.executable, *RANK_ARGUMENTS]
        process = reaper.start(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=files[0], stderr=files[1]
        )
        offsets = [0, 0]
        while True:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_RELAY_SECONDS)
            status, lines, has_more = process.returncode, [], False
            for index, file in enumerate(files):
                data = os.pread(file, _MOST_BYTES, offsets[index])
                has_more |= len(data) == _MOST_BYTES
                if status is None and len(data) < _MOST_BYTES:
                    data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
                offsets[index] += len(data)
                lines.append(data.decode(errors="replace").splitlines())
            progress = Progress(rank, (lines[0], lines[1]), None if has_more else status)
            if any(lines) or progress.status is not None:
                _task_server.send_notice(location, progress, environment)
            if progress.status is not None:
                return
