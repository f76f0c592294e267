"""Whether the cores of two ranks share a last-level cache. A virtual machine's host moves them at will."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

from mpi4py import MPI

# Python's own time would hide that of a cache line.
_SOURCE = """
#include <time.h>

double exchange_ns(long* own, long* other) {
  static long step;
  struct timespec start, end;
  for (int i = -20; i < 200; ++i) {
    if (i == 0) clock_gettime(CLOCK_MONOTONIC, &start);
    __atomic_store_n(own, ++step, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(other, __ATOMIC_SEQ_CST) < step) continue;
  }
  clock_gettime(CLOCK_MONOTONIC, &end);
  return ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / 200;
}
"""
_FLAG_BYTES = 256
_FAR_NS = 150  # an exchange takes about 60 ns within an EPYC's group of cores, and 280 ns between two


class Probe:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            library = str(Path(folder, "probe.so"))
            command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library]
            subprocess.run(command, input=_SOURCE, text=True, check=True)
            self._exchange_ns = ctypes.CDLL(library).exchange_ns
        self._exchange_ns.restype = ctypes.c_double
        world = MPI.COMM_WORLD
        self._window = MPI.Win.Allocate_shared(_FLAG_BYTES, comm=world)
        own, other = (self._window.Shared_query(rank)[0] for rank in (world.rank, 1 - world.rank))
        own[:] = bytes(_FLAG_BYTES)
        self._flags = ctypes.c_void_p(own.address), ctypes.c_void_p(other.address)
        world.Barrier()

    def distance(self) -> str:
        """Both ranks call this, and get the same answer."""
        return (
            "far" if MPI.COMM_WORLD.allreduce(self._exchange_ns(*self._flags), MPI.MIN) > _FAR_NS else "near"
        )
