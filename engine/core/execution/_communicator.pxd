from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._interface cimport Backend, Message
from engine.backends._sync cimport load, replace
from engine.core.calls._request cimport Request
from engine.core.execution._executor cimport Executor
from engine.core.execution._gpus cimport Gpus
from engine.core.monitoring._recorder cimport PendingRequest, Recorder
from engine.core.negotiation._announcer cimport Announcer
from engine.core.negotiation._planner cimport Planner


cdef class Communicator:
    cdef Backend backend
    cdef Gpus gpus
    cdef Planner planner
    cdef Announcer announcer
    cdef readonly Executor executor
    cdef Recorder recorder
    cdef readonly list ranks
    cdef readonly long long number
    cdef Request* inbox  # a stack that any thread may push to
    cdef bint posted  # for a round that is not yet complete
    cdef bint listens  # it takes part in a peer's round with nothing pending, to probe for a message
    cdef int in_round  # from posting until the plan is done, when only a peer can unblock it
    cdef vector[Message] messages
    cdef long long submitted, rounds, hits, misses
    cdef vector[PendingRequest] left_pending  # when the engine halted

    cdef int advance(self) except -1 nogil
    cdef int drain_inbox(self) except -1 nogil
    cdef int list_pending(self, vector[PendingRequest]* listed, int64_t before) except -1 nogil
    cdef bint waits_for_gpu(self) noexcept nogil
    cdef bint owes_gpu_work(self) noexcept nogil


cdef inline void push(Communicator comm, Request* request) noexcept nogil:
    while True:
        request.next = load(&comm.inbox)
        if replace(&comm.inbox, request.next, request):
            return
