from libc.stdint cimport int64_t, uint32_t
from libcpp.vector cimport vector

from engine.backends._interface cimport Merge, Message


cdef struct Entry:  # followed by the message, padded to 8 bytes
    uint32_t repeats
    uint32_t bytes


cdef class BruckAllgather:
    cdef int host
    cdef int hosts
    cdef readonly int steps
    cdef Merge merge  # or NULL
    cdef vector[int] ends  # ends[d] is the number of members on this host and the d hosts before it
    cdef vector[int] members  # the sender of each message in `held`
    cdef vector[Message] held  # the messages that this host has so far

    cdef int host_at(self, int distance) noexcept nogil
    cdef int sent_in(self, int step) noexcept nogil
    cdef int received_in(self, int step) noexcept nogil
    cdef int64_t most_bytes(self, int count, int64_t message_limit) noexcept nogil
    cdef int pack(self, const Message* messages, int count, vector[char]* packet) except -1 nogil
    cdef int64_t pack_in_place(self, Entry* entry, int64_t bytes) noexcept nogil
    cdef int unpack(self, const char* packet, int64_t bytes, int count) except -1 nogil
    cdef void deliver(self, Message* messages) noexcept nogil
