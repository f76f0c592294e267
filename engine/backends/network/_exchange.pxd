from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._reduction cimport Reduction
from engine.backends._segment_lists cimport SegmentList
from engine.backends.network._buffers cimport Buffer
from engine.backends.network._transport cimport Transport


# The transfers of one part, to and from all members.
cdef cppclass Step:
    int posted
    int done
    vector[Buffer] outgoing  # by member
    vector[Buffer] incoming


cdef class DirectExchange:
    cdef Transport transport
    cdef vector[int] members  # each one's number in the transport
    cdef int rank
    cdef int size
    cdef int64_t part_bytes
    cdef vector[Step] steps
    cdef vector[const char*] parts

    # The caller sets these after `clear`. They are by member, and NULL where nothing is sent or received.
    cdef vector[SegmentList*] sends
    cdef vector[SegmentList*] receives

    cdef void clear(self) noexcept nogil
    cdef int copy(self) except -1 nogil
    cdef int reduce(self, const Reduction* reduction, SegmentList* target) except -1 nogil
