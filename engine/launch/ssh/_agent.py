"""The program that the launcher runs on each host of a job that has several hosts, or that is elastic.

Requests arrive on the standard input, so neither the secret nor the command is on a command line, and no
shell touches them. The end of that input means that the launcher has gone, and the agent then kills its
ranks.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from engine import _python_path
from engine._errors import RESOURCE_ERRORS
from engine.launch import _store_port
from engine.launch._causes import shortage
from engine.launch._loop import STOP_SIGNALS, Loop
from engine.launch.local._ranks import LocalRanks, Window
from engine.launch.ssh._frames import FrameReader, write_frame
from engine.net import _torch_variables
from engine.net._protocol import Message

if TYPE_CHECKING:
    from engine.net._probing import Prober


class _Agent:
    def __init__(self) -> None:
        self._loop = Loop()
        self._is_over = False
        self._prober: Prober | None = None
        self._ranks = LocalRanks(self._loop, self)
        self._handlers: dict[str, Callable[..., None]] = {
            "ping": lambda: _reply(None),
            "listen": self._listen,
            "probe": self._probe,
            "stop_listening": self._stop_listening,
            "reserve_port": lambda: _reply(_store_port.reserve()),
            "start": self._start,
            "signal": self._ranks.send_signal,
            "message": self._ranks.send_message,
        }
        self._reader = FrameReader(lambda kind, *rest: self._handlers[kind](*rest), self._on_unknown_input)
        self._loop.on_data(os.dup(0), self._on_input)
        for number in STOP_SIGNALS:
            self._loop.on_signal(number, self._ranks.send_signal)

    def run(self) -> None:
        with closing(self._ranks):
            try:
                while not self._is_over:
                    self._loop.run_once(None)
            except RESOURCE_ERRORS as error:
                self.on_failure(1, shortage(error))
        self._loop.drain()

    def on_output(self, process: int, target: int, data: bytes) -> None:
        write_frame(1, "output", process, target, data.decode("latin-1"))

    def on_message(self, process: int, message: Message) -> None:
        write_frame(1, "message", process, message)

    def on_stop(self, process: int, is_stopped: bool) -> None:
        write_frame(1, "stop", process, is_stopped)

    def on_exit(self, process: int, status: int) -> None:
        write_frame(1, "exit", process, status)

    def on_failure(self, status: int, message: str, ranks: Sequence[int] = ()) -> None:
        write_frame(1, "failure", status, message)
        self._is_over = True

    def _on_input(self, data: bytes) -> None:
        self._is_over = self._is_over or not data
        self._reader.feed(data)

    def _on_unknown_input(self, _: bytes) -> None:
        os.write(2, b"this host has another version of the engine\n")
        self._is_over = True

    def _listen(self, secret: str, host: str, allowed: Sequence[str], prefers_ipv6: bool) -> None:
        from engine.net._probing import Prober  # it imports asyncio, which a job on one host does not need

        self._stop_listening()
        self._prober = Prober(secret.encode(), host, allowed, prefers_ipv6)
        _reply(self._prober.endpoints)

    def _probe(self, targets: Sequence[Sequence[Any]]) -> None:
        assert self._prober is not None
        _reply(self._prober.probe(targets))

    def _stop_listening(self) -> None:
        if self._prober is not None:
            self._prober.close()
            self._prober = None

    def _start(
        self,
        folder: str,
        command: list[str],
        environment: dict[str, str],
        rank_variables: dict[str, dict[str, str]],
        windows: list[Window],
    ) -> None:
        with suppress(OSError):  # if this host lacks the folder, a command with a full path still works
            os.chdir(folder)
        own = {key: value for key, value in os.environ.items() if not key.startswith(("ENGINE_", "HOROVOD_"))}
        environment = _torch_variables.without_inherited(own) | environment | {"PWD": os.getcwd()}
        if "PYTHONPATH" in own:  # a cluster manager may have put the program's files there
            folders = [*_python_path.folders(environment), *_python_path.folders(own)]
            environment["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(folders))
        by_process = {int(key): own for key, own in rank_variables.items()}  # JSON's keys are text
        self._ranks.start(command, environment, by_process, windows, None)


def _reply(value: object) -> None:
    write_frame(1, "reply", value)


if __name__ == "__main__":
    _Agent().run()
