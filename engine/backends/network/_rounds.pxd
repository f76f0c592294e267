from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from engine.backends._interface cimport Message, Operation
from engine.backends._views cimport View
from engine.backends.network._bruck cimport BruckAllgather, Entry
from engine.backends.network._local_group cimport LocalGroup
from engine.backends.network._transport cimport Transport


cdef struct Header:  # it comes before each packet
    uint64_t number  # of the round
    int64_t bytes  # of the header and the packet together


# What comes before the message of a rank that is alone on its host, so that it is sent from where it lies.
cdef struct Prefix:
    Header header
    Entry entry


# The state of step k of the allgather between hosts.
cdef cppclass Hop:
    int send_peer  # the leader of the host 2^k ahead, as a member of the set
    int receive_peer  # the leader of the host 2^k behind
    int received  # the receives that have completed in this round
    uint64_t wakeup
    vector[char] outgoing
    vector[char] incoming


cdef class Rounds:
    cdef Transport transport
    cdef LocalGroup local  # None if this rank is the only member on its host
    cdef BruckAllgather allgather
    cdef bint is_leader
    cdef int64_t message_limit
    cdef vector[Hop] hops
    cdef int64_t first_bytes  # what the first receive of a step has room for
    cdef bint has_posted_receives
    cdef uint64_t number  # counts the rounds, so that a peer that is out of step is noticed
    cdef int sends  # those that have been posted in this round
    cdef int sent  # those that have completed

    cdef vector[uint64_t] own  # a `Prefix` and the message
    cdef vector[Message] local_messages
    cdef vector[char] from_host
    cdef vector[char] everything
    cdef View rest
    cdef Operation operation

    cdef char* send_buffer(self) noexcept nogil
    cdef int opened(self) except -1 nogil
    cdef int run(self, int64_t bytes) except -1 nogil
