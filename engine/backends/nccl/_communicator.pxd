from libc.stdint cimport int64_t
from libcpp.string cimport string

from engine.backends._fiber cimport Fiber
from engine.backends.nccl._api cimport Handle, Nccl, UniqueId
from engine.backends.nccl._device cimport Device


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t


cdef class Communicator:
    cdef Device device
    cdef Nccl* nccl
    cdef Fiber* fiber
    cdef Handle handle  # NULL until it is started, and once it is ended
    cdef int64_t failed_at  # or 0
    cdef string failure
    cdef bint aborting  # on this thread:
    cdef pthread_t thread
    cdef bint was_at_work

    cdef int start(self, UniqueId* id, int rank, int size) except -1 nogil
    cdef void note(self, int status) noexcept nogil
    cdef int is_busy(self) noexcept nogil
    cdef int settle(self, int status) except -1 nogil
    cdef void abort(self, bint at_work) noexcept nogil
    cdef int has_ended(self) noexcept nogil
    cdef void finish(self, int64_t deadline_ns) noexcept nogil
