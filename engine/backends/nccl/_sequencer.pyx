"""Puts one communicator's operations into the launch order that `_launch_order` describes.

The ranks exchange their proposed timestamps in an allgather on the CPU back end.
"""

cimport cython

from engine.backends._launch_order cimport agree, count_communicators, dequeue, is_next, precedes, propose


@cython.final
cdef class LaunchSequencer:
    cdef bint try_to_propose(self, int64_t submitted_at) noexcept nogil:
        if not self.is_counted:
            self.is_counted = True
            count_communicators(1)
        return self.launch.is_queued or propose(&self.launch, submitted_at, not self.has_launched)

    cdef int wait(self, int64_t submitted_at, bint vetoes) except -1 nogil:
        """Pause the fiber until the operation is next on all its ranks. Return whether any rank vetoes it."""
        cdef bint all_alone = True
        cdef Proposal proposal
        while not self.try_to_propose(submitted_at):
            self.staging.fiber.pause()
        cdef Timestamp greatest = self.launch.timestamp
        self.proposals.resize(self.staging.host.size)
        self.proposals[self.staging.host.rank] = Proposal(greatest, self.launch.is_alone, vetoes)
        self.staging.allgather(<char*>self.proposals.data(), sizeof(Proposal))
        for proposal in self.proposals:
            greatest = proposal.timestamp if precedes(greatest, proposal.timestamp) else greatest
            all_alone &= proposal.is_alone
            vetoes |= proposal.vetoes
        agree(&self.launch, greatest, all_alone)
        # Yield once, so that an earlier call of another set that is now ready can go first.
        if not all_alone:
            self.staging.moved = True
            self.staging.fiber.pause()
        while not is_next(&self.launch):
            self.staging.fiber.pause()
        # A launch can block until the peers launch too. A peer could meanwhile be waiting for this rank's
        # proposal for an operation that is ahead in the peer's queue. The second allgather is a barrier that
        # rules this out.
        if not all_alone:
            self.staging.allgather(<char*>self.proposals.data(), sizeof(Proposal))
        return vetoes

    cdef void finish(self) noexcept nogil:
        self.has_launched = True
        dequeue(&self.launch)

    cdef void deregister(self) noexcept nogil:
        dequeue(&self.launch)
        if self.is_counted:
            self.is_counted = False
            count_communicators(-1)
