"""Running `engine run` as a child process, and relaying its output.

The launcher needs a process of its own because it takes over signals and orphans, which a notebook's kernel
or a thread could not allow.
"""

import codecs
import functools
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from engine._threads import start_thread

_PAUSE_SECONDS = 0.05


def run_launcher(
    arguments: list[str], environment: dict[str, str], meanwhile: Callable[[], None] | None = None
) -> tuple[int, str]:
    """Returns the launcher's status, and the last line of its errors. If `meanwhile` raises, the job ends."""
    last_line: deque[str] = deque([""], 1)
    with subprocess.Popen(
        [sys.executable, "-m", "engine", "run", *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # so that it gets Ctrl-C once, from this process
    ) as launcher:
        assert launcher.stdout and launcher.stderr
        relays = []
        try:
            for ends in (
                (launcher.stdout, sys.stdout, deque[str](maxlen=0)),
                (launcher.stderr, sys.stderr, last_line),
            ):
                relays.append(start_thread("engine-relay", functools.partial(_relay, *ends)))
            while meanwhile is not None and launcher.poll() is None:
                meanwhile()
                time.sleep(_PAUSE_SECONDS)
            launcher.wait()
        finally:
            while launcher.poll() is None:  # a second interruption is passed on too, and kills the ranks
                with suppress(KeyboardInterrupt):
                    launcher.send_signal(signal.SIGINT)
                    launcher.wait()
            for relay in relays:
                relay.join()
    return launcher.returncode, last_line[0].strip()


def _relay(source: IO[bytes], target: IO[str] | None, seen: deque[str]) -> None:
    """Copy the lines to one of Python's streams, since a notebook does not show a descriptor's output."""
    with source:  # however this ends, the launcher must not be left waiting for a reader
        for line in codecs.iterdecode(source, "utf-8", "replace"):
            seen.append(line)
            with suppress(Exception):  # the job must not stop for a stream that is closed or broken
                if target is not None:
                    target.write(line)
                    target.flush()
