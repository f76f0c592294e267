"""Running a function as the tasks of one barrier stage."""

import functools
import math
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import IO, Any, TypeVar

from engine.launch import _external
from engine.spark._library import pyspark
from engine.spark._task import run_task

T = TypeVar("T")
_START_SECONDS = 600
_GRACE_SECONDS = 3.0  # for the other ranks to end and say why, after one has failed
_POLL_SECONDS = 0.05


def run(
    fn: Callable[..., T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] = {},
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, object] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
) -> list[T]:
    """Call `fn(*args, **kwargs)` on `num_proc` of Spark's task slots, and return the results in rank order.

    A rank's exception is raised here, with its traceback. docs/clusters.md describes the arguments.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if num_proc is not None and (not isinstance(num_proc, int) or num_proc < 1):
        raise ValueError(f"num_proc must be a whole number from 1, not {num_proc!r}")
    if use_mpi or extra_mpi_args:
        _external.warn("use_mpi and extra_mpi_args have no effect: Spark starts the ranks, which use Gloo")
    given = _external.settings_with(env)
    default_timeout = given.pop("HOROVOD_SPARK_START_TIMEOUT", _START_SECONDS)
    timeout = float(default_timeout if start_timeout is None else start_timeout)
    interfaces = _external.interface_list(nics)
    shared = _external.job_variables("engine.spark", timeout, interfaces, {"PYTHONUNBUFFERED": "1"} | given)
    context = pyspark.SparkContext.getOrCreate()
    size = num_proc or context.defaultParallelism
    streams = stdout or sys.stdout, stderr or sys.stderr
    if verbose > 1 or (verbose and num_proc is None):
        print(f"engine.spark: starting {size} ranks", file=streams[1])
    task = _external.make_task(fn, args, kwargs, is_elastic=False)
    with closing(_external.TaskServer(task, interfaces, shared)) as server:
        shared[_external.TASK_SERVER_VARIABLE] = server.location
        python = executable and os.fspath(executable)
        with closing(_Stage(context, size, functools.partial(run_task, shared, python))) as stage:
            cause = _watch(stage, server, timeout, streams, prefix_output_with_timestamp)
    return _external.conclude(server, bool(cause), f"engine run: {cause}")


class _Stage:
    """The barrier stage. A thread waits for it, so that the caller can relay output and be interrupted."""

    def __init__(self, context: Any, size: int, task: Callable[..., Any]) -> None:
        self.size = size
        self.error: Exception | None = None
        self._context, self._group = context, f"engine-{secrets.token_hex(8)}"

        def collect() -> None:
            context.setJobGroup(self._group, "engine.spark.run", interruptOnCancel=True)
            try:
                context.parallelize(range(size), size).barrier().mapPartitions(task).collect()
            except Exception as error:
                self.error = error

        self.thread = pyspark.InheritableThread(collect, daemon=True)
        self.thread.start()

    def close(self) -> None:
        if self.thread.is_alive():
            self._context.cancelJobGroup(self._group)
            self.thread.join(_GRACE_SECONDS)


def _watch(
    stage: _Stage, server: _external.TaskServer, timeout: float, streams: tuple[IO[str], ...], with_time: bool
) -> str | None:
    """Relay the ranks' output until the job ends. Return how the first of them has failed, if any has."""
    started: set[int] = set()
    start_by, end_by, cause = time.monotonic() + timeout, math.inf, None
    while True:
        stage.thread.join(_POLL_SECONDS)
        has_ended = not stage.thread.is_alive()
        for progress in server.take_notices():
            started.add(progress.rank)
            stamp = time.strftime("%Y-%m-%d %H:%M:%S ") if with_time else ""
            tag = f"{stamp}[{progress.rank:>{len(str(stage.size - 1))}}] "
            for stream, lines in zip(streams, progress.lines, strict=True):
                print(*(f"{tag}{line}\n" for line in lines), sep="", end="", file=stream, flush=True)
            if progress.status and cause is None:
                cause, end_by = progress.cause, time.monotonic() + _GRACE_SECONDS
        if has_ended and stage.error is not None and cause is None:
            raise RuntimeError(f"Spark has ended the job: {stage.error}") from stage.error
        if has_ended or time.monotonic() > end_by:
            return cause
        if len(started) < stage.size and time.monotonic() > start_by:
            raise TimeoutError(
                f"Spark has started {len(started)} of {stage.size} ranks within {timeout:g} s "
                "(start_timeout); it starts none until it has a free task slot for each"
            )
