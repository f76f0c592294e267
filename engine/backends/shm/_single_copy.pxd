from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from engine.backends._interface cimport Operation
from engine.backends.shm._channel cimport Channel
from engine.backends.shm._tuning cimport Tuning


cdef enum:
    FALL_BACK = -2  # in place of a Status: all ranks must run the operation through the buffers


cdef enum Phase:
    OFF, OFFERING, OFFERED, READING, REPORTED


# A rank writes this when it opens the channel. The cookie is a random number, by which peers recognise it.
cdef struct Identity:
    int64_t pid
    uint64_t cookie
    uint64_t* cookie_address


cdef cppclass SingleCopy:
    Channel* channel
    Operation* operation
    Phase phase
    bint is_forbidden  # the kernel has refused one of the ranks, so none tries again
    uint64_t cookie
    Identity* identities  # by rank, in shared memory
    vector[char] is_recognised  # by rank
    int outcome  # of this rank's reading so far
    int distance  # from this rank to the one that it is reading from
    int64_t piece  # the next of that rank's pieces
    int64_t piece_start  # where that piece goes in the segment list
    int64_t offset  # how much of the segment list is filled
    int64_t bytes_read  # over all operations


cdef int open_single_copy(SingleCopy* copy, Channel* channel, Identity* identities) except -1
cdef void choose_single_copy(SingleCopy* copy, Operation* operation, const Tuning* tuning) noexcept nogil
cdef int advance_single_copy(SingleCopy* copy) noexcept nogil
