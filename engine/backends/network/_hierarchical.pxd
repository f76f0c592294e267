from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._interface cimport Operation
from engine.backends._segment_lists cimport SegmentList
from engine.backends.network._buffers cimport Buffer
from engine.backends.network._flat cimport FlatCollectives
from engine.backends.network._local_group cimport LocalGroup


cdef class HierarchicalCollectives:
    cdef LocalGroup local
    cdef FlatCollectives everyone
    cdef FlatCollectives rail  # None if this rank is on no rail
    cdef int rails
    cdef vector[vector[int]] hosts  # the members on each host
    cdef int own_host
    cdef int local_rank

    cdef Buffer narrow  # a chunk of a half type
    cdef Buffer wide  # the same chunk in float32, or the result of an allgather
    cdef Buffer share  # the range that this rank reduces along its rail
    cdef SegmentList source
    cdef SegmentList target
    cdef vector[int64_t] counts
    cdef Operation remote  # the part of an alltoall or a reducescatter that leaves this host

    cdef int run(self, Operation* op) except -1 nogil
