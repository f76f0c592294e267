from libc.stdint cimport int64_t, uint64_t
from libcpp.mutex cimport mutex

from engine.backends._gpu cimport Gpu, GpuEvent
from engine.backends.nccl._api cimport Driver, Guard, Handle
from engine.backends.nccl._platform cimport Platform
from engine.backends.nccl._results cimport ResultAllocator


cdef class Device(Gpu):
    cdef Platform platform
    cdef Driver* driver
    cdef Handle context  # CUDA's primary context, which the frameworks use too
    cdef char[32] bus_id
    cdef Handle pack_kernel, poison_kernel, reduce_kernel
    cdef ResultAllocator results
    cdef mutex lock  # guards the next two
    cdef uint64_t events_recorded
    cdef GpuEvent* unused  # a linked list of released events, for reuse

    # Only the back end that is next in the launch order may use these.
    cdef Handle launched  # an event recorded after each operation of any communicator, in graphs too
    cdef Handle last_stream  # the stream that last recorded `launched`, or NULL if a graph may have
    cdef Handle capture_stream

    cdef int enter(self, Guard* guard) except -1 nogil
    cdef Handle new_stream(self) except NULL nogil
    cdef Handle new_event(self) except NULL nogil
    cdef char* allocate_pinned(self, int64_t bytes) except NULL nogil
    cdef int launch(self, Handle kernel, unsigned blocks, void* arguments, Handle stream) except -1 nogil
