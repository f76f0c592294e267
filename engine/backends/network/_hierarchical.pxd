from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._interface cimport Operation
from engine.backends._reduction cimport Reduction
from engine.backends._segment_lists cimport SegmentList
from engine.backends.network._buffers cimport Buffer
from engine.backends.network._flat cimport FlatCollectives
from engine.backends.network._local_group cimport LocalGroup
from engine.backends.network._quantized cimport QuantizedAllreduce


# One of the chunks that are in the pipeline.
cdef cppclass Chunk:
    int64_t index
    int64_t offset  # in the operation's segment lists
    int64_t bytes
    int64_t awaited  # the local operations that must have completed before its next phase
    Operation inside
    Buffer wide  # a half type's chunk in float32, or all parts of an allgather
    Buffer share  # the range that this rank reduces along its rail
    Buffer narrow  # a half type's chunk


cdef struct Location:
    int host
    int local_rank


cdef class HierarchicalCollectives:
    cdef LocalGroup local
    cdef FlatCollectives everyone
    cdef FlatCollectives rail  # None if this rank is on no rail
    cdef QuantizedAllreduce quantized  # along the rail, or None likewise
    cdef int rails
    cdef vector[vector[int]] hosts  # the members on each host
    cdef int own_host
    cdef int local_rank

    # Of the operation that is running.
    cdef Operation* op
    cdef Location root
    cdef Reduction reduction  # of float32, if the operation's is of a half type
    cdef int width  # 2 in that case, and otherwise 1
    cdef vector[Chunk] chunks
    cdef Operation remote  # what leaves this host
    cdef SegmentList scratch
    cdef vector[int64_t] counts

    cdef int run(self, Operation* op) except -1 nogil
