"""The interface that every back end implements.

A back end moves bytes, and knows nothing of tensor names or the response cache. Its methods do not block
unless they say so: the core calls `collect` or `advance` repeatedly, and sleeps on the fabric's doorbell in
between.

A *round* is an allgather of one small message from each rank, which the core uses to negotiate. An
*operation* is one fused collective on tensor data.
"""


cdef class Backend:
    """The communicator of one process set. All its ranks run the same rounds and operations in one order."""

    def traffic(self):
        """Counts of what this rank has moved, for the back ends that keep any."""
        return {}

    cdef char* send_buffer(self) noexcept nogil:
        """Return where to write this rank's next message, aligned to 8. `connect` was given its size."""
        return NULL

    cdef char* long_send_buffer(self) noexcept nogil:
        """The same for a message whose payload makes it longer than the limit that `connect` was given."""
        return self.send_buffer()

    cdef int post(self, int64_t bytes) except -1 nogil:
        """Enter the next round with the message that is in the send buffer."""
        raise NotImplementedError

    cdef int round_opened(self) except -1 nogil:
        """Whether a peer has entered a round that this rank has not yet entered."""
        return False

    cdef int collect(self, Message* messages) except -1 nogil:
        """Return 1 and fill in each rank's message if all ranks have posted, and otherwise return 0.

        The messages are valid until the next call to this back end.
        """
        raise NotImplementedError

    cdef int start(self, Operation* operation) except -1 nogil:
        """Begin an operation. The caller must leave it unchanged until `advance` returns DONE."""
        raise NotImplementedError

    cdef int advance(self) except -1 nogil:
        """Do a bounded amount of work on the operation, and return a Status."""
        raise NotImplementedError

    cdef PeerFailure departed_peer(self) noexcept nogil:
        """Return a rank that has left without sending what this rank needs next, if there is one."""
        return PeerFailure(NO_FAILURE, 0)

    cdef void prepare_to_sleep(self) noexcept nogil:
        """Arrange for the doorbell to be rung when this rank can make progress. The caller will sleep."""

    cdef int close(self, bint unused) except -1:
        """Free this rank's resources. `unused` promises that no peer still reads what this rank sent."""
        raise NotImplementedError


cdef class Fabric:
    """All ranks of the job. It creates a back end for each process set, and tracks which ranks are alive."""

    cpdef Backend connect(self, list ranks, int64_t message_limit, int64_t number, bint is_pair):
        """Create the back end of a process set.

        Each of the ranks calls this with the same positive number, which the job uses for nothing else. The
        call may wait for the other ranks. It never does for a *pair*, the implicit set of two ranks that
        carries their point-to-point messages.
        """
        raise NotImplementedError

    cdef int mark_alive(self) except -1 nogil:
        """Count this rank as alive until the calling thread calls `mark_left` or dies."""
        raise NotImplementedError

    cdef void mark_halted(self) noexcept nogil:
        """Note that this rank gives up its operations. After this, their tensors may change or be freed."""

    cdef void mark_left(self) noexcept nogil:
        pass

    cdef PeerFailure peer_failure(self) noexcept nogil:
        """Return the job's first failure, if any. A rank that has left is no failure until it is needed."""
        return PeerFailure(NO_FAILURE, 0)

    cdef PeerFailure report(self, PeerFailure failure) noexcept nogil:
        """Tell all ranks of a failure, unless an earlier one is known. Return whichever came first."""
        return failure

    cdef int heartbeat(self, int64_t elapsed_ns, int64_t timeout_ns) except -1 nogil:
        """Send this rank's heartbeat, and report any peer that has died or has missed the time-out."""
        raise NotImplementedError

    cdef int idle(self, int64_t ns) except -1 nogil:
        """Block for at most that long between two heartbeats, and relay control messages meanwhile."""
        raise NotImplementedError

    cdef void stop_idling(self) noexcept nogil:
        """Make the current call of `idle`, and all later ones, return at once."""
