from libc.stdint cimport int64_t
from libcpp.deque cimport deque

from engine.backends._interface cimport Backend, Kind, Message, Operation
from engine.backends.network._transport cimport Transport


cdef class LocalGroup:
    cdef Backend backend
    cdef Transport transport
    cdef deque[Operation*] queue  # the first has been started
    cdef int64_t submitted
    cdef bint waiting  # the fiber is paused until the other local members act

    cdef int round(self, int64_t bytes, Message* messages) except -1 nogil
    cdef Operation* prepare(self, Operation* op, Kind kind, int64_t longest) except NULL nogil
    cdef int submit(self, Operation* op) except -1 nogil
    cdef int advance(self) except -1 nogil
    cdef int wait_for(self, int64_t count) except -1 nogil
