"""Starting ranks so that none of them, and nothing that they start, outlives the job."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


class Processes:
    """Each rank leads a process group. Orphans become our children, even those that left the group."""

    def __init__(self) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._inherited = set(_children())  # from a shell that exec'd us; not ours to end
        self._ranks: dict[int, subprocess.Popen[bytes]] = {}
        self._guardian = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("_guardian.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    @property
    def running(self) -> list[int]:
        return [rank for rank, process in self._ranks.items() if process.returncode is None]

    def start(
        self, rank: int, command: Sequence[str], environment: Mapping[str, str], reads: bool, *outputs: int
    ) -> None:
        stdin = None if reads else subprocess.DEVNULL
        stdout, stderr = outputs
        process = subprocess.Popen(
            command, env=environment, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
        )
        self._ranks[rank] = process
        self._tell_guardian(f"+{process.pid}")

    def send(self, number: int, only: int | None = None) -> None:
        for rank in self.running:
            if only in (None, rank):
                with suppress(OSError):
                    os.killpg(self._ranks[rank].pid, number)

    def pauses(self) -> Iterator[tuple[int, bool]]:
        """The ranks that have been stopped or continued since the last call, each with whether it stands."""
        ranks = {self._ranks[rank].pid: rank for rank in self.running}
        with suppress(ChildProcessError):
            while changed := os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WCONTINUED | os.WNOHANG):
                if changed.si_pid in ranks:
                    yield ranks[changed.si_pid], changed.si_code != os.CLD_CONTINUED

    def reap(self) -> Iterator[tuple[int, int]]:
        """The ranks that have ended since the last call, each with its status, negative for a signal."""
        ranks = {self._ranks[rank].pid: rank for rank in self.running}
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid not in ranks:
                    os.waitpid(ended.si_pid, 0)
                    continue
                rank = ranks.pop(ended.si_pid)
                self._tell_guardian(f"-{ended.si_pid}")
                with suppress(OSError):  # until the leader is reaped, nobody else can have this id
                    os.killpg(ended.si_pid, signal.SIGKILL)
                yield rank, self._ranks[rank].wait()

    def close(self) -> None:
        self.send(signal.SIGKILL)
        for rank in self.running:
            self._tell_guardian(f"-{self._ranks[rank].pid}")
            self._ranks[rank].wait()
        self._guardian.communicate()
        while orphans := set(_children()) - self._inherited:  # killing one may hand us its children
            for orphan in orphans:
                try:
                    os.kill(orphan, signal.SIGKILL)
                    os.waitpid(orphan, 0)
                except OSError:  # it runs as another user
                    self._inherited.add(orphan)

    def _tell_guardian(self, line: str) -> None:
        assert self._guardian.stdin is not None
        with suppress(BrokenPipeError):
            self._guardian.stdin.write(f"{line}\n".encode())
