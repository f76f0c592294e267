from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from engine.backends._interface cimport Message, Operation
from engine.backends._views cimport View
from engine.backends.network._bruck cimport BruckAllgather
from engine.backends.network._local_group cimport LocalGroup
from engine.backends.network._transport cimport Transport


# The state of step k of the allgather between hosts.
cdef cppclass Hop:
    int send_peer  # the leader of the host 2^k ahead, as a member of the set
    int receive_peer  # the leader of the host 2^k behind
    int received  # the receives that have completed in this round
    uint64_t wakeup
    int64_t sent_bytes
    int64_t received_bytes
    vector[char] outgoing
    vector[char] incoming


cdef class Rounds:
    cdef Transport transport
    cdef LocalGroup local  # None if this rank is the only member on its host
    cdef BruckAllgather allgather
    cdef bint is_leader
    cdef int64_t message_limit
    cdef vector[Hop] hops
    cdef bint has_posted_receives
    cdef uint64_t number  # counts the rounds, so that a peer that is out of step is noticed
    cdef int sent  # the sends that have completed in this round

    cdef vector[uint64_t] own
    cdef vector[Message] local_messages
    cdef vector[char] from_host
    cdef vector[char] everything
    cdef View rest
    cdef Operation operation

    cdef char* send_buffer(self) noexcept nogil
    cdef int opened(self) except -1 nogil
    cdef int run(self, int64_t bytes) except -1 nogil
