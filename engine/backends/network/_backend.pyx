"""The back end and the fabric for a job on several hosts.

A *member* is a rank of a process set, numbered within that set. Each round and each operation runs as a task
on the transport's fiber, and `advance` resumes that fiber.
"""

cimport cython
from libc.stdint cimport int64_t

from engine.backends._interface cimport (
    ALLGATHER, ALLREDUCE, BLOCKED, BROADCAST, DONE, MOVED, NO_FAILURE, Backend, Fabric, Message, Operation,
    PeerFailure,
)
from engine.backends.network._flat cimport FlatCollectives
from engine.backends.network._hierarchical cimport HierarchicalCollectives
from engine.backends.network._local_group cimport LocalGroup
from engine.backends.network._quantized cimport QuantizedAllreduce
from engine.backends.network._rounds cimport Rounds
from engine.backends.network._transport cimport Group, Network, Transport


cdef enum:
    # A chunk grows with the hosts. Otherwise the steps of a ring would shrink, and its time go in latency.
    CHUNK_BYTES_FOR_HOST = 128 << 10
    LEAST_CHUNK_BYTES = 1 << 20
    MOST_CHUNK_BYTES = 16 << 20
    # A few members may send this much in a round, all together, and so save a message's latency.
    PAYLOAD_BYTES = 128 << 10
    MOST_PAYLOAD_MEMBERS = 7


@cython.final
cdef class NetworkBackend(Backend):
    cdef Transport transport
    cdef Rounds rounds
    cdef FlatCollectives everyone
    cdef QuantizedAllreduce quantized  # among all members or along this rank's rail; None if it is on none
    cdef LocalGroup local  # This and the next are None if no host has more than one member.
    cdef HierarchicalCollectives hierarchical
    cdef int64_t posted_bytes
    cdef Operation* operation

    cdef char* send_buffer(self) noexcept nogil:
        return self.rounds.send_buffer()

    cdef int post(self, int64_t bytes) except -1 nogil:
        self.posted_bytes = bytes
        self.rounds.allgather.merge = self.merge
        self.transport.fiber.assign(run_round, <void*>self)
        return 0

    cdef int round_opened(self) except -1 nogil:
        return self.rounds.opened()

    cdef int collect(self, Message* messages) except -1 nogil:
        if self.advance() != <int>DONE:
            return 0
        self.rounds.allgather.deliver(messages)
        return 1

    cdef int start(self, Operation* operation) except -1 nogil:
        self.operation = operation
        self.transport.fiber.assign(run_operation, <void*>self)
        return 0

    cdef int advance(self) except -1 nogil:
        self.transport.moved = False
        self.transport.fiber.resume()
        if self.transport.fiber.busy():
            if self.local is not None:
                self.local.advance()
            return MOVED if self.transport.moved else BLOCKED
        self.transport.steps += 1
        return DONE

    cdef PeerFailure departed_peer(self) noexcept nogil:
        cdef PeerFailure failure = self.transport.departed_peer()
        if failure.kind != NO_FAILURE or self.local is None:
            return failure
        # While this rank talks to other hosts, the local members may have finished, and are free to leave.
        if self.transport.fiber.busy() and not self.local.waiting:
            return failure
        return self.local.backend.departed_peer()

    cdef void prepare_to_sleep(self) noexcept nogil:
        self.transport.prepare_to_sleep()

    cdef int close(self, bint unused) except -1:
        if self.transport.aborted:
            return 0
        self.transport.aborted = True
        try:
            if self.transport.fiber.busy():
                # This unwinds the fiber, so that the library frees what is on its stack.
                self.transport.fiber.resume()
        except ConnectionAbortedError:
            pass
        self.transport.close(unused, (self.rounds, self.everyone, self.quantized, self.hierarchical))
        return 0 if self.local is None else self.local.backend.close(unused)


cdef int run_round(void* backend) except -1 nogil:
    if (<NetworkBackend>backend).transport.aborted:
        return 0
    return (<NetworkBackend>backend).rounds.run((<NetworkBackend>backend).posted_bytes)


cdef int run_operation(void* backend) except -1 nogil:
    if (<NetworkBackend>backend).transport.aborted:
        return 0
    cdef Operation* operation = (<NetworkBackend>backend).operation
    if (<NetworkBackend>backend).hierarchical is not None:
        return (<NetworkBackend>backend).hierarchical.run(operation)
    if operation.quantizer != NULL:
        return (<NetworkBackend>backend).quantized.run(operation)
    return (<NetworkBackend>backend).everyone.run(operation)


cdef int64_t chunk_for(int64_t hosts) noexcept:
    return min(max(hosts * CHUNK_BYTES_FOR_HOST, <int64_t>LEAST_CHUNK_BYTES), <int64_t>MOST_CHUNK_BYTES)


cdef int64_t allow_long_payloads(Backend backend) noexcept:
    """They are for the collectives in which every member needs all that is sent. Returns their limit."""
    cdef int64_t limit = PAYLOAD_BYTES // backend.size // 8 * 8
    backend.payload_limits[<int>ALLGATHER] = backend.payload_limits[<int>BROADCAST] = limit
    if backend.size == 2:
        backend.payload_limits[<int>ALLREDUCE] = limit
    return limit


cdef class NetworkFabric(Fabric):
    """A process set that lies on one host gets that host's shared-memory back end."""

    cdef Fabric host
    cdef Network network
    cdef list hosts  # the number of each rank's host
    cdef int64_t chunk_bytes  # or 0, to choose for each process set
    cdef bint deterministic

    def __cinit__(self, Network network, list hosts, int64_t chunk_bytes, bint deterministic):
        self.network = network
        self.host = network.host
        self.hosts = hosts
        self.chunk_bytes = (chunk_bytes + 63) // 64 * 64
        self.deterministic = deterministic
        self.rank = self.host.rank
        self.size = len(hosts)
        self.ranks_on_machine = self.host.ranks_on_machine
        self.cores = self.host.cores
        self.doorbell = self.host.doorbell
        self.status_table = self.host.status_table
        self.must_poll = network.must_poll

    cpdef Backend connect(self, list ranks, int64_t message_limit, int64_t number, bint is_pair):
        cdef dict by_host = {}
        for member, rank in enumerate(ranks):
            by_host.setdefault(self.hosts[rank], []).append(member)
        local_ranks = [ranks[member] for member in by_host[self.hosts[self.rank]]]
        cdef bint is_hierarchical = len(by_host) < len(ranks)
        if len(by_host) == 1:
            return self.host.connect(local_ranks, message_limit, number, is_pair)

        # Under MPI these calls wait for the other members, so they come before anything that could fail on
        # one rank alone.
        cdef list hosts = list(by_host.values())
        cdef Transport transport = self.network.connect(ranks, number, is_pair)
        cdef list all_members = list(range(len(ranks)))
        cdef Group everyone = transport.group(all_members), rail = None
        cdef int local_rank = local_ranks.index(self.rank)
        cdef bint is_on_rail = local_rank < min(map(len, hosts))
        cdef list rail_members = [members[local_rank] for members in hosts] if is_on_rail else []
        if is_hierarchical and is_on_rail:
            rail = transport.group(rail_members)

        cdef int own_host = list(by_host).index(self.hosts[self.rank])
        cdef int64_t chunk = self.chunk_bytes or chunk_for(len(hosts))
        cdef NetworkBackend backend = NetworkBackend()
        backend.rank = ranks.index(self.rank)
        backend.size = len(ranks)
        if not is_hierarchical and len(ranks) <= MOST_PAYLOAD_MEMBERS:
            message_limit += allow_long_payloads(backend)
        backend.message_limit = message_limit
        backend.transport = transport
        backend.uses_network = True
        backend.everyone = FlatCollectives(
            transport, everyone, all_members, backend.rank, chunk, self.deterministic
        )
        if is_on_rail:
            backend.quantized = QuantizedAllreduce(transport, rail_members, own_host, chunk)
        if is_hierarchical:
            backend.forbids_payloads = self.deterministic
            inside = self.host.connect(local_ranks, message_limit, number, is_pair)
            backend.local = LocalGroup(inside, transport)
            on_rail = None
            if is_on_rail:
                on_rail = FlatCollectives(transport, rail, rail_members, own_host, chunk, self.deterministic)
            backend.hierarchical = HierarchicalCollectives(
                backend.local, backend.everyone, on_rail, backend.quantized, hosts, own_host
            )
        backend.rounds = Rounds(transport, backend.local, hosts, own_host, message_limit)
        return backend

    cdef int mark_alive(self) except -1 nogil:
        return self.host.mark_alive()

    cdef void mark_halted(self) noexcept nogil:
        self.host.mark_halted()

    cdef void mark_left(self) noexcept nogil:
        self.host.mark_left()

    cdef PeerFailure peer_failure(self) noexcept nogil:
        return self.host.peer_failure()

    cdef PeerFailure report(self, PeerFailure failure) noexcept nogil:
        return self.network.control.report(failure)

    cdef int heartbeat(self, int64_t elapsed_ns, int64_t timeout_ns) except -1 nogil:
        self.host.heartbeat(elapsed_ns, timeout_ns)
        self.network.control.heartbeat(elapsed_ns, timeout_ns)
        return 0

    cdef int idle(self, int64_t ns) except -1 nogil:
        self.network.control.idle(ns)
        return 0

    cdef void stop_idling(self) noexcept nogil:
        self.network.control.stop_idling()
