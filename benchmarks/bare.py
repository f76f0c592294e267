"""The functions of `bare.c`, for a job of two ranks."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mpi4py import MPI

CHUNK = 16384  # floats
_FAR_NS = 150  # an exchange takes about 60 ns within an EPYC's group of cores, and 280 ns between two


class Bare:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".c"), Path(folder, "bare.so")
            subprocess.run(
                ["cc", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True
            )
            self._library = ctypes.CDLL(str(library))
        self._library.exchange_ns.restype = ctypes.c_double
        world, nbytes = MPI.COMM_WORLD, ctypes.c_long.in_dll(self._library, "shared_bytes").value
        self._window = MPI.Win.Allocate_shared(nbytes + 4096 if world.rank == 0 else 0, comm=world)
        memory = self._window.Shared_query(0)[0]
        if world.rank == 0:
            memory[:] = bytes(len(memory))
        self._shared = ctypes.c_void_p(memory.address + -memory.address % 4096), world.rank
        world.Barrier()

    def distance(self) -> str:
        """Whether the ranks' cores share a last-level cache. A virtual machine's host moves them at will."""
        nanoseconds = MPI.COMM_WORLD.allreduce(self._library.exchange_ns(*self._shared), MPI.MIN)
        return "far" if nanoseconds > _FAR_NS else "near"

    def allreduce(self, tensor: Any) -> None:
        self._library.allreduce(*self._shared, ctypes.c_void_p(tensor.data_ptr()), ctypes.c_long(len(tensor)))

    def copier(self, function: str, count: int, *arrays: Any) -> Callable[[], object]:
        """Return a call of `copy_once` or `copy_twice`, whose arguments are already converted."""
        pointers = [ctypes.c_void_p(None if each is None else each.ctypes.data) for each in arrays]
        call = getattr(self._library, function)
        return functools.partial(call, *self._shared, *pointers, ctypes.c_long(count))
