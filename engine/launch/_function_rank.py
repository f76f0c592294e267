"""The program that `engine.run` starts as each rank."""

import os
import pickle
import sys
import traceback
from contextlib import suppress
from typing import Any

import cloudpickle

import engine
from engine._settings import Settings
from engine.launch import _postbox
from engine.net._launchers import find_launch


def _failure(error: BaseException) -> bytes:
    pickled = b""
    with suppress(Exception):
        pickled = cloudpickle.dumps(error)
    below_us = error.__traceback__ and error.__traceback__.tb_next
    return pickle.dumps(("".join(traceback.format_exception(type(error), error, below_us)), pickled))


def _heading(is_elastic: bool) -> dict[str, Any]:
    """In an elastic job, a rank's number may have changed since it started."""
    if is_elastic and engine.is_initialized():
        return {"rank": engine.rank(), "size": engine.size()}
    launch = find_launch(os.environ, Settings())
    return {"rank": launch.rank, "size": launch.size}


def main() -> None:
    postbox = os.environ.pop(_postbox.VARIABLE)
    about, task = _postbox.visit(postbox, {}, b"")
    sys.path[:0] = [each for each in about["path"] if each not in sys.path]
    try:
        function, args, kwargs = pickle.loads(task)
        del task
        result = cloudpickle.dumps(function(*args, **kwargs))
    except Exception as error:
        # Before this process ends, and so before any other rank can fail because of it.
        _postbox.visit(postbox, _heading(about["is_elastic"]) | {"has_failed": True}, _failure(error))
        raise
    _postbox.visit(postbox, _heading(about["is_elastic"]) | {"has_failed": False}, result)


if __name__ == "__main__":
    main()
