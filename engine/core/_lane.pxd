from libcpp.vector cimport vector

from engine.backends._interface cimport Backend, Message
from engine.backends._sync cimport load, replace
from engine.core._announcer cimport Announcer
from engine.core._executor cimport Executor
from engine.core._gpus cimport Gpus
from engine.core._planner cimport Planner
from engine.core._request cimport Request


cdef class Lane:
    cdef Backend backend
    cdef Gpus gpus
    cdef Planner planner
    cdef Announcer announcer
    cdef Executor executor
    cdef Request* inbox  # a stack that any thread may push to
    cdef bint posted  # for a round that is not yet complete
    cdef int engaged  # from posting until the plan is done: only a peer can unblock the lane then
    cdef vector[Message] messages
    cdef long long submitted, rounds, hits, misses

    cdef int advance(self) except -1 nogil
    cdef int drain_inbox(self) except -1 nogil
    cdef bint waits_for_gpu(self) noexcept nogil
    cdef bint owes_gpu_work(self) noexcept nogil
    cdef int close(self, bint unused) except -1


cdef inline void push(Lane lane, Request* request) noexcept nogil:
    while True:
        request.next = load(&lane.inbox)
        if replace(&lane.inbox, request.next, request):
            return
