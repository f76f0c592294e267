"""A communicator's latest requests, its counters and, while there is a timeline, its events."""

cimport cython
from libc.string cimport memcpy

from engine.backends._sync cimport coarse_ns, monotonic_ns
from engine.core.negotiation._signature cimport Head, head_of


cdef enum:
    MOST_EVENTS = 1 << 19  # that wait to be written


cdef inline Label label_of(const Request* request) noexcept nogil:
    cdef const Head* head = head_of(request.signature)
    if head == NULL:
        return Label(request.kind, False, 0, False)
    return Label(request.kind, head.grouped, head.purpose, request.refusal.get() != NULL)


cdef inline int64_t bytes_of(const Request* request) noexcept nogil:
    cdef int64_t bytes = 0
    cdef size_t i
    for i in range(request.tensors.size()):
        bytes += request.tensors.const_data()[i].input.bytes
    return bytes


@cython.final
cdef class Recorder:
    def __cinit__(self):
        self.ring.resize(RECORDS)

    cdef int note_plan(self, const vector[Request*]* planned) except -1 nogil:
        cdef int64_t now = coarse_ns()
        cdef const Request* request
        cdef Record* record
        cdef size_t first_kept = planned.size(), kept = 0, i
        while first_kept and kept < RECORDS:  # the records of any before these would be overwritten
            first_kept -= 1
            kept += planned.const_data()[first_kept] != NULL
        if self.marks_cycles:
            self.trace(CYCLE, NULL)
        for i in range(planned.size()):
            request = planned.const_data()[i]
            if request == NULL:
                continue
            if self.tracing:
                self.trace(PLANNED, request)
            record = &self.ring[<size_t>self.requests % RECORDS]
            self.requests += 1
            self.matching_ns += max(now - request.since, 0)
            if i < first_kept:
                continue
            record.since, record.planned_at = request.since, now
            record.bytes, record.label = bytes_of(request), label_of(request)
            record.key_bytes = min(request.key.size(), <size_t>KEY_BYTES)
            memcpy(record.key, request.key.c_str(), record.key_bytes)
        return 0

    cdef int trace(self, Moment moment, const Request* request) except -1 nogil:
        if self.events.size() >= MOST_EVENTS:
            self.dropped += 1
            return 0
        self.events.resize(self.events.size() + 1)
        cdef Event* event = &self.events.back()
        event.moment, event.request = moment, <size_t>request
        event.time = request.since if moment == SUBMITTED else monotonic_ns()
        if request != NULL:
            event.bytes, event.label, event.key = bytes_of(request), label_of(request), request.key
        return 0
