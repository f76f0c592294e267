"""The handles that torch.distributed's calls return, and their futures.

As on NCCL's back end, only `wait()` and the use of a future's value make the caller's stream wait for a GPU
operation. Whatever else must take the result does so on a side stream.
"""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from engine.torch._tensors import stream_object
from engine.torch.c10d._dynamo import hide_from_dynamo
from engine.training.adapter import FORKED, CallbackThread, Deadline, EngineError, start_thread

POLL_SECONDS = 0.0005
_Work: Any = dist.Work


@functools.cache
def side_stream(gpu: int) -> Any:
    return torch.cuda.Stream(gpu, priority=-1)


def _is_capturing(gpu: int) -> bool:
    if gpu < 0:
        return False
    with torch.cuda.device(gpu):
        return torch.cuda.is_current_stream_capturing()


@contextmanager
def _on_side_stream(gpu: int) -> Iterator[None]:
    with torch.cuda.device(gpu):  # without this, leaving the stream could create a context on GPU 0
        if torch.cuda.is_current_stream_capturing():  # the wait makes the side stream join the capture
            side_stream(gpu).wait_stream(stream_object(gpu))
        with torch.cuda.stream(side_stream(gpu)):
            yield


@hide_from_dynamo
class Work(_Work):  # type: ignore[misc]
    """The handle of one operation.

    `finish` waits for the operation and completes `tensors`. It runs once, on the first thread that needs it.
    `is_ready` tells whether `finish` would block neither the host nor a stream. `callbacks` completes a
    collective's futures.
    """

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        finish: Callable[[], object] | None = None,
        is_ready: Callable[[], object] = lambda: True,
        callbacks: CallbackThread | None = None,
        gpu: int = -1,
    ) -> None:
        super().__init__()
        self.sender = -1
        self.arguments: Iterable[Any] = ()  # of its call, until it is concluded
        self._tensors = list(tensors)
        self._finish, self._is_ready, self._callbacks = finish, is_ready, callbacks
        self._finishing = threading.Lock() if finish else None
        self._process = os.getpid() if finish else 0
        self._error: Exception | None = None
        self._future: Any = None
        self._gpu = gpu
        self._event: Any = None  # recorded on the stream that has waited for the result
        self._is_done_on_gpu = gpu < 0

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if timeout:
            deadline = Deadline(timeout.total_seconds())
            while not self.is_completed():
                if deadline.has_passed():
                    raise EngineError(f"the operation is still in flight after {timeout.total_seconds():g} s")
                time.sleep(POLL_SECONDS)
        has_ordered = self.conclude()
        if self._error is not None:
            raise self._error
        if self._event is not None and not has_ordered:
            stream_object(self._gpu).wait_event(self._event)
        return True

    def conclude(self) -> bool:
        """Wait on the current stream, and keep any error for `wait`. Return False if already done."""
        if self._finish is None or self._finishing is None:
            return False
        if self._process != os.getpid():  # a thread of the parent may have been concluding it
            self._fail(EngineError(FORKED))
            return False
        with self._finishing:
            if self._finish is None:
                return False
            try:
                with torch.no_grad():
                    self._finish()
            except Exception as error:
                self._error = error
            if self._gpu >= 0:
                self._event = stream_object(self._gpu).record_event()
            self._finish, self.arguments = None, ()
        return True

    def conclude_on_side_stream(self) -> None:
        """Call `conclude` for a thread that has no caller to raise to. Any error is kept for `wait`."""
        try:
            with _on_side_stream(self._gpu) if self._gpu >= 0 else nullcontext():
                self.conclude()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._is_done_on_gpu, self._finish = True, None

    def conclude_if_ready(self) -> bool:
        """Conclude if that would not wait, except in a graph capture. Return whether it is concluded."""
        if self._finish is not None and self._is_ready() and not _is_capturing(self._gpu):
            self.conclude()
            self._is_done_on_gpu = True
        return self._finish is None

    def is_completed(self) -> bool:
        return self.conclude_if_ready() and (self._is_done_on_gpu or self._event.query())

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def _source_rank(self) -> int:
        return self.sender

    source_rank = _source_rank

    def get_future(self) -> Any:
        """On a GPU, a collective's future is complete when this returns, as on NCCL's back end.

        Callbacks then run on the caller's thread, so collectives that they start keep the program's order.
        The host waits until all ranks have made the call, but not for the GPU.
        """
        if self._future is None and self._gpu >= 0 and self._callbacks is not None:
            with _on_side_stream(self._gpu), suppress(Exception):  # the future below reports any error
                self.wait()
                future: Any = torch.futures.Future(devices=[torch.device("cuda", self._gpu)])
                future.set_result(self._tensors)
                self._future = future
        if self._future is None:
            self._future = self._future_of_thread()
        return self._future

    def _future_of_thread(self) -> Any:
        # Chain two futures, because C++ code sees a future fail only if a callback has raised.
        devices: Any = [torch.device("cuda", self._gpu)] if self._gpu >= 0 else []
        trigger: Any = torch.futures.Future(devices=devices)
        future = trigger.then(lambda _: self.result())

        def complete() -> None:
            self.conclude_on_side_stream()
            trigger.set_result(None)

        if self._finish is None or _is_capturing(self._gpu):
            complete()
        elif self._callbacks is None:
            start_thread("engine-future", complete)
        else:
            self._callbacks.run(complete)
        return future


class Finished(Work):
    """The completed work that a blocking call returns. Its caller only calls `wait` on it."""

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return True


def all_of(works: Sequence[Work], callbacks: CallbackThread) -> Work:
    def finish() -> None:
        for work in works:
            work.wait()

    tensors = [tensor for work in works for tensor in work._tensors]
    gpu = max([-1, *(work._gpu for work in works)])
    return Work(tensors, finish, lambda: all(work.is_completed() for work in works), callbacks, gpu)
