"""One rank's side of negotiation: its pending requests, and what it tells the other ranks about them.

A round consists of `prepare`, `compose`, the planner's `decide`, and `apply_plan`. The plan refers to what
was announced, so during a round requests may only be added to `arrived` and `overdue`.
"""

cimport cython
from cython.operator cimport dereference as deref, preincrement
from libc.string cimport memcpy, strlen

from engine.backends._interface cimport JOIN
from engine.core.calls._request cimport Refusal, Submission
from engine.core.negotiation._announcement cimport (
    CALL_SITE, DESCRIBE, JOINED, WAITING, Header, RecordHead, RecordType, lowest_bit,
)
from engine.core.negotiation._cache cimport NO_SLOT, SLOT_BITS, serial_of
from engine.core.negotiation._payload cimport PayloadTarget, write_payload
from engine.core.negotiation._planner cimport NOBODY, Plan, Step
from engine.core.negotiation._signature cimport NAMED_FORMS, is_unnamed, sequence_of, set_any_sequence_key


ctypedef map[uint64_t, Request*].iterator SequenceIterator


@cython.final
cdef class Announcer:
    def __cinit__(self, Planner planner, int rank, size_t sequence_limit=0, int64_t record_limit=0):
        """A limit of 0 is chosen so that a round of many ranks stays near 1 MiB."""
        self.planner = planner
        self.rank = rank
        self.record_limit = record_limit or max(min((1 << 20) // planner.size // 8 * 8, 16384), 512)
        self.sequence_limit = sequence_limit or self.record_limit // 32
        self.payload_rules.limits = [self.record_limit] * 5
        self.payload_rules.may_reduce, self.payload_rules.global_rank = True, rank

    cdef int64_t message_limit(self) noexcept nogil:
        cdef int64_t words = (self.planner.cache.capacity + 63) // 64
        return sizeof(Header) + 8 * (words + self.sequence_limit) + self.record_limit

    cdef bint is_idle(self) noexcept nogil:
        """An idle rank can ignore the others' rounds, because nothing can be planned without it."""
        return self.pending == 0 and self.arrived.empty()

    cdef int prepare(self) except -1 nogil:
        """Admit what has arrived. Returns whether this rank has something new to announce."""
        cdef size_t i
        while not self.arrived.empty() and self.joining == NULL:
            admit(self, self.arrived.front())
            self.arrived.pop_front()
        for i in range(self.overdue.size() if self.joining == NULL else 0):
            report_overdue(self, self.overdue[i])
        self.overdue.clear()
        return self.has_update or not self.records.empty()

    cdef int64_t compose(self, char* message, char* long_message) except -1 nogil:
        """Write the announcement, and return its length. One past `message_limit` is in the second buffer."""
        cdef Header* header = <Header*>message
        cdef uint64_t* words = <uint64_t*>(header + 1)
        cdef uint32_t count = write_words(self, words)
        cdef uint32_t sequences = 0 if self.by_sequence.empty() else write_sequences(self, words + count)
        cdef char* rest = <char*>(words + count + sequences)
        cdef Request* only = only_request(self, words, count)
        cdef int64_t length = min(<int64_t>(self.records.size() - self.records_sent), self.record_limit)
        cdef PayloadTarget to
        header[0] = Header(self.first_word, count, sequences, 0)
        if only != NULL:
            to = PayloadTarget(rest, message + self.message_limit() - rest, long_message + (rest - message))
            length = header.payload_bytes = write_payload(only, &self.payload_rules, to)
            if length > to.room and long_message != message:
                memcpy(long_message, message, rest - message)
        elif length:
            memcpy(rest, self.records.data() + self.records_sent, length)
            self.records_sent += length
            if self.records_sent == self.records.size():
                self.records.clear()
                self.records_sent = 0
        self.has_update = False
        return rest + length - message

    cdef int apply_plan(self) except -1 nogil:
        """Move the requests that the latest plan names to `planned`, and follow the cache's changes."""
        cdef Plan* plan = &self.planner.plan
        cdef uint64_t sequence
        cdef size_t i
        cdef int slot
        self.planned.clear()
        for i in range(plan.steps.size()):
            self.planned.push_back(take_planned(self, &plan.steps[i]))
            self.pending -= self.planned.back() != NULL
        for slot in plan.dropped:
            describe_slot(self, slot)
        for sequence in plan.contested:
            if self.by_sequence.count(sequence):
                describe(self, take_unnamed(self, sequence))
        if self.by_sequence.size() and (plan.has_records or plan.steps.size() or plan.contested.size()):
            self.has_update = True  # more sequence numbers may fit, or those listed may need describing
        if plan.last_joined != NOBODY:
            self.joining.last_joined = plan.last_joined
            self.planned.push_back(self.joining)
            self.joining = NULL
            self.pending -= 1
        return 0


cdef int admit(Announcer self, Request* request) except -1 nogil:
    self.pending += 1
    self.has_update = True
    if request.kind == JOIN:
        return join(self, request)
    if is_unnamed(request.key):
        request.slot = NO_SLOT
        self.by_sequence[sequence_of(request.key)] = request
        return 0

    if request.serial == 0 or serial_of(self.planner.cache, request.slot) != request.serial:
        request.slot = self.planner.cache.find(request.key)
        request.serial = serial_of(self.planner.cache, request.slot)
    cdef int slot = request.slot
    if slot == NO_SLOT:
        return describe(self, request)
    if request.matched != request.serial:
        if self.planner.cache.entries[slot].signature.get().encoded != request.signature:
            return describe(self, request)
        request.matched = request.serial
    cdef uint32_t word = slot // 64
    if word >= self.bits.size():
        self.bits.resize(word + 1)
        self.by_slot.resize((word + 1) * 64)
    if self.first_word == self.end_word:
        self.first_word = self.end_word = word
    self.first_word = min(self.first_word, word)
    self.end_word = max(self.end_word, word + 1)
    self.bits[word] |= <uint64_t>1 << (slot % 64)
    self.by_slot[slot] = request
    return 0


cdef int join(Announcer self, Request* request) except -1 nogil:
    """The planner ignores a joined rank's bits and sequence numbers, so describe those requests first."""
    cdef string no_key
    cdef int slot
    for slot in range(self.first_word * 64, self.end_word * 64):
        describe_slot(self, slot)
    while not self.by_sequence.empty():
        describe(self, take_unnamed(self, deref(self.by_sequence.begin()).first))
    self.joining = request
    return add_record(self, JOINED, no_key, <char*>&request.submitted_at, sizeof(int64_t))


cdef int report_overdue(Announcer self, const string& key) except -1 nogil:
    """Describe every request of this name, whatever its collective, and say which one is waited on."""
    cdef int form
    self.scratch_key = key
    if is_unnamed(key) and self.by_sequence.count(sequence_of(key)):
        describe(self, take_unnamed(self, sequence_of(key)))
    for form in range(0 if is_unnamed(key) else NAMED_FORMS):
        self.scratch_key[0] = form
        describe_slot(self, self.planner.cache.find(self.scratch_key))
    if self.described.count(key):
        add_record(self, WAITING, key, "", 0)
    return 0


cdef int add_record(
    Announcer self, RecordType type, const string& key, const char* body, size_t body_bytes
) except -1 nogil:
    cdef RecordHead head = RecordHead(type, key.size(), body_bytes)
    self.records.append(<char*>&head, sizeof(head))
    self.records.append(key)
    self.records.append(body, body_bytes)
    return 0


cdef int describe(Announcer self, Request* request) except -1 nogil:
    cdef string no_key
    self.described[request.key] = request
    if request.call_site != NULL:
        add_record(self, CALL_SITE, no_key, request.call_site, strlen(request.call_site))
    return add_record(self, DESCRIBE, request.key, request.signature.data(), request.signature.size())


cdef int describe_slot(Announcer self, int slot) except -1 nogil:
    cdef Request* request = take_slot(self, slot)
    return 0 if request == NULL else describe(self, request)


cdef inline Request* take_slot(Announcer self, int slot) noexcept nogil:
    if <size_t>slot >= self.by_slot.size():
        return NULL
    cdef Request* request = self.by_slot[slot]
    self.by_slot[slot] = NULL
    self.bits[slot // 64] &= ~(<uint64_t>1 << (slot % 64))
    return request


cdef Request* take_unnamed(Announcer self, uint64_t sequence) noexcept nogil:
    cdef SequenceIterator found = self.by_sequence.find(sequence)
    if found == self.by_sequence.end():
        return NULL
    cdef Request* request = deref(found).second
    self.by_sequence.erase(found)
    return request


cdef bint covers_request(Announcer self, const Step* step, const Request* request) noexcept nogil:
    """False if the step refuses the request's name before its description has reached the planner."""
    cdef const Refusal* refusal = step.refusal.get()
    cdef const Submission* submission
    cdef size_t i
    if refusal == NULL or refusal.submissions.empty():
        return True
    for i in range(refusal.submissions.size()):
        submission = &refusal.submissions[i]
        if submission.rank == self.rank and submission.signature.get().encoded == request.signature:
            return True
    return False


cdef Request* take_planned(Announcer self, const Step* step) noexcept nogil:
    if step.hit and is_unnamed(step.key):
        return take_unnamed(self, sequence_of(step.key))
    if step.hit:
        return take_slot(self, step.slot)
    cdef unordered_map[string, Request*].iterator found = self.described.find(step.key)
    if found == self.described.end() or not covers_request(self, step, deref(found).second):
        return NULL
    cdef Request* request = deref(found).second
    self.described.erase(found)
    return request


cdef uint32_t write_words(Announcer self, uint64_t* target) noexcept nogil:
    while self.first_word < self.end_word and self.bits[self.first_word] == 0:
        self.first_word += 1
    while self.first_word < self.end_word and self.bits[self.end_word - 1] == 0:
        self.end_word -= 1
    cdef uint32_t i, count = self.end_word - self.first_word
    for i in range(count):
        target[i] = self.bits[self.first_word + i]
    return count


cdef int write_sequences(Announcer self, uint64_t* target) except -1 nogil:
    """List the first cached unnamed requests. Describe any that is not cached, or that a peer describes."""
    cdef SequenceIterator sequence = self.by_sequence.begin()
    cdef Request* request
    cdef size_t count = 0
    while sequence != self.by_sequence.end() and count < self.sequence_limit:
        request = deref(sequence).second
        if request.slot == NO_SLOT or serial_of(self.planner.cache, request.slot) != request.serial:
            set_any_sequence_key(&self.scratch_key, request.signature)
            request.slot = self.planner.cache.find(self.scratch_key)
            request.serial = serial_of(self.planner.cache, request.slot)
        if request.slot == NO_SLOT or self.planner.submissions.count(request.key):
            describe(self, request)
            sequence = self.by_sequence.erase(sequence)
        else:
            target[count] = deref(sequence).first << SLOT_BITS | request.slot
            count += 1
            preincrement(sequence)
    return count


cdef Request* only_request(Announcer self, const uint64_t* words, uint32_t count) noexcept nogil:
    """The request that may send a payload, if it is cached and nothing else is pending."""
    if self.pending != 1 or not self.records.empty():
        return NULL
    if count:
        return self.by_slot[self.first_word * 64 + lowest_bit(words[0])]
    return <Request*>NULL if self.by_sequence.empty() else deref(self.by_sequence.begin()).second
