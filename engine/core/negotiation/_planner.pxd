from libc.stdint cimport int64_t, uint64_t
from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from engine.backends._interface cimport Message
from engine.core.calls._request cimport Refusal, Submission
from engine.core.negotiation._announcement cimport Announcement
from engine.core.negotiation._cache cimport ResponseCache
from engine.core.negotiation._signature cimport SignaturePtr


cdef enum:
    NOBODY = -1


# A request that is ready on every rank.
cdef struct Step:
    SignaturePtr signature
    int slot  # of a named cache hit, which has no key
    string key
    bint hit
    shared_ptr[Refusal] refusal


cdef cppclass Plan:
    vector[Step] steps
    vector[int] dropped  # cache slots that were invalidated or evicted
    vector[uint64_t] contested  # sequence numbers under which ranks announced different slots
    bint has_records
    bint is_eager  # there is one step, and every announcement has its payload
    int last_joined  # NOBODY until all ranks have joined


cdef class Planner:
    cdef int size
    cdef ResponseCache cache
    cdef unordered_map[string, vector[Submission]] submissions  # by key: described, and not yet ready
    cdef vector[string] unread  # by rank: the start of a record that spans rounds
    cdef vector[shared_ptr[string]] call_sites  # by rank: that of the request that it describes next
    cdef vector[int64_t] joined_at  # by rank; 0 if it has not joined
    cdef int joined
    cdef SignaturePtr latest  # the last to be decoded, which requests with an equal one share

    # Of the latest round.
    cdef Plan plan
    cdef size_t steps_added
    cdef vector[Announcement] announcements
    cdef vector[const Announcement*] active  # those of ranks that have not joined
    cdef vector[size_t] cursors
    cdef vector[string] candidates  # keys that may have become ready
    cdef vector[string] awaited  # keys that a rank has begun to wait on

    cdef int decide(self, const Message* messages) except -1 nogil
