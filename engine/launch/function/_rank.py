"""The program that `engine.run` starts as each rank."""

import importlib
import os
import pickle
import sys
import traceback
from contextlib import suppress

import cloudpickle

import engine
from engine._settings import Settings
from engine.launch.function import _task_server
from engine.net._launchers import find_launch


def _pickle_failure(error: BaseException) -> bytes:
    pickled = b""
    with suppress(Exception):
        pickled = cloudpickle.dumps(error)
    inner_frames = error.__traceback__ and error.__traceback__.tb_next
    return pickle.dumps(("".join(traceback.format_exception(type(error), error, inner_frames)), pickled))


def _report(server: str, is_elastic: bool, has_failed: bool, data: bytes) -> None:
    if is_elastic and engine.is_initialized():  # its rank may have changed since it started
        rank, size = engine.rank(), engine.size()
    else:
        launch = find_launch(os.environ, Settings())
        rank, size = launch.rank, launch.size
    _task_server.report_outcome(server, {"rank": rank, "size": size, "has_failed": has_failed}, data)


def main() -> None:
    server = os.environ.pop(_task_server.VARIABLE)
    _task_server.this_ranks_server.append(server)
    header, task = _task_server.fetch_task(server)
    sys.path[:0] = [each for each in header["path"] if each not in sys.path]
    try:
        for module in header["imports"]:
            importlib.import_module(module)
        function, args, kwargs = pickle.loads(task)
        del task
        result = cloudpickle.dumps(function(*args, **kwargs))
    except Exception as error:
        # This is sent before the process ends, and so before any other rank can fail because of it.
        _report(server, header["is_elastic"], has_failed=True, data=_pickle_failure(error))
        raise
    _report(server, header["is_elastic"], has_failed=False, data=result)


if __name__ == "__main__":
    main()
