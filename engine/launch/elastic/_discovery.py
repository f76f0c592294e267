"""Running the user's host discovery script again and again, without ever waiting for it."""

import os
import subprocess
import tempfile
from contextlib import ExitStack

from engine.launch._causes import signal_name
from engine.launch._hosts import Hosts, parse_discovered
from engine.launch.local._reaper import Reaper
from engine.launch.local._reaper_process import in_sessions, kill_sessions

_PAUSE_SECONDS = 1.0
_MAX_OUTPUT_BYTES = 1 << 20
_STDERR_BYTES = 500


def _status(process: subprocess.Popen[bytes]) -> int | None:
    """Like `poll`, but it does not reap the process, so that no other session can get its id."""
    ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


class Discovery:
    """Whatever a run of the script leaves in the background may go on until the job ends."""

    def __init__(self, script: str, default_slots: int, timeout: float) -> None:
        """`script` is a file, or else a command for the shell."""
        self._script, self._default_slots, self._timeout = script, default_slots, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._earlier: list[subprocess.Popen[bytes]] = []  # runs whose sessions are not yet empty
        self._reaper = Reaper()
        self._files = ExitStack()
        self._due = 0.0  # the time of the next run or, during a run, its deadline

    def poll(self, now: float) -> Hosts | None:
        """Returns the hosts if a run has just ended, and raises ValueError if it has failed."""
        try:
            if self._process is None:
                if now >= self._due:
                    self._start(now)
                return None
            if (status := _status(self._process)) is None and now < self._due:
                return None
            hosts = self._result(status)
        except (OSError, ValueError) as error:
            self._schedule_next(now)
            why = f"it cannot be run: {error.strerror}" if isinstance(error, OSError) else error
            raise ValueError(f"the host discovery script {self._script} failed: {why}") from None
        self._schedule_next(now)
        return hosts

    def close(self) -> None:
        self._end_run()
        kill_sessions({each.pid for each in self._earlier})
        self._reaper.close()
        for process in self._earlier:
            process.wait()

    def _start(self, now: float) -> None:
        # Unlike pipes, files need no reading meanwhile, and a child of the script cannot hold them up.
        self._output = self._files.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
        self._errors = self._files.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
        is_file = os.path.isfile(self._script)
        self._process = self._reaper.start(
            ['"$0"', os.path.abspath(self._script)] if is_file else self._script,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._errors,
        )
        self._due = now + self._timeout

    def _schedule_next(self, now: float) -> None:
        self._end_run()
        found = in_sessions({each.pid for each in self._earlier})
        in_use = {session for pid, session in found.items() if pid != session}
        for process in [each for each in self._earlier if each.pid not in in_use]:
            self._earlier.remove(process)
            self._reaper.release(process.pid)
            process.wait()
        self._due = now + _PAUSE_SECONDS

    def _end_run(self) -> None:
        if self._process is not None:
            if _status(self._process) is None:
                kill_sessions({self._process.pid})
            self._earlier.append(self._process)
        self._process = None
        self._files.close()

    def _result(self, status: int | None) -> Hosts:
        if status is None:
            raise ValueError(f"it did not end within {self._timeout:g} s (--start-timeout)")
        if status:
            how = f"exited with status {status}" if status > 0 else f"was killed by {signal_name(-status)}"
            stderr = os.pread(self._errors, _MAX_OUTPUT_BYTES, 0)[-_STDERR_BYTES:].decode(errors="replace")
            raise ValueError(f"it {how}: {' '.join(stderr.split())}".removesuffix(": "))
        data = os.pread(self._output, _MAX_OUTPUT_BYTES + 1, 0)
        if len(data) > _MAX_OUTPUT_BYTES:
            raise ValueError("it printed more than 1 MiB")
        return parse_discovered(data, self._default_slots)
