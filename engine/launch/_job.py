"""Watching a job's ranks: relaying their output, passing on signals, and ending them together."""

import functools
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from engine._errors import list_ranks
from engine.launch._causes import Cause, Causes, exit_cause, signal_name
from engine.launch._loop import GRACE_SECONDS, STOP_SIGNALS, Loop
from engine.launch._options import OutputOptions
from engine.launch._output import Console, Source
from engine.launch.local._ranks import Window
from engine.net._protocol import Message

REPORT_SECONDS = 3.0  # after a rank fails, the others get this long to notice and report it
_FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT)


class Ranks(Protocol):
    """The processes of a job, on this host or behind agents."""

    @property
    def running(self) -> list[int]: ...
    def send_signal(self, number: int, /) -> None: ...
    def close(self) -> None: ...


class Job:
    """A job that ends with its first failure.

    A process is known by the number under which it was started. That is its rank, except in an elastic job.
    """

    tick_seconds = 0.5

    def __init__(self, size: int, output: OutputOptions) -> None:
        self.loop = Loop()
        self._output = output
        self.console = Console(output.with_time)
        self._digits = len(str(size - 1))
        self.rank_of: dict[int, int] = {}
        self._sources: dict[int, list[Source]] = {}
        self._log_files: set[Path] = set()
        self.causes = Causes()
        self.stopped_at: dict[int, float] = {}  # when a signal stopped each process that is stopped now
        self.next_signal: tuple[float, int] | None = None  # a time, and the signal to send then
        self.is_stopping = False
        for number in (*STOP_SIGNALS, *_FORWARDED_SIGNALS, signal.SIGTSTP):
            self.loop.on_signal(number, self._on_signal)

    def set_rank(self, process: int, rank: int) -> None:
        """From now on, show the process as that rank."""
        self.rank_of[process] = rank
        if process not in self._sources:
            self._sources[process] = [Source("", 1), Source("", 2)]
            self.console.sources += self._sources[process]
        for source, name in zip(self._sources[process], ("stdout", "stderr"), strict=True):
            source.tag, source.log_file = f"[{rank:>{self._digits}}] ", self._log_file(rank, name)

    def note(self, message: str) -> None:
        """Print a message that only --verbose shows."""
        if self._output.is_verbose:
            self.console.say(message)

    def windows(self) -> list[Window]:
        """The terminal sizes for a rank's stdout and stderr, which leave room for the tag."""
        sizes = map(self.console.terminal_size, (1, 2))
        margin = len(f"{self.console.stamp()}[] ") + self._digits
        return [size and (size.lines, max(size.columns - margin, 1)) for size in sizes]

    def output_sink(self, host: str) -> Callable[[bytes], None]:
        """A function that shows what a host's ssh prints, tagged with the host's name."""
        self.console.sources.append(Source(f"[{host}] ", 2))
        return functools.partial(self.console.feed, self.console.sources[-1])

    def watch(self, ranks: Ranks, start: Callable[[], None], on_tick: Callable[[], None]) -> None:
        """Call `start`, and run the event loop until the job is over. `on_tick` follows each iteration."""
        self._ranks = ranks
        start()
        while self.is_running():
            self.loop.run_once(self.tick_seconds)
            self.console.tick()
            on_tick()
            if self.next_signal is not None and self.loop.now >= self.next_signal[0]:
                number = self.next_signal[1]
                if running := sorted(self.rank_of[each] for each in ranks.running):
                    self.console.say(f"sending {signal_name(number)} to {list_ranks(running)}")
                self._stop(number)

    def finish(self) -> int:
        """Print the remaining output and the first failure, and return the job's exit status."""
        self.loop.drain()
        for source in self.console.sources:
            self.console.feed(source, b"")
        if (cause := self.causes.first()) is None:
            return 0
        self.console.say(cause.message)
        return cause.status

    def on_output(self, process: int, target: int, data: bytes, /) -> None:
        self.console.feed(self._sources[process][target - 1], data)

    def on_message(self, process: int, message: Message, /) -> None:
        if message["kind"] == "report" and not self.is_stopping:
            self.causes.add_report(self.rank_of[process], message)

    def on_stop(self, process: int, is_stopped: bool, /) -> None:
        if is_stopped:
            self.stopped_at[process] = self.loop.now
        else:
            self.stopped_at.pop(process, None)

    def on_exit(self, process: int, status: int, /) -> None:
        cause = exit_cause(self.rank_of[process], status)
        self.note(cause.message)
        if status:
            self._fail(cause)

    def on_failure(self, status: int, message: str, /, ranks: Sequence[int] = ()) -> None:
        self._fail(Cause(status, message, tuple(ranks)))

    def stop_soon(self) -> None:
        """Send SIGTERM once the ranks have had time to report, unless a signal is due already."""
        self.next_signal = self.next_signal or (self.loop.now + REPORT_SECONDS, signal.SIGTERM)

    def is_running(self) -> bool:
        return bool(self._ranks.running)

    def fail_if_only_frozen_ranks_remain(self) -> None:
        """Ranks may catch their PeerError and succeed, which would leave a frozen one there for ever."""
        if self.stopped_at and self.next_signal is None:
            running = self._ranks.running
            frozen = [each for each in self.causes.lost() if each in self.stopped_at and each in running]
            if frozen and self.stopped_at.keys() >= set(running):
                self._fail(Cause(1, self.causes.reason_for(frozen[0]), (frozen[0],)))

    def _log_file(self, rank: int, name: str) -> Path | None:
        if self._output.folder is None:
            return None
        path = self._output.folder / f"rank.{rank:0{self._digits}}" / name
        try:
            if path not in self._log_files:
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(b"")
                self._log_files.add(path)
        except OSError as error:
            self.console.say(f"cannot write {path}: {error.strerror}")
            return None
        return path

    def _fail(self, cause: Cause) -> None:
        if not self.is_stopping:  # once the job is stopping, the launcher itself causes the failures
            self.causes.failures.append(cause)
            self.stop_soon()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGTSTP:
            self._ranks.send_signal(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
        elif number in _FORWARDED_SIGNALS:
            self._ranks.send_signal(number)
        else:
            self.causes.failures.append(Cause(128 + number, f"stopped by {signal_name(number)}"))
            self._stop(signal.SIGKILL if self.is_stopping and number == signal.SIGINT else number)

    def _stop(self, number: int) -> None:
        self.is_stopping = True
        self._ranks.send_signal(number)
        self._ranks.send_signal(signal.SIGCONT)  # a stopped rank cannot act on it
        self.next_signal = self.loop.now + GRACE_SECONDS, signal.SIGKILL
