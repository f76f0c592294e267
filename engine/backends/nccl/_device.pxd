from libc.stdint cimport int64_t
from libcpp.mutex cimport mutex

from engine.backends._gpu cimport Fence, Gpu
from engine.backends.nccl._api cimport Driver, Guard, Handle
from engine.backends.nccl._platform cimport Platform


cdef class Device(Gpu):
    cdef Platform platform
    cdef Driver* driver
    cdef int number
    cdef Handle context  # CUDA's primary one, which the frameworks use
    cdef char[32] bus_id
    cdef Handle move_kernel, spoil_kernel, reduce_kernel
    cdef mutex lock  # guards the next
    cdef Fence* unused

    cdef int enter(self, Guard* guard) except -1 nogil
    cdef int has_passed(self, Fence* fence) except -1 nogil
    cdef char* allocate_pinned(self, int64_t bytes) except NULL nogil
    cdef int launch(self, Handle kernel, unsigned blocks, void* arguments, Handle stream) except -1 nogil
