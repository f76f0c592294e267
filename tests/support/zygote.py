"""Processes that have imported what ranks need, and fork them. Starting afresh is slow.

There are two of each kind, so that ranks still differ in their hash seeds and addresses.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading

_MODULES = ["numpy", "numpy.random", "numpy.testing", "pytest", "cloudpickle", "psutil", "engine"]
_forking = threading.Lock()
_syscall = ctypes.CDLL(None).syscall
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # conda's Python has no functions for these


class Forked:
    """The part of `Popen` that jobs use."""

    def __init__(self, pid, descriptor):
        self.pid, self._descriptor = pid, descriptor

    def kill(self):
        _syscall(_PIDFD_SEND_SIGNAL, self._descriptor, signal.SIGKILL, None, 0)

    def wait(self):
        select.select([self._descriptor], [], [])
        os.close(self._descriptor)


@contextlib.contextmanager
def importing():
    """Keep the garbage collector from what is imported here. It would take a tenth of the tests' time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(700)  # ci/setup has raised it, but finalizers should run at any moment in the tests
        gc.enable()


def fork(arguments, environment, modules, number):
    """As `python -m support.ranks ARGUMENTS`, with `modules` imported too."""
    inherited = {key: environment[key] for key in ("PYTHONPATH", "OMP_NUM_THREADS")}
    with _forking:
        line = _zygote(modules, number % 2, tuple(inherited.items()))
        socket.send_fds(line, [json.dumps([arguments, environment, os.getcwd()]).encode()], [1, 2])
        pid, (descriptor,), *_ = socket.recv_fds(line, 64, 1)
    return Forked(int(pid), descriptor)


@functools.cache
def _zygote(modules, _, variables):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, "-m", "support.zygote", *_MODULES, *modules]
    with theirs:
        process = subprocess.Popen(command, env=os.environ | dict(variables), stdin=theirs)
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours


def _serve():
    """Returns in each child."""
    line = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while (order := socket.recv_fds(line, 1 << 20, 2))[0]:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if pid := os.fork():
            descriptor = _syscall(_PIDFD_OPEN, pid, 0)
            socket.send_fds(line, [b"%d" % pid], [descriptor])
            for each in (descriptor, *order[1]):
                os.close(each)
            continue
        line.close()
        for target, descriptor in enumerate(order[1], 1):
            os.dup2(descriptor, target)
            os.close(descriptor)
        arguments, environment, folder = json.loads(order[0])
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        return arguments
    os._exit(0)


if __name__ == "__main__":
    with importing():
        for module in sys.argv[1:]:
            importlib.import_module(module)
        from support.ranks import serve

    serve(*_serve())
