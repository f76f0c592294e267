"""The interface that a network library, Gloo or MPI, implements for the network back end.

The collectives are written as ordinary blocking code. That code runs on the transport's fiber and pauses
whenever it cannot make progress, so the back end itself never blocks a thread.
"""

from engine.backends._interface cimport NO_FAILURE


cdef class Group:
    """A subset of a transport's members, with the library's collectives among them. These run on the fiber.

    Counts are in bytes. There is one for each member of the group, and they add up to less than 2 GiB.
    """

    cdef int allgather(self, char* data, const int64_t* counts) except -1 nogil:
        """This works in place: each member's own part is already at its offset in `data`."""
        raise NotImplementedError

    cdef int broadcast(self, char* data, int64_t bytes, int root) except -1 nogil:
        raise NotImplementedError

    cdef int sum(self, char* data, int64_t bytes, const Reduction* reduction) except -1 nogil:
        """Add float32 or float64 values in place, in any order that gives all members the same bits.

        The scale factors of the reduction are all 1.
        """
        raise NotImplementedError


cdef class Transport:
    """Point-to-point transfers within one process set. Two members' sends and receives match in order."""

    cdef int send(self, int peer, const char* data, int64_t bytes, int* done) except -1 nogil:
        """Queue a send. It adds one to `done` when it no longer needs the buffer."""
        raise NotImplementedError

    cdef int receive(self, int peer, char* data, int64_t bytes, int* done) except -1 nogil:
        raise NotImplementedError

    cdef int progress(self) except -1 nogil:
        """Advance the transfers without blocking, and return whether any has made progress."""
        raise NotImplementedError

    cdef PeerFailure departed_peer(self) noexcept nogil:
        return PeerFailure(NO_FAILURE, 0)

    cdef void prepare_to_sleep(self) noexcept nogil:
        pass

    cdef Group group(self, list members):
        """Create a group. Each of its members calls this, and all create their groups in the same order."""
        raise NotImplementedError

    cdef int close(self, bint unused, object buffers) except -1:
        """`buffers` owns the memory of unfinished transfers, and must be kept if the library may use it."""
        raise NotImplementedError

    cdef int pause(self) except -1 nogil:
        self.fiber.pause()
        if self.aborted:
            with gil:
                raise ConnectionAbortedError
        return 0

    cdef int after_chunk(self, bint more) except -1 nogil:
        """Pause between chunks, so that other process sets and signal handlers can run."""
        self.moved = True
        return self.pause() if more else 0

    cdef int wait(self, const int* done, int count) except -1 nogil:
        while done[0] < count:
            if self.progress():
                self.moved = True
            else:
                self.pause()
        return 0


cdef class Network:
    """Creates the job's transports. `host` is this host's fabric, which stores the first peer failure."""

    cdef Transport connect(self, list ranks, int64_t number, bint is_pair):
        """Like `Fabric.connect`, for ranks that span hosts."""
        raise NotImplementedError
