"""A function as the ranks of a job get it, and the job's results. Every way to run a function shares this."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cloudpickle

from engine.launch.function._results import failure_of, results_of
from engine.launch.function._task_server import Payload, TaskServer

RANK_ARGUMENTS = "-m", "engine.launch.function._rank"  # for a rank's Python


def make_task(
    function: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any] | None, is_elastic: bool
) -> Payload:
    imports = [name for name in ["engine.horovod"] if name in sys.modules]  # the pickle may name Horovod
    header = {"path": _own_path(), "imports": imports, "is_elastic": is_elastic}
    return header, cloudpickle.dumps((function, tuple(args), dict(kwargs or {})))


def conclude(server: TaskServer, status: int, last_line: str) -> list[Any]:
    """Return the results in rank order, or raise what has made the job end with that status."""
    if status and server.failure is not None:
        raise RuntimeError(f"engine.run could not serve its ranks: {server.failure!r}") from server.failure
    if status:
        raise failure_of(status, last_line, server.outcomes)
    return results_of(server.outcomes)


def _own_path() -> list[str]:
    """Where the function's modules may be, other than in this Python's installation."""
    installed = tuple(os.path.join(each, "") for each in (sys.prefix, sys.base_prefix))
    return [each for each in map(os.path.abspath, sys.path) if not each.startswith(installed)]
