from libc.stdint cimport int64_t, uint32_t
from libcpp.vector cimport vector

from engine.backends._quantizer cimport Quantizer
from engine.backends._reduction cimport Reduction
from engine.backends._segment_lists cimport SegmentList


cpdef enum Kind:
    ALLREDUCE, ALLGATHER, BROADCAST, ALLTOALL, REDUCESCATTER, BARRIER, JOIN


cdef enum Status:
    IDLE  # there is nothing to do
    BLOCKED  # no progress is possible until a peer acts
    MOVED  # there was progress, but the operation is not finished
    DONE


# What has happened to a rank. LEFT means an orderly shutdown, and TIMED_OUT that its heartbeats have stopped.
cpdef enum FailureKind:
    NO_FAILURE, DIED, LEFT, INTERNAL_ERROR, UNREACHABLE, LOST_NCCL, TIMED_OUT, STALLED


cdef struct PeerFailure:
    FailureKind kind
    int rank  # the global rank that has failed


cdef struct Message:
    const char* data
    int64_t bytes


# Turns a message of that many bytes into one that can stand for both it and another, and returns its new
# length, which is no greater. It returns -1 and changes nothing if the two must travel apart.
ctypedef int64_t (*Merge)(char* message, int64_t bytes, Message other) noexcept nogil


# One fused collective. `sends` and `receives` each hold either one segment list, or one for each rank (*).
#
#                  sends   receives
#   allreduce        1        1
#   broadcast        1        1
#   allgather        1        *
#   reducescatter    *        1
#   alltoall         *        *
cdef cppclass Operation:
    Kind kind
    Reduction reduction
    int64_t itemsize
    int root  # the root's rank within the set
    bint to_root  # turns an allreduce into a reduce: what the other ranks receive is discarded
    vector[SegmentList] sends
    vector[SegmentList] receives
    int64_t longest  # the length in bytes of the longest segment list on any rank
    # Unless this is empty, what each rank sends to this one is contiguous, at that address in its process.
    vector[const char*] addresses
    # If this is set, an allreduce travels as int8, and each of its tensors is padded to whole blocks.
    const Quantizer* quantizer
    SegmentList errors  # this rank's rounding errors, as a float32 for each element; or empty if not kept


cdef class Backend:
    cdef readonly int rank
    cdef readonly int size
    cdef int64_t message_limit  # the largest message of a round, in bytes
    # The core may send a small tensor inside a round's message, and reduce it in rank order. A back end
    # forbids that if its own allreduce would give different bits.
    cdef bint forbids_payloads
    cdef bint uses_network
    cdef bint uses_addresses  # those of an `Operation`
    # By `Kind`, the most bytes of a tensor that may travel in a round's message; or 0 for the core's choice.
    # Messages have room for the largest of these, beyond the limit that `connect` was given.
    cdef int64_t[5] payload_limits
    cdef Merge merge  # if the core sets this, a round may deliver merged messages in place of the given ones

    cdef char* send_buffer(self) noexcept nogil
    cdef char* long_send_buffer(self) noexcept nogil
    cdef int post(self, int64_t bytes) except -1 nogil
    cdef int round_opened(self) except -1 nogil
    cdef int collect(self, Message* messages) except -1 nogil
    cdef int start(self, Operation* operation) except -1 nogil
    cdef int advance(self) except -1 nogil
    cdef PeerFailure departed_peer(self) noexcept nogil
    cdef void prepare_to_sleep(self) noexcept nogil
    cdef int close(self, bint unused) except -1


cdef class Fabric:
    cdef readonly int rank
    cdef readonly int size
    cdef int ranks_on_machine  # the number of ranks on this machine, including this one
    cdef int cores  # the number of cores that those ranks share
    cdef bint must_poll  # some peers cannot ring the doorbell, so a waiting thread must poll
    cdef uint32_t* doorbell  # the futex that is rung when a peer has made progress
    cdef readonly object status_table

    cpdef Backend connect(self, list ranks, int64_t message_limit, int64_t number, bint is_pair)
    cdef int mark_alive(self) except -1 nogil
    cdef void mark_halted(self) noexcept nogil
    cdef void mark_left(self) noexcept nogil
    cdef PeerFailure peer_failure(self) noexcept nogil
    cdef PeerFailure report(self, PeerFailure failure) noexcept nogil
    cdef int heartbeat(self, int64_t elapsed_ns, int64_t timeout_ns) except -1 nogil
    cdef int idle(self, int64_t ns) except -1 nogil
    cdef void stop_idling(self) noexcept nogil
