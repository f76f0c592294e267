"""Starting ranks so that none of them, and nothing that they start, outlives the job."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from engine.launch._loop import STOP_SIGNALS
from engine.launch.local._process_tree import ProcessTree
from engine.launch.local._reaper import Reaper

_PR_SET_CHILD_SUBREAPER = 36
_GROUP_SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT)  # these go to the whole process group


class _Rank:
    def __init__(self, leader: subprocess.Popen[bytes]) -> None:
        self.leader = leader
        self.awaited = {leader.pid}  # the leader or, once it has ended, the orphans that we have adopted
        self.stop_signal: int | None = None
        self.signalled: set[int] = set()  # the processes that have had that signal

    def send(self, number: int, tree: ProcessTree, spared: Container[int] = ()) -> list[int]:
        """Send the signal to the rank's programs, and return their ids."""
        found = (each for pid in self.awaited for each in tree.recipients(pid, self.leader.pid, number))
        recipients = [pid for pid in found if pid not in spared]
        _kill(recipients, number)
        return recipients


def _kill(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _own_children() -> set[int]:
    """There are seldom any, and learning that is much faster than listing the host's processes."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    return ProcessTree().children(os.getpid())


class Processes:
    """Each rank leads a session and a process group. Orphans become our children, even those that left both.

    A rank ends with its leader, unless it has been asked to stop. Then the leader may be a wrapper that has
    died of the signal, so its orphans get the signal too, and the rank *lingers* until they have ended.
    """

    def __init__(self) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._inherited = _own_children()  # a shell may have left these to us
        self._ranks: dict[int, _Rank] = {}
        self._reaper = Reaper()

    @property
    def running(self) -> list[int]:
        return list(self._ranks)

    @property
    def lingering(self) -> set[int]:
        return {number for number, rank in self._ranks.items() if rank.leader.returncode is not None}

    def start(
        self,
        rank: int,
        command: Sequence[str],
        environment: Mapping[str, str],
        cpus: Collection[int],
        has_stdin: bool,
        *outputs: int,
    ) -> None:
        stdin = None if has_stdin else subprocess.DEVNULL
        stdout, stderr = outputs
        leader = self._reaper.start(command, cpus, env=environment, stdin=stdin, stdout=stdout, stderr=stderr)
        self._ranks[rank] = _Rank(leader)

    def send_signal(self, number: int, only: int | None = None) -> None:
        ranks = [rank for each, rank in self._ranks.items() if only in (None, each)]
        if number in _GROUP_SIGNALS:
            for rank in ranks:
                _kill([-rank.leader.pid, *rank.awaited - {rank.leader.pid}], number)
                if number == signal.SIGKILL:
                    rank.stop_signal = None
            return
        tree = ProcessTree()
        for rank in ranks:
            recipients = rank.send(number, tree)
            if number in STOP_SIGNALS:
                rank.stop_signal, rank.signalled = number, set(recipients)

    def stop_changes(self) -> Iterator[tuple[int, bool]]:
        """Yields (rank, is_stopped) for each rank that was stopped or continued since the last call."""
        ranks = {rank.leader.pid: number for number, rank in self._ranks.items()}
        with suppress(ChildProcessError):
            while changed := os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WCONTINUED | os.WNOHANG):
                if changed.si_pid in ranks:
                    yield ranks[changed.si_pid], changed.si_code != os.CLD_CONTINUED

    def reap(self) -> Iterator[tuple[int, int]]:
        """The ranks that have ended since the last call, each with its status, negative for a signal."""
        affected = self._reap_children()
        if stopping := [rank for rank in affected.values() if rank.stop_signal is not None]:
            tree = ProcessTree()
            for rank in stopping:
                assert rank.stop_signal is not None
                rank.awaited = tree.children(os.getpid(), rank.leader.pid)
                rank.signalled.update(rank.send(rank.stop_signal, tree, rank.signalled))
        for number, rank in affected.items():
            if not rank.awaited:
                del self._ranks[number]
                self._reaper.release(rank.leader.pid)
                yield number, rank.leader.returncode

    def close(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._reaper.close()
        for rank in self._ranks.values():
            rank.leader.wait()
        self._ranks.clear()
        # Killing an orphan makes us the parent of its children, so repeat until there are none.
        while orphans := _own_children() - self._inherited:
            for orphan in orphans:
                try:
                    os.kill(orphan, signal.SIGKILL)
                    os.waitpid(orphan, 0)
                except OSError:  # it runs as another user
                    self._inherited.add(orphan)

    def _reap_children(self) -> dict[int, _Rank]:
        """Returns the ranks that have lost an awaited process, in that order."""
        owners = {pid: number for number, rank in self._ranks.items() for pid in rank.awaited}
        affected = {}
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if (number := owners.pop(ended.si_pid, None)) is not None:
                    affected[number] = rank = self._ranks[number]
                    rank.awaited.remove(ended.si_pid)
                    if rank.stop_signal is None:  # until this one is reaped, nobody else can have the id
                        _kill([-rank.leader.pid], signal.SIGKILL)
                    if ended.si_pid == rank.leader.pid:
                        rank.leader.wait()
                        continue
                os.waitpid(ended.si_pid, 0)
        return affected
