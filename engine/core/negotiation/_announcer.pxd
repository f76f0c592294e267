from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.deque cimport deque
from libcpp.map cimport map
from libcpp.string cimport string
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from engine.core.calls._request cimport Request
from engine.core.negotiation._payload cimport PayloadRules
from engine.core.negotiation._planner cimport Planner


cdef class Announcer:
    cdef Planner planner
    cdef int rank  # within the set
    cdef size_t sequence_limit  # sequence numbers in one announcement
    cdef int64_t record_limit  # bytes of records, or of payload, in one announcement
    cdef PayloadRules payload_rules

    cdef deque[Request*] arrived  # not yet admitted
    cdef vector[string] overdue  # keys that a caller has waited on for long

    # An admitted request is in one of these four places.
    cdef vector[Request*] by_slot
    cdef map[uint64_t, Request*] by_sequence
    cdef unordered_map[string, Request*] described
    cdef Request* joining

    cdef vector[uint64_t] bits  # which slots have a request
    cdef uint32_t first_word  # no bit is set outside these words
    cdef uint32_t end_word
    cdef string records
    cdef size_t records_sent
    cdef string scratch_key
    cdef int64_t pending
    cdef bint has_update

    # This rank's requests in the latest plan: one for each step, NULL where it has none, then any join.
    cdef vector[Request*] planned

    cdef int64_t message_limit(self) noexcept nogil
    cdef bint is_idle(self) noexcept nogil
    cdef int prepare(self) except -1 nogil
    cdef int64_t compose(self, char* message, char* long_message) except -1 nogil
    cdef int apply_plan(self) except -1 nogil
