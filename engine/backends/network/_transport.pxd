from libc.stdint cimport int64_t

from engine.backends._fiber cimport Fiber
from engine.backends._interface cimport Fabric, PeerFailure
from engine.backends._reduction cimport Reduction
from engine.backends.network._control cimport Control


cdef class Group:
    cdef int rank
    cdef int size

    cdef int allgather(self, char* data, const int64_t* counts) except -1 nogil
    cdef int broadcast(self, char* data, int64_t bytes, int root) except -1 nogil
    cdef int sum(self, char* data, int64_t bytes, const Reduction* reduction) except -1 nogil


cdef class Transport:
    cdef Fiber fiber
    cdef bint moved  # there has been progress since the fiber was last resumed
    cdef bint aborted
    # It is a byte stream, whose two ends may divide the bytes into transfers differently. And it touches no
    # buffer outside its own calls, so it can be given a tensor's own memory. Otherwise each send is a message
    # for one receive, which may have room for more.
    cdef bint is_zero_copy
    cdef int64_t steps  # the rounds and operations that this rank has completed

    cdef int send(self, int peer, const char* data, int64_t bytes, int* done) except -1 nogil
    cdef int receive(self, int peer, char* data, int64_t bytes, int* done) except -1 nogil
    cdef int progress(self) except -1 nogil
    cdef PeerFailure departed_peer(self) noexcept nogil
    cdef void prepare_to_sleep(self) noexcept nogil
    cdef Group group(self, list members)
    cdef int close(self, bint unused, object buffers) except -1

    cdef int pause(self) except -1 nogil
    cdef int after_chunk(self, bint more) except -1 nogil
    cdef int wait(self, const int* done, int count) except -1 nogil


cdef class Network:
    cdef Fabric host
    cdef Control control
    cdef bint must_poll

    cdef Transport connect(self, list ranks, int64_t number, bint is_pair)
