from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._interface cimport Operation
from engine.backends._reduction cimport Reduction
from engine.backends._segment_lists cimport SegmentList
from engine.backends.network._buffers cimport Buffer
from engine.backends.network._exchange cimport DirectExchange
from engine.backends.network._transport cimport Group, Transport


cdef enum:
    ALL = -1  # given as the root when every member gets the result


cdef class FlatCollectives:
    cdef Transport transport
    cdef Group group  # None for the two ends of a point-to-point message
    cdef DirectExchange exchange
    cdef int rank
    cdef int size
    cdef int64_t chunk
    cdef bint deterministic  # use only algorithms whose bits do not depend on fusion
    cdef Buffer buffer
    cdef vector[SegmentList] shares  # by member
    cdef vector[int64_t] counts
    cdef int received  # the pieces of a chunk that have come along the chain
    cdef int sent

    cdef int run(self, Operation* op) except -1 nogil
    cdef int allreduce(
        self, const Reduction* reduction, SegmentList* source, SegmentList* target, int root
    ) except -1 nogil
    cdef int broadcast(
        self, SegmentList* source, SegmentList* target, int root, int64_t total
    ) except -1 nogil
    cdef int alltoall(self, Operation* op) except -1 nogil
