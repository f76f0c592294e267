"""The members of a process set that are on this rank's host.

This wraps their non-blocking shared-memory back end in calls that wait by pausing the transport's fiber.
Operations are queued, and also advance while the fiber waits for the network.
"""

cimport cython

from engine.backends._interface cimport BLOCKED, DONE
from engine.backends._segment_lists cimport reset_lists


@cython.final
cdef class LocalGroup:
    def __cinit__(self, Backend backend, Transport transport):
        self.backend = backend
        self.transport = transport

    cdef int round(self, int64_t bytes, Message* messages) except -1 nogil:
        """Run a round with the message in the send buffer. The messages last until the next round or run."""
        self.backend.post(bytes)
        while not self.backend.collect(messages):
            wait(self)
        return 0

    cdef Operation* prepare(self, Operation* op, Kind kind, int64_t longest) except NULL nogil:
        op.kind, op.longest, op.root, op.to_root = kind, longest, 0, False
        reset_lists(&op.sends, self.backend.size)
        reset_lists(&op.receives, self.backend.size)
        return op

    cdef int submit(self, Operation* op) except -1 nogil:
        """Queue an operation. All local members must submit the same ones in the same order."""
        self.queue.push_back(op)
        self.submitted += 1
        return self.backend.start(op) if self.queue.size() == 1 else 0

    cdef int advance(self) except -1 nogil:
        """Do a bounded amount of the queued work, and return whether any could be done."""
        cdef int status = BLOCKED if self.queue.empty() else self.backend.advance()
        if status == <int>DONE:
            self.queue.pop_front()
            if not self.queue.empty():
                self.backend.start(self.queue.front())
        self.transport.moved |= status != <int>BLOCKED
        return status != <int>BLOCKED

    cdef int wait_for(self, int64_t count) except -1 nogil:
        """Wait until that many operations have completed, counted from the first ever."""
        while self.submitted - <int64_t>self.queue.size() < count:
            if self.advance():
                continue
            if self.transport.progress():  # another host may be waiting for what this rank has queued
                self.transport.moved = True
            else:
                wait(self)
        return 0


cdef int wait(LocalGroup self) except -1 nogil:
    self.waiting = True
    self.transport.pause()
    self.waiting = False
    return 0
