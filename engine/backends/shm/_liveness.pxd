from libc.stdint cimport int64_t, uint32_t
from libcpp.vector cimport vector

from engine.backends._interface cimport PeerFailure
from engine.backends._mapping cimport Mapping


cdef class LivenessTable:
    cdef Mapping mapping
    cdef int rank  # All ranks in this class are global ranks.
    cdef vector[int] ranks  # the ranks of this host, sorted
    cdef vector[uint32_t] heartbeats  # each one's count, as last seen
    cdef vector[int64_t] silent_ns  # for how long each one's count has not changed

    cdef uint32_t* doorbell(self, int rank) noexcept nogil
    cdef int* halted_flag(self, int rank) noexcept nogil
    cdef bint has_left(self, int rank) noexcept nogil
    cdef int mark_alive(self) except -1 nogil
    cdef void mark_left(self) noexcept nogil
    cdef PeerFailure peer_failure(self) noexcept nogil
    cdef PeerFailure report(self, PeerFailure failure) noexcept nogil
    cdef void heartbeat(self, int64_t elapsed_ns, int64_t timeout_ns) noexcept nogil
    cdef void ring_all(self) noexcept nogil


cdef int64_t liveness_bytes(int size) noexcept nogil
