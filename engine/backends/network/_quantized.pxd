from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._int8 cimport Blocks
from engine.backends._interface cimport Operation
from engine.backends.network._buffers cimport Buffer
from engine.backends.network._transport cimport Transport


# The allreduce of one chunk, which is in flight together with its neighbours'.
cdef cppclass Exchange:
    Blocks blocks
    int64_t count  # of blocks
    Buffer sent  # this rank's values of the other members' shares
    Buffer received  # the other members' values of this rank's share
    Buffer sums  # of all shares
    int sends_done
    int shares_done
    int sums_done


cdef class QuantizedAllreduce:
    cdef Transport transport
    cdef vector[int] members  # as the transport numbers them
    cdef int rank  # among those
    cdef int64_t chunk
    cdef vector[Exchange] exchanges

    cdef int run(self, Operation* op) except -1 nogil
    cdef int send_shares(self, int64_t index, Blocks blocks, int64_t count) except -1 nogil
    cdef int send_sums(self, int64_t index) except -1 nogil
    cdef int receive_sums(self, int64_t index) except -1 nogil
