"""The progress loop: submitting requests, and driving the communicators until a request completes.

A caller that waits runs the loop itself, because a hand-over to another thread costs more than a small
allreduce. The background thread runs it while requests are outstanding and no caller waits. A thread that
leaves the loop with work outstanding wakes the threads that could take over.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint32_t
from libcpp.vector cimport vector

from engine.backends._interface cimport LEFT, NO_FAILURE, Fabric, PeerFailure
from engine.backends._sync cimport (
    add, coarse_ns, cpu_relax, doorbell_arm, doorbell_ring, doorbell_wait, load, monotonic_ns, sched_yield,
    store,
)
from engine.core.execution._advancing cimport advance_comms, call_back, progress_once
from engine.core.execution._communicator cimport push
from engine.core.execution._communicator_table cimport call_back_all, crash, halt_for, lock, unlock
from engine.core.negotiation._signature cimport is_unnamed

from threading import get_native_id

from engine._errors import FORKED


cdef enum:
    US = 1000
    MS = 1000 * US
    CHECK_NS = 100 * MS  # between checks for failed peers and, in a caller, for signals
    OVERDUE_NS = 1000 * MS
    MOVES_PER_CLOCK_READ = 16
    BRIEF_PASSES = 128  # a few microseconds of waiting
    BRIEF_MOVES = 6


@cython.final
cdef class Progress(CommunicatorTable):
    def __cinit__(self, Fabric fabric):
        self.waiters = {}
        cdef bint oversubscribed = fabric.ranks_on_machine > fabric.cores  # then a peer may need our core
        self.caller_policy = SpinPolicy(0 if oversubscribed else 10 * US, 2 * MS)
        cdef bint is_local = fabric.ranks_on_machine == fabric.size
        self.tries_briefly = is_local and not oversubscribed and not fabric.must_poll
        self.has_spare_core = 2 * fabric.ranks_on_machine <= fabric.cores
        if self.has_spare_core:
            self.background_policy = SpinPolicy(10 * US, 200 * US)
        else:
            # The thread competes with the framework for a core, so it runs seldom and does much each time.
            self.background_policy = SpinPolicy(0, 0) if oversubscribed else SpinPolicy(30 * US, 30 * US)
            self.gather_ns = 500 * US

    def stop(self):
        """Fail what is in flight, close the communicators, and let the background thread end."""
        cdef Communicator comm
        lock(self)
        cdef bint abandons_peers = any([comm.owes_gpu_work() for comm in self.comms])
        if abandons_peers and not self.halted:  # a peer that waits in a kernel cannot see that it has left
            self.fabric.report(PeerFailure(LEFT, self.fabric.rank))
        halt_for(self, "the engine was shut down before the operation completed", abandons_peers)
        unlock(self)
        call_back_all(self)
        store[int](&self.stopping, 1)
        doorbell_ring(&self.work_doorbell)
        for comm in self.comms:
            comm.gpus.begin_closing()
        for comm in self.comms:
            comm.gpus.close()
            comm.backend.close(False)

    def disown(self):
        """Halt in a forked child, which has neither the background thread nor the shared memory."""
        self.failure.kind = NO_FAILURE
        self.reason = FORKED
        self.halted = 1
        self.driving = self.queued = 0  # the threads that had the lock, or wanted it, are gone
        self.fabric.doorbell = &self.work_doorbell

    cdef void submit(self, Communicator comm, Request* request, bint will_wait) noexcept nogil:
        if load(&self.halted):
            return
        add[int64_t](&self.outstanding, 1)
        request.since = monotonic_ns() if load(&self.tracing) else coarse_ns()
        push(comm, request)
        if not will_wait:
            if not load(&comm.in_round):
                doorbell_ring(self.fabric.doorbell)
            if not load(&self.callers):
                doorbell_ring(&self.work_doorbell)

    cdef bint submit_watched(self, Communicator comm, Request* request) noexcept nogil:
        """Submit a request that has an `on_over` callback.

        Returns False if the engine has halted, and then the callback is never made.
        """
        self.watching.lock()
        cdef bint running = not load(&self.halted)
        if running:
            self.watched.insert(request)
            self.submit(comm, request, False)
        self.watching.unlock()
        return running

    cdef int poll(self, Request* request) except -1:
        return is_over(self, request)

    cdef int wait_briefly(self, Request* request) except -1:
        """Drive for a few microseconds with the GIL held, and return whether the request is done.

        A small request that is the only one completes in less time than releasing the GIL would take.
        """
        try:
            return self.tries_briefly and not request.on_gpu and drive_briefly(self, request)
        except Exception as error:
            return crash(self, error)

    cdef int wait_without_gil(self, Request* request) except -1 nogil:
        """Drive until it is time to check for signals. If this raises, pass the exception to `crash`."""
        cdef int64_t idle_since = 0
        add[int](&self.callers, 1)
        try:
            return drive(self, request, self.caller_policy, &idle_since)
        finally:
            add[int](&self.callers, -1)
            hand_over(self)

    cdef int wait(self, Communicator comm, Request* request) except -1:
        """Return when the request is done or the engine has halted, or raise what a signal handler does."""
        return 0 if is_over(self, request) else drive_until_over(self, comm, request)


cdef int drive_until_over(Progress self, Communicator comm, Request* request) except -1:
    cdef int64_t idle_since = 0, overdue_at = 0
    add[int](&self.callers, 1)
    try:
        while True:
            try:
                with nogil:
                    drive(self, request, self.caller_policy, &idle_since)
            except Exception as error:
                crash(self, error)
            if is_over(self, request):
                return 0
            PyErr_CheckSignals()
            if overdue_at == 0:
                self.waiters[get_native_id()] = <size_t>request
                overdue_at = monotonic_ns() + OVERDUE_NS - CHECK_NS
            elif 0 < overdue_at <= monotonic_ns():
                overdue_at = -1
                report_overdue(self, comm, request)
    finally:
        add[int](&self.callers, -1)
        hand_over(self)
        if overdue_at:
            self.waiters.pop(get_native_id(), None)


cdef void hand_over(Progress self) noexcept nogil:
    if load(&self.outstanding) and not load(&self.halted):
        doorbell_ring(self.fabric.doorbell)
        if not load(&self.callers):
            doorbell_ring(&self.work_doorbell)


cdef int report_overdue(Progress self, Communicator comm, Request* request) except -1:
    """Tell the planner that a caller has been blocked on the request, so that it can find mismatches."""
    lock(self)
    try:
        if request.key.empty() or is_over(self, request):
            return 0
        if comm.gpus.end or not is_unnamed(request.key):  # those matter only to ranks that capture a graph
            comm.announcer.overdue.push_back(request.key)
    finally:
        unlock(self)
    return 0


# Driving

cdef int drive_briefly(Progress self, Request* request) except -1:
    cdef vector[Request*] finished
    cdef int moves = 0
    for _ in range(BRIEF_PASSES):
        if moves == BRIEF_MOVES or load(&self.outstanding) != 1 or load(&self.halted):
            break
        if advance_comms(self, False, &finished):
            moves += 1
        else:
            cpu_relax()
        if not finished.empty():
            with nogil:
                call_back(self, &finished)
            break
        if load(&request.done):
            return True
    return False


cdef inline int64_t sleep_ns(Progress self, int64_t idle_ns) noexcept nogil:
    if self.fabric.must_poll or load(&self.polls_gpu):
        return min(max(idle_ns // 8, <int64_t>20 * US), <int64_t>MS)
    return CHECK_NS


cdef int drive(Progress self, Request* request, SpinPolicy policy, int64_t* idle_since) except -1 nogil:
    """Run the loop until `is_over`, until a signal arrives, or until it is time to check for signals.

    With nothing to do, the thread spins, then yields, and then sleeps. `idle_since` is 0 while work goes on.
    """
    cdef int64_t check_at = 0, now
    cdef uint32_t ticket, moves = 0
    cdef bint moved
    while not is_over(self, request):
        moved = progress_once(self, False)
        if moved:
            idle_since[0] = 0
            moves += 1
            if moves % MOVES_PER_CLOCK_READ:
                continue
        now = monotonic_ns()
        check_at = check_at or now + CHECK_NS
        if now >= check_at:
            progress_once(self, True)  # other communicators may have kept us from ever sleeping
            break
        if moved:
            continue
        idle_since[0] = idle_since[0] or now
        if now - idle_since[0] < policy.spin_ns:
            cpu_relax()
        elif now - idle_since[0] < policy.awake_ns:
            sched_yield()
        else:
            ticket = doorbell_arm(self.fabric.doorbell)
            if progress_once(self, True):
                idle_since[0] = 0
            elif not is_over(self, request):
                if not doorbell_wait(self.fabric.doorbell, ticket, sleep_ns(self, now - idle_since[0])):
                    break
                if request == NULL and not load(&self.in_round):
                    break  # what woke us starts a round, so let requests gather first
    return 0
