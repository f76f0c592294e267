"""A process set's GPU back ends.

Ranks cannot compare their GPUs' numbers, so a tensor has a *place*: 0 for the CPU, 1 for the first GPU
on which this rank has used the set, 2 for the second. Each place has a back end of its own.
"""

cimport cython

from engine.backends._gpu cimport GpuBackend
from engine.backends._sync cimport load, store
from engine.core._dlpack cimport DL_ROCM
from engine.core._signature cimport PLACES

import importlib
import os
import threading


cdef dict opened = {}
cdef object attaching = threading.Lock()


cdef object imported(str module):
    """Only now, so that a job without GPU tensors does not pay for it."""
    return importlib.import_module(f"engine.backends.nccl.{module}")


cdef Gpu open_gpu(int device_type, int number):
    key = 2 * number + (device_type == DL_ROCM)
    gpu = opened.get(key)
    if gpu is None:
        vendor = getattr(imported("_libraries"), "ROCM" if device_type == DL_ROCM else "CUDA")
        gpu = opened[key] = imported("_device").open_device(vendor, number)
    return gpu


@cython.final
cdef class Gpus:
    def __cinit__(self, Backend host, Backend adasum, list ranks, settings, bint on_one_machine):
        self.host = host
        self.adasum = adasum
        self.ranks = ranks
        self.settings = settings
        self.on_one_machine = on_one_machine
        self.used = []
        self.owned = {}
        self.backends.resize(PLACES)

    cdef int place_of(self, Gpu gpu) except -1:
        cdef int place
        for place in range(len(self.used)):
            if self.used[place] is gpu:
                return place + 1
        with attaching:
            if gpu not in self.used:
                attach(self, gpu)
        return self.used.index(gpu) + 1

    cdef PyObject* backend(self, int place) except NULL nogil:
        if load(&self.backends[place]) == NULL:
            with gil:
                make_backend(self, place)
        return self.backends[place]

    cdef int are_at_work(self) noexcept nogil:
        cdef int place
        for place in range(load(&self.end)):
            if self.backends[place] != NULL and (<GpuBackend>self.backends[place]).is_at_work():
                return True
        return False

    cdef int inspect(self) except -1 nogil:
        """Returns whether they have finished anything since the last call."""
        cdef int place, finished = False
        for place in range(load(&self.end)):
            if self.backends[place] != NULL:
                finished |= (<GpuBackend>self.backends[place]).inspect()
        return finished

    cdef int have_failed(self) noexcept nogil:
        cdef int place
        for place in range(load(&self.end)):
            if self.backends[place] != NULL and (<GpuBackend>self.backends[place]).has_failed:
                return True
        return False

    cdef void abort(self) noexcept nogil:
        cdef int place
        for place in range(load(&self.end)):
            if self.backends[place] != NULL:
                (<GpuBackend>self.backends[place]).abort()

    cdef void drain(self, int64_t deadline_ns) noexcept nogil:
        cdef int place
        for place in range(load(&self.end)):
            if self.backends[place] != NULL:
                (<GpuBackend>self.backends[place]).drain(deadline_ns)

    cdef int close(self) except -1:
        cdef GpuBackend backend
        for backend in self.owned.values():
            backend.close(False)
        return 0

    cdef str failure(self):
        cdef GpuBackend backend
        return "".join([backend.news() for backend in self.owned.values() if backend.has_failed])


cdef int attach(Gpus self, Gpu gpu) except -1:
    cdef int place = len(self.used) + 1
    if place == PLACES:
        raise ValueError(f"a rank can use at most {PLACES - 1} GPUs in one process set")
    if self.on_one_machine:  # or NCCL would listen on the network
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    (<GpuBackend>self.backend(place)).attach(gpu)
    self.used.append(gpu)
    return 0


cdef int make_backend(Gpus self, int place) except -1:
    made = imported("_backend").NcclBackend(self.host, self.adasum, self.ranks, self.settings)
    backend = self.owned.setdefault(place, made)
    store(&self.backends[place], <PyObject*>backend)
    store[int](&self.end, max(self.end, place + 1))
    return 0
