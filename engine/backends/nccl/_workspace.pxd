from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._streams cimport Stream
from engine.backends.nccl._api cimport Handle, Nccl
from engine.backends.nccl._communicator cimport Communicator
from engine.backends.nccl._mover cimport Change, Mover


cdef class Workspace:
    cdef Communicator communicator
    cdef Nccl* nccl
    cdef Mover mover
    cdef Handle stream
    cdef int rank, size
    cdef char* buffer
    cdef int64_t capacity
    cdef int64_t share  # the buffer has two slots of this size for each rank
    cdef vector[char*] sent  # scratch, by rank
    cdef vector[int64_t] sent_bytes
    cdef vector[char*] received
    cdef vector[int64_t] received_bytes

    cdef char* source(
        self, Change change, Stream* stream, int64_t offset, int64_t bytes, char* slot
    ) except NULL nogil
    cdef char* landing(
        self, Change change, Stream* stream, int64_t offset, int64_t bytes, char* slot
    ) noexcept nogil
    cdef int deliver(
        self, Change change, Stream* stream, int64_t offset, int64_t bytes, char* flat
    ) except -1 nogil
    cdef int begin(self) except -1 nogil
    cdef int end(self) except -1 nogil
    cdef int gather(self, char* parts, int64_t bytes) except -1 nogil
    cdef int exchange(self) except -1 nogil


cdef inline int64_t in_vectors(int64_t bytes) noexcept nogil:
    return (bytes + 15) // 16 * 16
