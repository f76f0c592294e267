"""Deciding what is ready. Every rank runs this on the same announcements, and so gets the same plan.

There is no I/O here, no clock, and nothing that depends on which rank is asking.
"""

cimport cython
from cython.operator cimport dereference as deref, preincrement
from libc.string cimport memcmp, memcpy
from libcpp.algorithm cimport sort

from engine.core.negotiation._announcement cimport (
    CALL_SITE, DESCRIBE, JOINED, WAITING, RecordHead, lowest_bit, parse_announcement,
)
from engine.core.negotiation._cache cimport NO_SLOT, SLOT_BITS, serial_of
from engine.core.negotiation._signature cimport (
    NAMED_FORMS, Signature, decode, goes_on_despite_joins, is_unnamed, remove_layouts, set_any_sequence_key,
    set_sequence_key,
)


ctypedef unordered_map[string, vector[Submission]].iterator Entry


@cython.final
cdef class Planner:
    def __cinit__(self, int size, int cache_capacity):
        self.size = size
        self.cache = ResponseCache(cache_capacity)
        self.unread.resize(size)
        self.call_sites.resize(size)
        self.joined_at.resize(size)
        self.announcements.resize(size)

    cdef int decide(self, const Message* messages) except -1 nogil:
        """Make `plan` from one announcement of each rank."""
        cdef Plan* plan = &self.plan
        cdef int rank
        for rank in range(self.size):
            if not parse_announcement(messages[rank], &self.announcements[rank]):
                malformed(rank)
        plan.dropped.clear()
        plan.contested.clear()
        plan.has_records = False
        plan.last_joined = NOBODY
        cdef int slot = only_common_slot(self)
        return plan_in_general(self) if slot == NO_SLOT else plan_only_hit(self, slot)


cdef inline int only_common_slot(Planner self) noexcept nogil:
    """The slot of a named request that is all that any rank has announced, if all have sent its payload.

    That is so in most blocking calls, which are short enough for the general search to matter.
    """
    cdef const Announcement* first = &self.announcements[0]
    cdef const Announcement* each
    cdef int rank
    for rank in range(self.size):
        each = &self.announcements[rank]
        if each.header.sequences or each.records.bytes or not each.header.payload_bytes:
            return NO_SLOT
        if each.header.words != 1 or each.header.first_word != first.header.first_word:
            return NO_SLOT
        if each.words[0] != first.words[0]:
            return NO_SLOT
    cdef uint64_t word = first.words[0]
    if self.joined or word == 0 or word & (word - 1) or first.header.first_word >= 1 << (SLOT_BITS - 6):
        return NO_SLOT
    cdef int slot = first.header.first_word * 64 + lowest_bit(word)
    return slot if serial_of(self.cache, slot) else NO_SLOT


cdef inline int plan_only_hit(Planner self, int slot) except -1 nogil:
    self.steps_added = 0
    cdef Step* step = add_step(self, self.cache.entries[slot].signature)
    step.slot, step.hit = slot, True
    self.plan.steps.resize(1)
    self.cache.touch(slot)
    self.plan.is_eager = True
    return 0


cdef int plan_in_general(Planner self) except -1 nogil:
    cdef Plan* plan = &self.plan
    cdef bint all_have_payloads = True
    cdef int rank
    cdef size_t i
    self.steps_added = 0
    self.active.clear()
    self.candidates.clear()
    self.awaited.clear()
    for rank in range(self.size):
        if self.announcements[rank].records.bytes:
            plan.has_records = True
            read_records(self, rank, self.announcements[rank].records)
        if not self.joined_at[rank]:
            self.active.push_back(&self.announcements[rank])
        all_have_payloads = all_have_payloads and self.announcements[rank].header.payload_bytes != 0

    # Hits come first: what follows may give their slots to other keys.
    if not self.active.empty():
        plan_named_hits(self)
        plan_unnamed_hits(self)
    for i in range(self.candidates.size()):
        plan_if_ready(self, self.candidates[i])
    for i in range(self.awaited.size()):
        refuse_if_collectives_differ(self, self.awaited[i])
    if not self.awaited.empty():
        refuse_lone_captures(self)
    if self.joined == self.size:
        finish_join(self)
    plan.steps.resize(self.steps_added)
    plan.is_eager = all_have_payloads and plan.steps.size() == 1 and plan.steps[0].hit
    return 0


cdef int malformed(int rank) except -1 nogil:
    with gil:
        raise ValueError(f"member {rank} of the process set sent a malformed announcement")


# Records

cdef int read_records(Planner self, int rank, Message records) except -1 nogil:
    cdef string* unread = &self.unread[rank]
    cdef size_t at = 0, left
    cdef RecordHead head
    cdef string key
    cdef const char* body
    unread.append(records.data, records.bytes)
    while unread.size() - at >= sizeof(head):
        memcpy(&head, unread.data() + at, sizeof(head))
        left = unread.size() - at - sizeof(head)
        if head.key_bytes > left or head.body_bytes > left - head.key_bytes:
            break
        key.assign(unread.data() + at + sizeof(head), head.key_bytes)
        body = unread.data() + at + sizeof(head) + head.key_bytes
        if self.joined_at[rank]:
            malformed(rank)
        elif head.type == <int>DESCRIBE and head.key_bytes:
            add_submission(self, rank, key, body, head.body_bytes)
        elif head.type == <int>CALL_SITE:
            self.call_sites[rank].reset(new string(body, head.body_bytes))
        elif head.type == <int>WAITING:
            mark_waiting(self, rank, key)
        elif head.type == <int>JOINED and head.body_bytes == sizeof(int64_t):
            mark_joined(self, rank, body)
        else:
            malformed(rank)
        at += sizeof(head) + head.key_bytes + head.body_bytes
    unread.erase(0, at)
    return 0


cdef inline bint is_encoded_as(const Signature* signature, const char* body, size_t bytes) noexcept nogil:
    if signature == NULL or signature.encoded.size() != bytes:
        return False
    return memcmp(signature.encoded.c_str(), body, bytes) == 0


cdef int add_submission(
    Planner self, int rank, const string& key, const char* body, size_t bytes
) except -1 nogil:
    cdef vector[Submission]* submissions = &self.submissions[key]
    cdef Submission submission
    cdef bint is_first = submissions.empty()
    if is_first:
        submissions.reserve(min(self.size, 8))
    submission.rank = rank
    submission.waiting = False
    submission.call_site.swap(self.call_sites[rank])
    if not submissions.empty() and is_encoded_as(submissions.front().signature.get(), body, bytes):
        submission.signature = submissions.front().signature
    elif is_encoded_as(self.latest.get(), body, bytes):
        submission.signature = self.latest
    else:
        decode(body, bytes, &submission.signature)
        self.latest = submission.signature
    submissions.push_back(submission)
    # Ranks that hold the key as a bit see it dropped, and describe it too.
    cdef int slot = self.cache.find(key) if is_first else NO_SLOT
    if slot != NO_SLOT:
        self.cache.drop(slot, &self.plan.dropped)
    if <int>submissions.size() + self.joined >= self.size:
        self.candidates.push_back(key)
    return 0


cdef int mark_waiting(Planner self, int rank, const string& key) except -1 nogil:
    cdef Entry entry = self.submissions.find(key)
    cdef size_t i
    if entry != self.submissions.end():
        for i in range(deref(entry).second.size()):
            if deref(entry).second[i].rank == rank:
                deref(entry).second[i].waiting = True
        self.awaited.push_back(key)
    return 0


cdef int list_keys(Planner self, vector[string]* keys) except -1 nogil:
    """List the keys that have submissions, sorted, since a hash table's order could differ between hosts."""
    cdef Entry entry = self.submissions.begin()
    while entry != self.submissions.end():
        keys.push_back(deref(entry).first)
        preincrement(entry)
    sort(keys.begin(), keys.end())
    return 0


cdef int mark_joined(Planner self, int rank, const char* body) except -1 nogil:
    cdef int64_t time = 0
    cdef vector[string] keys
    list_keys(self, &keys)
    memcpy(&time, body, sizeof(time))
    self.joined_at[rank] = max(time, 1)
    self.joined += 1
    self.candidates.insert(self.candidates.end(), keys.begin(), keys.end())
    self.awaited.insert(self.awaited.end(), keys.begin(), keys.end())
    return 0


# Steps

cdef inline Step* add_step(Planner self, const SignaturePtr& signature) except NULL nogil:
    """This overwrites a step of the plan before, which in a training loop mostly has the same signature."""
    if self.steps_added == self.plan.steps.size():
        self.plan.steps.emplace_back()
    cdef Step* step = &self.plan.steps[self.steps_added]
    self.steps_added += 1
    step.signature = signature
    step.slot, step.hit = NO_SLOT, False
    step.key.clear()
    step.refusal.reset()
    return step


cdef int refuse_without_joined(
    Planner self, Step* step, const vector[Submission]* submissions
) except -1 nogil:
    cdef int rank
    cdef vector[char] has_submitted
    cdef size_t i
    if goes_on_despite_joins(step.signature.get().head):
        return 0
    has_submitted.resize(self.size)
    for i in range(submissions.size() if submissions != NULL else 0):
        has_submitted[submissions[0][i].rank] = True
    step.refusal.reset(new Refusal())
    for rank in range(self.size):
        if self.joined_at[rank] and not has_submitted[rank]:
            step.refusal.get().joined.push_back(rank)
    return 0


cdef Step* add_hit(Planner self, int slot) except NULL nogil:
    cdef Step* step = add_step(self, self.cache.entries[slot].signature)
    step.hit = True
    self.cache.touch(slot)
    if self.joined:
        refuse_without_joined(self, step, NULL)
    return step


cdef int plan_named_hits(Planner self) except -1 nogil:
    cdef int64_t first = 0, end = 1 << (SLOT_BITS - 6), at
    cdef uint64_t word
    cdef size_t i
    cdef int slot
    for i in range(self.active.size()):
        first = max(first, <int64_t>self.active[i].header.first_word)
        end = min(end, <int64_t>self.active[i].header.first_word + self.active[i].header.words)
    for at in range(first, end):
        word = ~<uint64_t>0
        for i in range(self.active.size()):
            word &= self.active[i].words[at - self.active[i].header.first_word]
        while word:
            slot = at * 64 + lowest_bit(word)
            word &= word - 1
            if serial_of(self.cache, slot):
                add_hit(self, slot).slot = slot
    return 0


cdef int plan_unnamed_hits(Planner self) except -1 nogil:
    """Intersect the ranks' lists of sequence numbers, which are sorted."""
    cdef const Announcement* other
    cdef uint64_t listed, sequence
    cdef bint contested
    cdef size_t position, i
    cdef int slot
    cdef string key
    if self.active[0].header.sequences == 0:
        return 0
    self.cursors.assign(self.active.size(), 0)
    for position in range(self.active[0].header.sequences):
        listed = self.active[0].sequences[position]
        sequence = listed >> SLOT_BITS
        slot = listed & ((1 << SLOT_BITS) - 1)
        contested = False
        for i in range(1, self.active.size()):
            other = self.active[i]
            while (
                self.cursors[i] < other.header.sequences
                and other.sequences[self.cursors[i]] >> SLOT_BITS < sequence
            ):
                self.cursors[i] += 1
            if (
                self.cursors[i] == other.header.sequences
                or other.sequences[self.cursors[i]] >> SLOT_BITS != sequence
            ):
                break
            contested = contested or other.sequences[self.cursors[i]] != listed
        else:
            set_sequence_key(&key, sequence)
            if contested:
                self.plan.contested.push_back(sequence)
            elif serial_of(self.cache, slot) and not self.submissions.count(key):
                add_hit(self, slot).key = key
    return 0


cdef int check_are_distinct(Planner self, const vector[Submission]* submissions) except -1 nogil:
    """Refuse two submissions from one rank, or the request would run on a rank that has not made it."""
    cdef vector[char] has_submitted
    cdef size_t i
    has_submitted.resize(self.size)
    for i in range(submissions.size()):
        if has_submitted[submissions[0][i].rank]:
            malformed(submissions[0][i].rank)
        has_submitted[submissions[0][i].rank] = True
    return 0


cdef int agree_without_layouts(const vector[Submission]* submissions, SignaturePtr* common) except -1 nogil:
    """Ranks whose tensors differ only in their layouts all go through the elements in row-major order.

    Such a request is never cached, since no one signature is every rank's.
    """
    cdef string first = submissions[0][0].signature.get().encoded, other
    cdef size_t i
    remove_layouts(&first)
    for i in range(1, submissions.size()):
        other = submissions[0][i].signature.get().encoded
        remove_layouts(&other)
        if other != first:
            return False
    decode(first.data(), first.size(), common)
    return True


cdef int plan_if_ready(Planner self, const string& key) except -1 nogil:
    cdef Entry entry = self.submissions.find(key)
    if entry == self.submissions.end():
        return 0
    cdef vector[Submission]* submissions = &deref(entry).second
    cdef int accounted = self.joined
    cdef bint agreed = True
    cdef size_t i
    for i in range(submissions.size()):
        accounted += not self.joined_at[submissions[0][i].rank]
        agreed = agreed and submissions[0][i].signature == submissions.front().signature
    if accounted < self.size:
        return 0
    check_are_distinct(self, submissions)

    cdef Step* step = add_step(self, submissions.front().signature)
    cdef string cache_key
    step.key = key
    if not agreed and not agree_without_layouts(submissions, &step.signature):
        step.refusal.reset(new Refusal())
        step.refusal.get().submissions = submissions[0]
    elif <int>submissions.size() < self.size:
        refuse_without_joined(self, step, submissions)
    if agreed and is_unnamed(key):
        set_any_sequence_key(&cache_key, step.signature.get().encoded)
    if agreed:
        self.cache.insert(cache_key if is_unnamed(key) else key, step.signature, &self.plan.dropped)
    self.submissions.erase(entry)
    return 0


cdef bint are_all_blocked(Planner self, const vector[char]& blocked) noexcept nogil:
    """A rank that has joined counts as blocked."""
    cdef int rank
    for rank in range(self.size):
        if not blocked[rank] and not self.joined_at[rank]:
            return False
    return True


cdef int refuse_if_collectives_differ(Planner self, string key) except -1 nogil:
    """Refuse a name that every rank is blocked on, some as one collective and some as another.

    Collectives have separate names, so `allreduce(name="x")` on one rank and `broadcast(name="x")`
    on another are not at odds while either rank may still submit the other one.
    """
    cdef vector[Entry] entries
    cdef vector[char] blocked
    cdef shared_ptr[Refusal] refusal
    cdef Entry entry
    cdef Submission submission
    cdef Step* step
    cdef int form
    if is_unnamed(key):
        return 0
    for form in range(NAMED_FORMS):
        key[0] = form
        entry = self.submissions.find(key)
        if entry != self.submissions.end():
            entries.push_back(entry)
    if entries.size() < 2:
        return 0

    blocked.resize(self.size)
    refusal.reset(new Refusal())
    for entry in entries:
        for submission in deref(entry).second:
            blocked[submission.rank] |= submission.waiting
            refusal.get().submissions.push_back(submission)
    if not are_all_blocked(self, blocked):
        return 0
    for entry in entries:
        step = add_step(self, deref(entry).second.front().signature)
        step.key = deref(entry).first
        step.refusal = refusal
        self.submissions.erase(entry)
    return 0


cdef int refuse_lone_captures(Planner self) except -1 nogil:
    """If every rank is blocked, refuse what some have captured in a graph: the others never will."""
    cdef vector[char] blocked = vector[char](self.size)
    cdef vector[Entry] captured
    cdef Refusal waits
    cdef vector[string] keys
    cdef Entry entry
    cdef Submission submission
    cdef Step* step
    cdef size_t i
    list_keys(self, &keys)
    for i in range(keys.size()):
        entry = self.submissions.find(keys[i])
        for submission in deref(entry).second:
            if submission.signature.get().head.captured and (captured.empty() or captured.back() != entry):
                captured.push_back(entry)
            if submission.waiting and not blocked[submission.rank]:
                blocked[submission.rank] = True
                waits.elsewhere.push_back(submission)
                waits.elsewhere_keys.push_back(deref(entry).first)
    if not are_all_blocked(self, blocked):
        return 0
    for entry in captured:
        step = add_step(self, deref(entry).second.front().signature)
        step.key = deref(entry).first
        step.refusal.reset(new Refusal())
        step.refusal.get()[0] = waits
        step.refusal.get().submissions = deref(entry).second
        self.submissions.erase(entry)
    return 0


cdef int finish_join(Planner self) except -1 nogil:
    cdef int rank, last = 0
    for rank in range(self.size):
        if self.joined_at[rank] >= self.joined_at[last]:
            last = rank
    self.plan.last_joined = last
    self.joined_at.assign(self.size, 0)
    self.joined = 0
    return 0
