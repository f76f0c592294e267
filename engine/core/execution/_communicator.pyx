"""The state of one process set: its negotiation, its executor and its back ends.

A communicator alternates between a round of negotiation and carrying out the plan that the round gives.
"""

cimport cython
from cython.operator cimport dereference as deref, preincrement
from libc.stdint cimport uint64_t
from libcpp.map cimport map
from libcpp.string cimport string
from libcpp.unordered_map cimport unordered_map

from engine.backends._adasum cimport Adasum
from engine.backends._gpu cimport GpuBackend
from engine.backends._interface cimport BARRIER, BLOCKED, IDLE, MOVED, Fabric
from engine.backends._reduction cimport FLOAT64, SUM
from engine.backends._sync cimport exchange, release, store
from engine.core.execution._kernels cimport make_reduction
from engine.core.monitoring._recorder cimport SUBMITTED
from engine.core.negotiation._merging cimport merge_announcements
from engine.core.negotiation._payload cimport PayloadRules

from engine.core.execution._kernels import LEVELS


cdef enum:
    MOST_LISTED = 4096


@cython.final
cdef class Communicator:
    """No method blocks, so one thread can serve overlapping process sets in any order."""

    @staticmethod
    def open(Fabric fabric, list ranks, int64_t number, bint is_pair, settings):
        """The arguments are those of `Fabric.connect`. Names never repeat in a pair, so it has no cache."""
        cdef Communicator comm = Communicator()
        comm.ranks, comm.number = ranks, number
        comm.planner = Planner(len(ranks), 0 if is_pair else settings.cache_capacity)
        comm.announcer = Announcer(comm.planner, ranks.index(fabric.rank))
        comm.backend = fabric.connect(ranks, comm.announcer.message_limit(), number, is_pair)
        comm.backend.merge = merge_announcements
        cdef PayloadRules* rules = &comm.announcer.payload_rules
        for kind in range(<int>BARRIER):
            rules.limits[kind] = comm.backend.payload_limits[kind] or rules.limits[kind]
        rules.may_reduce, rules.global_rank = not comm.backend.forbids_payloads, fabric.rank
        rules.sends_addresses = comm.backend.uses_addresses
        cdef int level = LEVELS.index(settings.simd)
        cdef Adasum adasum = Adasum()
        adasum.inner, adasum.summing = comm.backend, make_reduction(level, FLOAT64, SUM, 1, 1, len(ranks))
        comm.gpus = Gpus(comm.backend, adasum, ranks, is_pair, settings)
        comm.executor = Executor(adasum, comm.gpus, ranks, settings, level)
        comm.recorder = comm.executor.recorder
        comm.messages.resize(len(ranks))
        return comm

    def counters(self):
        return {
            "rounds": self.rounds, "hits": self.hits, "misses": self.misses,
            "operations": self.executor.operations,
        }

    def traffic(self):
        return self.backend.traffic()

    cdef bint waits_for_gpu(self) noexcept nogil:
        """Whether only the GPU holds it up. No doorbell rings for that, and no peer's host is needed."""
        return self.executor.gpu != NULL and not (<GpuBackend>self.executor.gpu).needs_host

    cdef bint owes_gpu_work(self) noexcept nogil:
        """Whether a peer's GPU may wait for this rank's, now or after the round that it has posted for."""
        return self.gpus.end and (self.posted or self.executor.plan != NULL or self.gpus.are_at_work())

    cdef int drain_inbox(self) except -1 nogil:
        """Hand new requests to the announcer in the order of their submission. The inbox is a stack."""
        cdef Request* reversed_ = NULL
        cdef Request* request = NULL
        cdef Request* following
        if load(&self.inbox) != NULL:
            request = exchange(&self.inbox, request)
        while request != NULL:
            following = request.next
            request.next = reversed_
            reversed_ = request
            request = following
        while reversed_ != NULL:
            self.announcer.arrived.push_back(reversed_)
            if self.recorder.tracing:
                self.recorder.trace(SUBMITTED, reversed_)
            reversed_ = reversed_.next
        return 0

    cdef int list_pending(self, vector[PendingRequest]* listed, int64_t before) except -1 nogil:
        """List the requests that were submitted before that time, up to a limit of some thousands."""
        cdef map[uint64_t, Request*].iterator sequence = self.announcer.by_sequence.begin()
        cdef unordered_map[string, Request*].iterator described = self.announcer.described.begin()
        cdef size_t i
        self.drain_inbox()
        for i in range(self.announcer.planned.size()):
            add_pending(listed, self.announcer.planned[i], before, True)
        add_pending(listed, self.announcer.joining, before, False)
        for _ in range(min(self.announcer.by_sequence.size(), <size_t>MOST_LISTED)):
            add_pending(listed, deref(sequence).second, before, False)
            preincrement(sequence)
        for _ in range(min(self.announcer.described.size(), <size_t>MOST_LISTED)):
            add_pending(listed, deref(described).second, before, False)
            preincrement(described)
        for i in range(self.announcer.first_word * 64, self.announcer.end_word * 64):
            add_pending(listed, self.announcer.by_slot[i], before, False)
        for i in range(min(self.announcer.arrived.size(), <size_t>MOST_LISTED)):
            add_pending(listed, self.announcer.arrived[i], before, False)
        return 0

    cdef int advance(self) except -1 nogil:
        """Do a bounded amount of work, and return IDLE, BLOCKED or MOVED."""
        cdef int status = BLOCKED
        cdef size_t step
        if self.executor.plan != NULL:
            return self.executor.advance()
        if self.in_round and not self.posted:
            store[int](&self.in_round, False)
        self.drain_inbox()
        if self.announcer.is_idle() and not self.listens:
            return IDLE
        if not self.posted:
            # Announcing the same again is of use only if a peer has opened a round with something new.
            if not self.announcer.prepare() and not self.backend.round_opened():
                return BLOCKED
            self.backend.post(
                self.announcer.compose(self.backend.send_buffer(), self.backend.long_send_buffer())
            )
            self.posted = True
            release[int](&self.in_round, True)
            status = MOVED
        if not self.backend.collect(self.messages.data()):
            return status

        self.posted = False
        self.planner.decide(self.messages.data())
        self.announcer.apply_plan()
        self.rounds += 1
        self.executor.completed += self.listens
        self.listens = False
        self.recorder.note_plan(&self.announcer.planned)
        for step in range(self.planner.plan.steps.size()):
            self.hits += self.planner.plan.steps[step].hit
            self.misses += not self.planner.plan.steps[step].hit
        self.executor.begin(&self.planner.plan, &self.announcer.planned, self.planner.announcements.data())
        return MOVED


cdef inline int add_pending(
    vector[PendingRequest]* listed, Request* request, int64_t before, bint is_running
) except -1 nogil:
    cdef string site
    if request != NULL and request.since <= before and listed.size() < MOST_LISTED:
        if request.call_site != NULL:
            site.assign(request.call_site)
        listed.push_back(
            PendingRequest(<size_t>request, request.since, is_running, request.key, request.signature, site)
        )
    return 0
