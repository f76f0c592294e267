"""Putting the ranks' output on one screen, or in one log, a tagged line at a time."""

import codecs
import os
import re
import select
import time
from pathlib import Path

_LONGEST_LINE = 1 << 20  # characters held back while waiting for the end of a line
_SNAPSHOT_SECONDS = 2.0
_CURSOR_MOVES = re.compile(r"\x1b\[[0-9;?]*[A-HJKfhl]")  # they would reach into other ranks' lines
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Source:
    """One rank's stdout or stderr."""

    def __init__(self, tag: str, target: int, log_file: Path | None = None) -> None:
        self.tag = tag
        self.target = target  # the launcher's descriptor to which it goes
        self.log_file = log_file  # a file that also gets its lines
        self.unfinished = ""  # the text since the last newline that carriage returns have left visible
        self.logged = ""  # the last snapshot of the unfinished line
        self.since = 0.0  # when the snapshot was taken, or the line began
        self.decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")


def _visible(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


class Console:
    """Lines of different ranks never mix.

    An unfinished line is a progress bar or a prompt. On a terminal each has a row of its own below
    the finished lines, and is redrawn there. In a log it gets a snapshot now and then.
    """

    def __init__(self, with_time: bool) -> None:
        self.sources: list[Source] = []
        self._with_time = with_time
        self._terminals = {target for target in (1, 2) if os.isatty(target)}
        self._rows_drawn = 0

    def terminal_size(self, target: int) -> os.terminal_size | None:
        if target not in self._terminals:
            return None
        try:
            columns, lines = os.get_terminal_size(target)
        except OSError:  # it has hung up
            columns = lines = 0
        return os.terminal_size((columns or 80, lines or 24))

    def feed(self, source: Source, data: bytes) -> None:
        """Print the lines that `data` completes. Empty `data` marks the end of the source."""
        if not source.unfinished:
            source.since = time.monotonic()
        text = _CURSOR_MOVES.sub("", source.unfinished + source.decoder.decode(data, final=not data))
        *lines, rest = text.split("\n")
        source.unfinished = _visible(rest) + ("\r" if rest.endswith("\r") else "")
        if _visible(rest) and (not data or len(source.unfinished) > _LONGEST_LINE):
            lines.append(rest)
            source.unfinished = ""
        if lines:
            source.logged, source.since = "", time.monotonic()
        stamp, lines = self.stamp(), list(map(_visible, lines))
        self._print(source.target, "".join(f"{stamp}{source.tag}{line}\n" for line in lines))
        if lines and source.log_file is not None:
            self._append(source, source.log_file, "".join(f"{stamp}{line}\n" for line in lines))

    def say(self, message: str) -> None:
        self._print(2, f"{self.stamp()}engine run: {message}\n")

    def stamp(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M:%S ") if self._with_time else ""

    def tick(self) -> None:
        now = time.monotonic()
        for source in self.sources:
            line = _visible(source.unfinished)
            due = now - source.since >= _SNAPSHOT_SECONDS and source.target not in self._terminals
            if due and line.strip() and line != source.logged:
                source.logged, source.since = line, now
                self._print(source.target, f"{self.stamp()}{source.tag}{line}\n")

    def _append(self, source: Source, path: Path, text: str) -> None:
        """The file is opened each time, since a job may have more ranks than the launcher has descriptors."""
        try:
            with path.open("a", encoding="utf-8", errors="surrogateescape") as file:
                file.write(text)
        except OSError as error:
            source.log_file = None
            self.say(f"cannot write {path} any more: {error.strerror}")

    def _print(self, target: int, finished: str) -> None:
        size = self.terminal_size(target)
        if size is None:
            return write_text(target, finished)
        live = [
            each
            for each in self.sources
            if each.target in self._terminals and _visible(each.unfinished).strip()
        ]
        rows = [each.tag + _visible(each.unfinished) for each in live[: max(size.lines - 1, 1)]]
        rows = [
            row if len(_COLOURS.sub("", row)) <= size.columns else _COLOURS.sub("", row)[: size.columns]
            for row in rows
        ]
        up = f"\x1b[{self._rows_drawn - 1}A" if self._rows_drawn > 1 else ""
        erase = f"\r{up}\x1b[J" if self._rows_drawn else ""
        self._rows_drawn = len(rows)
        # Wrapping is off meanwhile, since wide characters could still make one row into two.
        write_text(target, erase + finished + ("\x1b[?7l" + "\n".join(rows) + "\x1b[?7h" if rows else ""))


def write_text(target: int, text: str) -> None:
    """Write all of the text, unless the reader has gone."""
    data = memoryview(text.encode("utf-8", "surrogateescape"))
    while data:
        try:
            data = data[os.write(target, data) :]
        except BlockingIOError:
            select.select([], [target], [])
        except OSError:  # nobody is reading any more, which is no reason to lose a training run
            return
