from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._interface cimport Operation
from engine.backends.shm._channel cimport Channel
from engine.backends.shm._store_trials cimport StoreTrials
from engine.backends.shm._tuning cimport Tuning


# The state of the operation that is running on a channel.
cdef cppclass Transfer:
    Channel* channel
    Operation* operation
    Tuning tuning
    bint is_inline  # the data is so small that it goes in the control blocks' inline buffers
    bint has_large_result  # it would not stay in the last-level cache
    int64_t least_non_temporal  # the size from which a chunk is written to the buffer with such stores
    StoreTrials trials
    int64_t chunk  # the bytes of a segment list that one step covers
    int64_t index  # the number of the current step
    int64_t steps
    void (*write)(Transfer*) noexcept nogil  # runs in each step before this rank publishes
    void (*read)(Transfer*) noexcept nogil  # runs in each step once all ranks have published
    vector[const char*] parts
    vector[char] reduced  # a share, on its way to the buffer

    int64_t bytes_written  # to the buffers, over all operations
    int64_t bytes_read  # from the other ranks' buffers


cdef int64_t share_stride(const Channel* channel) noexcept nogil
cdef int choose_algorithm(Transfer* transfer, Operation* operation) except -1 nogil
