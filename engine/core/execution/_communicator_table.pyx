"""A rank's communicators, the lock that guards them, and halting them after a failure or at shutdown."""

from libc.stdint cimport INT64_MAX
from libc.stdio cimport fprintf, stderr

from engine.backends._interface cimport INTERNAL_ERROR, LOST_NCCL, FailureKind
from engine.backends._sync cimport add, doorbell_ring, exchange, load, monotonic_ns, sched_yield, store
from engine.core.calls._stream_order cimport release_soon
from engine.core.execution._communicator cimport Communicator

from engine._errors import EngineError, log, own_failure
from engine.core.calls._error_messages import peer_error


cdef enum:
    MS = 1_000_000
    DRAIN_NS = 2000 * MS  # for the GPUs to let go of the tensors after an abort


cdef class CommunicatorTable:
    def __cinit__(self, Fabric fabric):
        self.explain = peer_error
        self.fabric = fabric
        self.comms = []

    def add_comm(self, Communicator comm):
        lock(self)
        try:
            self.comms.append(comm)
            list_comms(self)
        finally:
            unlock(self)

    def remove_comm(self, Communicator comm, bint unused):
        """This rank must have no request in flight on it. `unused` says that no other rank has one."""
        lock(self)
        try:
            self.comms.remove(comm)
            list_comms(self)
            comm.backend.close(unused)
        finally:
            unlock(self)
        comm.gpus.close()  # without the lock, since NCCL may wait for the peers

    def in_flight(self, Communicator comm):
        lock(self)
        count = comm.submitted - comm.executor.completed or comm.gpus.are_at_work()
        unlock(self)
        return count

    def gpus_are_at_work(self, Communicator comm):
        lock(self)
        at_work = not self.halted and comm.gpus.are_at_work()
        unlock(self)
        return bool(at_work)

    @property
    def has_halted(self):
        return bool(load(&self.halted))

    def check(self):
        if load(&self.halted):
            raise self.error()

    def report(self, FailureKind kind):
        """Halt the whole job, for a reason that this rank has found."""
        with nogil:
            self.fabric.report(PeerFailure(kind, self.fabric.rank))

    def fail(self, error):
        """Halt the whole job, since work that the communicators depend on has raised on this rank."""
        lock(self)
        if self.halted:
            unlock(self)
            return
        crash(self, error)
        log(self.reason)  # the program may be ended before its next call

    cdef object error(self):
        """Why the engine has halted."""
        if self.reason is not None:
            return EngineError(self.reason)
        cdef Communicator comm
        detail = ""
        if self.failure.kind == LOST_NCCL and self.failure.rank == self.fabric.rank:
            detail = "".join([comm.gpus.failure() for comm in self.comms])
        return self.explain(self.failure.kind, self.failure.rank, detail)


cdef int list_comms(CommunicatorTable self) except -1:
    cdef vector[PyObject*] listed
    for comm in self.comms:
        listed.push_back(<PyObject*>comm)
    self.listing.lock()
    self.borrowed_comms.swap(listed)
    self.listing.unlock()
    return 0


# The lock

cdef void lock(CommunicatorTable self) noexcept:
    """Take the lock. Waiting for the GIL while queued for it would stop progress, so this never does."""
    cdef int64_t deadline
    cdef bint is_taken
    while True:
        deadline = monotonic_ns() + MS
        add[int](&self.queued, 1)
        is_taken = exchange[int](&self.driving, 1)
        while is_taken and monotonic_ns() < deadline:
            sched_yield()
            is_taken = exchange[int](&self.driving, 1)
        add[int](&self.queued, -1)
        if not is_taken:
            return
        doorbell_ring(self.fabric.doorbell)
        with nogil:  # the holder may need it
            sched_yield()


cdef void unlock(CommunicatorTable self) noexcept nogil:
    store[int](&self.driving, 0)
    doorbell_ring(self.fabric.doorbell)


# Halting, with the lock held

cdef void abort_gpus(CommunicatorTable self) noexcept nogil:
    """This must precede the halt, because frameworks free the tensors as soon as they see that."""
    cdef int64_t deadline = monotonic_ns() + DRAIN_NS
    cdef bint at_work = False
    cdef PyObject* comm
    for comm in self.borrowed_comms:
        at_work |= (<Communicator>comm).gpus.are_at_work()
        (<Communicator>comm).gpus.abort()
    if at_work:  # the program may be past its last call, and would never hear of it
        fprintf(
            stderr, "engine: rank %d has aborted its collectives on the GPU; any unfinished result is NaN\n",
            self.fabric.rank,
        )
    for comm in self.borrowed_comms:
        (<Communicator>comm).gpus.drain(deadline)
    if at_work:
        release_soon()


cdef void halt(CommunicatorTable self, bint aborting) noexcept nogil:
    cdef PyObject* comm
    if aborting:
        abort_gpus(self)
    self.fabric.mark_halted()
    for comm in self.borrowed_comms:
        (<Communicator>comm).list_pending(&(<Communicator>comm).left_pending, INT64_MAX)
    store[int](&self.halted, 1)
    doorbell_ring(self.fabric.doorbell)


cdef int halt_for(CommunicatorTable self, str reason, bint aborting) except -1:
    if not self.halted:
        self.reason = reason
        with nogil:
            halt(self, aborting)
    return 0


cdef int crash(CommunicatorTable self, error) except -1:
    """Halt the job after an exception in the progress loop. The lock is still held, and this releases it."""
    self.fabric.report(PeerFailure(INTERNAL_ERROR, self.fabric.rank))
    halt_for(self, own_failure(self.fabric.rank, error), True)
    unlock(self)
    call_back_all(self)
    return 0


# After a halt, without the lock

cdef void call_back_all(CommunicatorTable self) noexcept nogil:
    cdef unordered_set[Request*] watched
    cdef Request* request
    self.watching.lock()
    watched.swap(self.watched)
    self.watching.unlock()
    for request in watched:
        request.on_over(request)
