"""The handles that torch.distributed's calls return, and their futures."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from engine._errors import EngineError
from engine._threads import start_thread
from engine.core import _handles

_POLL_SECONDS = 0.0005
_Work: Any = dist.Work


class Work(_Work):  # type: ignore[misc]
    """`finish` waits for the operation and completes `tensors`. It runs once, on the first thread to ask."""

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        finish: Callable[[], object] | None = None,
        is_ready: Callable[[], object] = lambda: True,
        finisher: "Finisher | None" = None,
    ) -> None:
        super().__init__()
        self.sender = -1
        self._tensors = list(tensors)
        self._finish, self._is_ready, self._finisher = finish, is_ready, finisher
        self._finishing = threading.Semaphore() if finish else None  # a wait on a Lock would hide a deadlock
        self._error: Exception | None = None
        self._event: Any = None  # on a GPU: after what the first thread's stream has done for it
        self._future: Any = None

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise EngineError(f"the operation is still in flight after {timeout.total_seconds():g} s")
                time.sleep(_POLL_SECONDS)
        self.conclude()
        if self._error is not None:
            raise self._error
        if self._event is not None:
            torch.cuda.current_stream(self._tensors[0].device).wait_event(self._event)
        return True

    def conclude(self) -> None:
        """Wait, and keep any error for `wait`."""
        if self._finish is None or self._finishing is None:
            return
        with self._finishing:
            if self._finish is None:
                return
            try:
                with torch.no_grad():
                    self._finish()
            except Exception as error:
                self._error = error
            if self._tensors and self._tensors[0].is_cuda:
                self._event = torch.cuda.current_stream(self._tensors[0].device).record_event()
            self._finish = None

    def is_completed(self) -> bool:
        if self._finish is not None and self._is_ready():
            self.conclude()
        return self._finish is None

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def synchronize(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        return self.sender

    source_rank = _source_rank

    def get_future(self) -> Any:
        if self._future is None:
            # Only an exception in a callback makes a future fail in a way that C++ code sees.
            gpus: Any = list({tensor.device for tensor in self._tensors if tensor.is_cuda})
            trigger: Any = torch.futures.Future(devices=gpus)
            self._future = trigger.then(lambda _: self.result())

            def complete() -> None:
                self.conclude()
                trigger.set_result(None)

            if self._finish is None:
                complete()
            elif self._finisher is None:
                start_thread("engine-future", complete)
            else:
                self._finisher.run(complete)
        return self._future


def is_over(handle: int) -> bool:
    return _handles.poll(handle) is not False


class Finisher:
    """The thread that completes a group's futures, in order, and so runs their callbacks."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def run(self, task: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:  # a callback may be about to wait for it
            return task()
        with self._starting:
            self._thread = self._thread or start_thread("engine-futures", self._serve)
        self._tasks.put(task)

    def stop(self) -> None:
        """Once no operation is in flight. A thread inside PyTorch would abort the process at exit."""
        self._tasks.put(None)
        if self._thread is not None:
            with suppress(RuntimeError):  # a callback has called this
                self._thread.join()

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()
            del task
