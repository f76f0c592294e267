from libc.stdint cimport int64_t, uint64_t


cdef struct Timestamp:
    int64_t time
    uint64_t process  # a random number, which breaks ties


# The place of a communicator's next operation in the launch order.
cdef struct Launch:
    Timestamp timestamp  # first this rank's proposal, and then the one that the ranks have agreed on
    bint is_queued
    bint is_alone  # this process has no other communicator, so nothing can overtake the operation


cdef inline bint precedes(Timestamp a, Timestamp b) noexcept nogil:
    return a.time < b.time or (a.time == b.time and a.process < b.process)


cdef int64_t tick() noexcept nogil
cdef void count_communicators(int change) noexcept nogil
cdef bint propose(Launch* launch, int64_t submitted_at, bint is_first_use) noexcept nogil
cdef void agree(Launch* launch, Timestamp greatest, bint all_alone) noexcept nogil
cdef bint is_next(Launch* launch) noexcept nogil
cdef void dequeue(Launch* launch) noexcept nogil
