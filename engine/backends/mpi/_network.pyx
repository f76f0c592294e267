"""The MPI transport, which uses only MPI's non-blocking calls.

MPI cannot tell that a peer has shut down, so a rank that closes a transport sends each member a *shutdown
notice*. A member treats it as a failure only once it needs a step that the sender never completed.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport malloc
from libcpp.vector cimport vector

from engine.backends._interface cimport LEFT, NO_FAILURE, Fabric, FailureKind, PeerFailure
from engine.backends._reduction cimport FLOAT32, Reduction
from engine.backends.mpi._api cimport (
    DATA_TAG, SHUTDOWN_TAG, Handle, Status, api, cancel, check, handle_of, load, still_in_use,
)
from engine.backends.network._control cimport Control
from engine.backends.network._transport cimport Group, Network, Transport

from engine.net._mpi import among


# A rank sends this to the members of each of its process sets when it shuts down.
cdef struct ShutdownNotice:
    int64_t steps  # the rounds and operations that the sender has completed in this set
    PeerFailure failure  # the job's first failure, or else LEFT with the sender's rank


cdef struct Transfer:
    Handle request
    int* done
    bint is_receive


# This keeps each transport alive while MPI may write a notice into it, even if opening its back end has
# failed.
cdef set open_transports = set()


@cython.final
cdef class MpiNetwork(Network):
    cdef object communicator

    def __cinit__(self, Control control, MPI, communicator):
        """The communicator is never freed, or a later one with its context id could get stale messages."""
        load(MPI)
        self.control = control
        self.host = control.host
        self.communicator = communicator
        self.must_poll = True

    cdef Transport connect(self, list ranks, int64_t number, bint is_pair):
        return MpiTransport(self.host, self.communicator, ranks, is_pair)


@cython.final
cdef class MpiTransport(Transport):
    """MPI may resume an aborted transfer whenever the program calls it, so it never gets tensor memory."""

    cdef Fabric host
    cdef list communicators  # the transport's own, followed by those of its groups
    cdef Handle communicator
    cdef int rank
    cdef vector[int] members  # each member's rank in the communicator
    cdef bint is_pair  # A pair uses the job's communicator, since creating one would wait for the peer.
    cdef vector[Transfer] transfers
    cdef ShutdownNotice notice
    cdef Handle notice_request
    cdef ShutdownNotice earliest  # of the notices received so far, the one with the fewest steps

    def __cinit__(self, Fabric host, parent, list ranks, bint is_pair):
        self.host = host
        self.communicators = [parent if is_pair else among(parent, ranks)]
        self.communicator = handle_of(self.communicators[0])
        self.rank = ranks.index(host.rank)
        self.members = ranks if is_pair else list(range(len(ranks)))
        self.is_pair = is_pair
        open_transports.add(self)
        check(post_notice_receive(self))

    cdef int send(self, int peer, const char* data, int64_t bytes, int* done) except -1 nogil:
        cdef Handle* request = track(self, done)
        peer = self.members[peer]
        return check(api.isend(data, bytes, api.byte, peer, DATA_TAG, self.communicator, request))

    cdef int receive(self, int peer, char* data, int64_t bytes, int* done) except -1 nogil:
        cdef Handle* request = track(self, done, True)
        peer = self.members[peer]
        return check(api.irecv(data, bytes, api.byte, peer, DATA_TAG, self.communicator, request))

    cdef int progress(self) except -1 nogil:
        cdef size_t before = self.transfers.size(), kept = 0, i
        cdef Transfer* transfer
        cdef Status status
        cdef int is_done = False
        for i in range(before):
            transfer = &self.transfers[i]
            check(api.test(&transfer.request, &is_done, &status))
            if is_done:
                transfer.done[0] += 1
                continue
            self.transfers[kept] = transfer[0]
            kept += 1
        self.transfers.resize(kept)
        return kept < before

    cdef PeerFailure departed_peer(self) noexcept nogil:
        cdef Status status
        cdef int is_done = False
        while api.test(&self.notice_request, &is_done, &status) == 0 and is_done:
            if self.earliest.failure.kind == NO_FAILURE or self.notice.steps < self.earliest.steps:
                self.earliest = self.notice
            if post_notice_receive(self):
                break
        return self.earliest.failure if self.earliest.steps <= self.steps else PeerFailure(NO_FAILURE, 0)

    cdef Group group(self, list members):
        if self.is_pair:
            return None
        if len(members) < <int>self.members.size():
            self.communicators.append(among(self.communicators[0], members))
        return MpiGroup(self, self.communicators[-1], members)

    cdef int close(self, bint unused, object buffers) except -1:
        cdef Transfer transfer
        cancel(self.notice_request)
        open_transports.discard(self)
        for transfer in self.transfers:
            if transfer.is_receive:
                api.cancel(&transfer.request)
                api.request_free(&transfer.request)
        if not self.transfers.empty():
            still_in_use.append((self, buffers))
        if not unused:
            # The communicators are not freed, because a later one with the same context id could receive a
            # stale notice.
            return announce_shutdown(self)
        for communicator in self.communicators:
            communicator.Free()
        return 0


cdef Handle* track(MpiTransport self, int* done, bint is_receive=False) except NULL nogil:
    self.transfers.push_back(Transfer(0, done, is_receive))
    return &self.transfers[self.transfers.size() - 1].request


cdef int post_notice_receive(MpiTransport self) noexcept nogil:
    cdef int source = self.members[1 - self.rank] if self.is_pair else api.any_source
    return api.irecv(
        &self.notice, sizeof(ShutdownNotice), api.byte, source, SHUTDOWN_TAG, self.communicator,
        &self.notice_request,
    )


cdef int announce_shutdown(MpiTransport self) except -1:
    # This is never freed, because nobody waits for the sends to complete.
    cdef ShutdownNotice* notice = <ShutdownNotice*>malloc(sizeof(ShutdownNotice))
    cdef Handle request
    cdef int peer
    if notice == NULL:
        raise MemoryError
    notice.steps = self.steps
    notice.failure = self.host.peer_failure()
    if notice.failure.kind == NO_FAILURE:
        notice.failure = PeerFailure(<FailureKind>LEFT, self.host.rank)
    for peer in self.members:
        request = 0
        if peer != self.members[self.rank] and not api.isend(
            notice, sizeof(ShutdownNotice), api.byte, peer, SHUTDOWN_TAG, self.communicator, &request
        ):
            api.request_free(&request)
    return 0


@cython.final
cdef class MpiGroup(Group):
    cdef MpiTransport transport
    cdef Handle communicator
    cdef int done
    cdef vector[int] counts
    cdef vector[int] displacements

    def __cinit__(self, MpiTransport transport, communicator, list members):
        self.transport = transport
        self.communicator = handle_of(communicator)
        self.rank = members.index(transport.rank)
        self.size = len(members)
        self.counts.resize(self.size)
        self.displacements.resize(self.size)

    cdef int allgather(self, char* data, const int64_t* counts) except -1 nogil:
        cdef int start = 0, member
        for member in range(self.size):
            self.counts[member], self.displacements[member] = counts[member], start
            start += counts[member]
        return finish(self, api.iallgatherv(
            api.in_place, 0, api.byte, data, self.counts.data(), self.displacements.data(), api.byte,
            self.communicator, track(self.transport, &self.done),
        ))

    cdef int broadcast(self, char* data, int64_t bytes, int root) except -1 nogil:
        return finish(self, api.ibcast(
            data, bytes, api.byte, root, self.communicator, track(self.transport, &self.done)
        ))

    cdef int sum(self, char* data, int64_t bytes, const Reduction* reduction) except -1 nogil:
        cdef bint is_single = reduction.dtype == FLOAT32
        return finish(self, api.iallreduce(
            api.in_place, data, bytes // (4 if is_single else 8), api.float32 if is_single else api.float64,
            api.sum, self.communicator, track(self.transport, &self.done),
        ))


cdef int finish(MpiGroup self, int code) except -1 nogil:
    check(code)
    self.done = 0
    return self.transport.wait(&self.done, 1)
