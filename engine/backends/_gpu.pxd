from libc.stdint cimport int64_t, uint64_t

from engine.backends._interface cimport Backend
from engine.backends._sync cimport add


# A reference-counted CUDA or HIP event. It has *passed* once the GPU has finished all the work that was
# enqueued before it. When the last user releases it, its GPU keeps it for reuse.
cdef struct GpuEvent:
    void* handle
    void* stream
    uint64_t capture  # the id of the graph capture that it was recorded in, or 0; captured events never pass
    uint64_t serial  # higher for an event of this GPU whose recording began later
    bint holds_default_stream  # that stream has been made to wait for it; the GIL guards this
    int users
    int passed  # kept up to date only for events on a back end's own stream
    GpuEvent* next_unused


cdef inline GpuEvent* shared(GpuEvent* event) noexcept nogil:
    if event != NULL:
        add[int](&event.users, 1)
    return event


# Why an operation could not be captured in a CUDA graph. All of its ranks get the same answer.
cpdef enum CaptureFault:
    NO_FAULT, NOT_WARMED_UP, STAGED, CAPTURE_OVER


cdef class Gpu:
    cdef readonly str name
    cdef readonly int number
    cdef int graphs  # the number of live CUDA graphs that hold a collective

    cdef bint is_current(self) noexcept nogil
    cdef int finish_all(self) except -1 nogil
    cdef int transfer(
        self, char* target, char* source, int64_t bytes, void* stream, bint to_host
    ) except -1 nogil
    cdef GpuEvent* record_event(self, void* stream, uint64_t capture) except NULL nogil
    cdef int order_after(self, void* stream, GpuEvent* event) except -1 nogil
    cdef int has_passed(self, GpuEvent* event) except -1 nogil
    cdef void release_event(self, GpuEvent* event) noexcept nogil
    cdef uint64_t capture_of(self, void* stream) except? 0 nogil
    cdef int copy_result(
        self, char* memory, char* target, int64_t bytes, void* stream, bint wait
    ) except -1 nogil
    cdef void free(self, char* memory) noexcept nogil


cdef class GpuBackend(Backend):
    # The core sets these three before each operation.
    cdef bint awaited  # the operation is DONE only once the GPU has finished it
    cdef bint captured  # the operation is recorded in a graph instead of being run
    cdef int64_t submitted_at  # the launch order's clock when its first request was submitted, or 0

    cdef CaptureFault fault  # why the last operation could not be captured
    cdef bint needs_host  # the current operation is waiting for the CPU back end, not for the GPU
    cdef bint has_failed
    cdef bint is_stuck  # a graph replay has made no progress for the peer time-out
    cdef bint has_warning  # the tensors are staged through the host, and `explain` has not yet said why

    cdef int attach(self, Gpu gpu) except -1
    cdef int wait_for_event(self, GpuEvent* event) except -1 nogil
    cdef GpuEvent* latest(self) noexcept nogil
    cdef char* allocate(self, int64_t bytes, bint captured) noexcept nogil
    cdef bint needs_watching(self) noexcept nogil
    cdef bint is_at_work(self) noexcept nogil
    cdef int inspect(self) except -1 nogil
    cdef void interrupt(self) noexcept nogil
    cdef void abort(self) noexcept nogil
    cdef void drain(self, int64_t deadline_ns) noexcept nogil
    cdef void begin_closing(self) noexcept nogil
