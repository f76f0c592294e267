from libc.stdint cimport int64_t

from engine.backends._interface cimport Backend
from engine.backends._sync cimport add


# A point in a GPU's stream. It goes back to its GPU when the last user drops it.
cdef struct Fence:
    void* event
    int users
    int passed  # kept up to date only for the fences of a back end's own stream
    Fence* next_unused


cdef inline Fence* shared(Fence* fence) noexcept nogil:
    add[int](&fence.users, 1)
    return fence


cdef class Gpu:
    cdef readonly str name

    cdef Fence* mark(self, void* stream) except NULL nogil
    cdef int order_after(self, void* stream, Fence* fence) except -1 nogil
    cdef void drop(self, Fence* fence) noexcept nogil
    cdef int is_capturing(self, void* stream) except -1 nogil
    cdef int hand_over(
        self, char* memory, char* target, int64_t bytes, void* stream, bint wait
    ) except -1 nogil
    cdef void free(self, char* memory) noexcept nogil


cdef class GpuBackend(Backend):
    cdef bint awaited  # the next operation is DONE only once the GPU has finished it
    cdef bint needs_host  # the operation under way waits for the CPU back end, not for the GPU
    cdef Fence* latest  # follows all that has been enqueued
    cdef bint has_failed
    cdef bint has_news  # `news` has something to say

    cdef int attach(self, Gpu gpu) except -1
    cdef int follow(self, Fence* fence) except -1 nogil
    cdef char* allocate(self, int64_t bytes) noexcept nogil
    cdef int is_at_work(self) noexcept nogil
    cdef int inspect(self) except -1 nogil
    cdef void abort(self) noexcept nogil
    cdef void drain(self, int64_t deadline_ns) noexcept nogil
