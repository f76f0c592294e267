"""One process set's way from submitted requests to results: a round, its plan, the next round."""

cimport cython

from engine.backends._adasum cimport Adasum
from engine.backends._gpu cimport GpuBackend
from engine.backends._interface cimport BLOCKED, IDLE, MOVED, Fabric
from engine.backends._reduction cimport FLOAT64, SUM
from engine.backends._sync cimport exchange, release, store
from engine.core._kernels cimport make_reduction

from engine.core._kernels import LEVELS


@cython.final
cdef class Lane:
    """It never blocks, so one thread can serve overlapping process sets in any order."""

    @staticmethod
    def open(Fabric fabric, list ranks, settings, bint on_one_machine):
        """Every rank calls this for every set, in one order. Ranks outside the set get None."""
        cdef Lane lane = Lane()
        lane.planner = Planner(len(ranks), settings.cache_capacity)
        lane.announcer = Announcer(lane.planner, ranks.index(fabric.rank) if fabric.rank in ranks else -1)
        lane.backend = fabric.connect(ranks, lane.announcer.message_limit())
        if lane.backend is None:
            return None
        lane.announcer.sends_payloads = not lane.backend.forbids_payloads
        cdef int level = LEVELS.index(settings.simd)
        cdef Adasum adasum = Adasum()
        adasum.inner, adasum.summing = lane.backend, make_reduction(level, FLOAT64, SUM, 1, 1, len(ranks))
        lane.gpus = Gpus(lane.backend, adasum, ranks, settings, on_one_machine)
        lane.executor = Executor(adasum, lane.gpus, ranks, settings.fusion_threshold, level)
        lane.messages.resize(len(ranks))
        return lane

    def counters(self):
        return {
            "rounds": self.rounds, "hits": self.hits, "misses": self.misses,
            "operations": self.executor.operations,
        }

    cdef bint waits_for_gpu(self) noexcept nogil:
        """Then no bell will ring, and a peer that has left may well have done its part."""
        return self.executor.gpu != NULL and not (<GpuBackend>self.executor.gpu).needs_host

    cdef bint owes_gpu_work(self) noexcept nogil:
        """Whether a peer's GPU may wait for this rank's, now or after the round that it has posted for."""
        return self.gpus.end and (self.posted or self.executor.plan != NULL or self.gpus.are_at_work())

    cdef int close(self, bint unused) except -1:
        self.gpus.close()
        return self.backend.close(unused)

    cdef int drain_inbox(self) except -1 nogil:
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
            reversed_ = reversed_.next
        return 0

    cdef int advance(self) except -1 nogil:
        """Do a bounded amount of work, and return IDLE, BLOCKED or MOVED."""
        cdef int status = BLOCKED
        cdef size_t step
        if self.executor.plan != NULL:
            return self.executor.advance()
        if self.engaged and not self.posted:
            store[int](&self.engaged, False)
        self.drain_inbox()
        if self.announcer.is_idle():
            return IDLE
        if not self.posted:
            # Repeating ourselves is of use only to a peer that has something new.
            if not self.announcer.prepare() and not self.backend.round_opened():
                return BLOCKED
            self.backend.post(self.announcer.compose(self.backend.draft()))
            self.posted = True
            release[int](&self.engaged, True)
            status = MOVED
        if not self.backend.collect(self.messages.data()):
            return status

        self.posted = False
        self.planner.decide(self.messages.data())
        self.announcer.settle()
        self.rounds += 1
        for step in range(self.planner.plan.steps.size()):
            self.hits += self.planner.plan.steps[step].hit
            self.misses += not self.planner.plan.steps[step].hit
        self.executor.begin(&self.planner.plan, &self.announcer.planned, self.planner.announcements.data())
        return MOVED
