"""One pass of the progress loop: advancing the communicators, checking peers, and running callbacks."""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from engine.backends._interface cimport BLOCKED, LOST_NCCL, MOVED, NO_FAILURE, PeerFailure
from engine.backends._sync cimport add, doorbell_ring, exchange, load, release, store
from engine.core.calls._stream_order cimport release_soon
from engine.core.execution._communicator cimport Communicator
from engine.core.execution._communicator_table cimport call_back_all, halt


cdef inline bint try_lock(CommunicatorTable self) noexcept nogil:
    return not load(&self.queued) and not load(&self.driving) and not exchange[int](&self.driving, 1)


cdef int take_finished(CommunicatorTable self, Communicator comm, vector[Request*]* finished) except -1 nogil:
    cdef Request* request
    finished.reserve(finished.size() + comm.executor.to_call_back.size())
    self.watching.lock()
    for request in comm.executor.to_call_back:
        self.watched.erase(request)
        finished.push_back(request)
    self.watching.unlock()
    comm.executor.to_call_back.clear()
    return 0


cdef int check_peers(CommunicatorTable self, Communicator comm, bint blocked) except -1 nogil:
    """Halt if a peer has failed. A GPU at work may wait for a peer even if the communicator does not."""
    if comm.gpus.inspect():
        release_soon()
    if not blocked and not comm.gpus.are_at_work():
        return 0
    self.failure = self.fabric.peer_failure()
    if self.failure.kind == NO_FAILURE and comm.gpus.have_failed():
        self.failure = PeerFailure(LOST_NCCL, self.fabric.rank)
    if self.failure.kind == NO_FAILURE and (blocked and not comm.waits_for_gpu() or comm.gpus.are_stuck()):
        self.failure = comm.backend.departed_peer()
    if self.failure.kind != NO_FAILURE:
        self.failure = self.fabric.report(self.failure)
        halt(self, True)
    elif blocked:
        comm.backend.prepare_to_sleep()
    return 0


cdef int advance_comms(CommunicatorTable self, bint checks_peers, vector[Request*]* finished) except -1 nogil:
    """Advance every communicator once, unless another thread is at it. Returns whether anything moved."""
    cdef int64_t completed = 0
    cdef bint moved = False, in_round = False, watches_gpus = False, polls_gpu = False
    cdef PyObject* comm
    cdef int status
    if not try_lock(self):
        return False
    for comm in self.borrowed_comms:
        if self.halted:
            break
        completed -= (<Communicator>comm).executor.completed
        status = (<Communicator>comm).advance()
        completed += (<Communicator>comm).executor.completed
        if not (<Communicator>comm).executor.to_call_back.empty():
            take_finished(self, <Communicator>comm, finished)
        moved = moved or status == <int>MOVED
        in_round = in_round or (<Communicator>comm).in_round
        if checks_peers:
            check_peers(self, <Communicator>comm, status == <int>BLOCKED)
        if (<Communicator>comm).gpus.end:
            watches_gpus = watches_gpus or (<Communicator>comm).gpus.need_watching()
            polls_gpu = polls_gpu or (<Communicator>comm).waits_for_gpu()
    release[int](&self.in_round, in_round)
    release[int](&self.polls_gpu, polls_gpu)
    if watches_gpus != self.watches_gpus:
        store[int](&self.watches_gpus, watches_gpus)
        doorbell_ring(&self.work_doorbell)
    if completed:
        release[int64_t](&self.completed, self.completed + completed)
        add[int64_t](&self.outstanding, -completed)
        doorbell_ring(self.fabric.doorbell)
    release[int](&self.driving, 0)
    return moved


cdef void call_back(CommunicatorTable self, vector[Request*]* finished) noexcept nogil:
    """Callbacks run without the lock, because they may submit requests or run Python code."""
    cdef Request* request
    for request in finished[0]:
        request.on_over(request)
    if load(&self.halted):
        call_back_all(self)


cdef int progress_once(CommunicatorTable self, bint checks_peers) except -1 nogil:
    cdef vector[Request*] finished
    cdef bint moved = advance_comms(self, checks_peers, &finished)
    call_back(self, &finished)
    return moved
