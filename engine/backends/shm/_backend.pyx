"""The back end and the fabric for ranks that share one memory file.

Each process set has a *channel* (see `_channel.pxd`), which lies in a *segment* of the file.
"""

from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from engine.backends._int8 cimport round_inputs
from engine.backends._interface cimport (
    BLOCKED, DONE, LEFT, MOVED, NO_FAILURE, Backend, Fabric, Message, Operation, PeerFailure,
)
from engine.backends._mapping cimport Mapping, round_up, whole_pages
from engine.backends._status_table cimport StatusTable, status_table_bytes
from engine.backends._sync cimport (
    add, doorbell_arm, doorbell_ring, doorbell_wait, load, prefetch_for_write, store,
)
from engine.backends.shm._algorithms cimport Transfer, choose_algorithm, share_stride
from engine.backends.shm._channel cimport (
    INLINE_BYTES, Channel, ControlBlock, all_published, buffer_at, control_block, has_published, publish,
)
from engine.backends.shm._liveness cimport LivenessTable, liveness_bytes
from engine.backends.shm._segments cimport ShmSegment, ShmSegments, claim_segment
from engine.backends.shm._single_copy cimport (
    FALL_BACK, OFF, Identity, SingleCopy, advance_single_copy, choose_single_copy, open_single_copy,
)
from engine.backends.shm._tuning cimport Host, Tuning, describe_host, tune

from engine._topology import has_several_numa_nodes


cdef class ShmBackend(Backend):
    cdef LivenessTable liveness
    cdef Mapping mapping
    cdef Mapping segments
    cdef ShmSegment* segment  # this channel's entry in `segments`
    cdef vector[int] ranks
    cdef Channel channel
    cdef Transfer transfer
    cdef SingleCopy single_copy
    # A peer that reads a cache line may take it away, so a rank reads its own message from this private copy.
    # A message that does not fit is written in place. Where ranks outnumber cores, all are.
    cdef vector[char] own_message
    cdef int64_t own_bytes
    cdef bint written  # this rank has published the transfer's current step

    def traffic(self):
        return {
            "steps": self.channel.step, "written": self.transfer.bytes_written,
            "read": self.transfer.bytes_read, "single_copy": self.single_copy.bytes_read,
        }

    cdef char* send_buffer(self) noexcept nogil:
        return self.long_send_buffer() if self.own_message.empty() else self.own_message.data()

    cdef char* long_send_buffer(self) noexcept nogil:
        return <char*>(control_block(&self.channel, self.rank) + 1)

    cdef int post(self, int64_t bytes) except -1 nogil:
        cdef ControlBlock* block = control_block(&self.channel, self.rank)
        if 0 < bytes <= <int64_t>self.own_message.size():
            memcpy(block + 1, self.own_message.data(), bytes)
        block.bytes = self.own_bytes = bytes
        publish(&self.channel, True)
        return 0

    cdef int round_opened(self) except -1 nogil:
        cdef int rank
        for rank in range(self.size):
            if has_published(&self.channel, rank):
                return True
        return False

    cdef int collect(self, Message* messages) except -1 nogil:
        cdef ControlBlock* block
        cdef int rank
        if not all_published(&self.channel):
            return 0
        for rank in range(self.size):
            block = control_block(&self.channel, rank)
            if rank == self.rank and self.own_bytes <= <int64_t>self.own_message.size():
                messages[rank] = Message(self.send_buffer(), self.own_bytes)
            else:
                messages[rank] = Message(<char*>(block + 1), min(block.bytes, self.message_limit))
        self.channel.step += 1
        # All peers have finished with this block. Fetching it now spares the next post a cache miss.
        prefetch_for_write(control_block(&self.channel, self.rank))
        return 1

    cdef int start(self, Operation* operation) except -1 nogil:
        if operation.quantizer != NULL:
            round_inputs(operation)
        choose_single_copy(&self.single_copy, operation, &self.transfer.tuning)
        return choose_algorithm(&self.transfer, operation)

    cdef int advance(self) except -1 nogil:
        cdef Transfer* transfer = &self.transfer
        cdef int status = BLOCKED
        if self.single_copy.phase != OFF:
            status = advance_single_copy(&self.single_copy)
            return <int>MOVED if status == <int>FALL_BACK else status
        if transfer.steps == 0:
            return DONE
        if not self.written:
            transfer.write(transfer)
            publish(&self.channel, False)
            self.written = True
            status = MOVED
        if not all_published(&self.channel):
            return status
        transfer.read(transfer)
        self.written = False
        self.channel.step += 1
        self.channel.data_step += not transfer.is_inline
        transfer.index += 1
        return DONE if transfer.index == transfer.steps else MOVED

    cdef PeerFailure departed_peer(self) noexcept nogil:
        cdef int rank
        for rank in range(self.size):
            # The order of the tests matters: a rank may publish and then leave, which is no failure.
            if self.liveness.has_left(self.ranks[rank]) and not has_published(&self.channel, rank):
                return PeerFailure(LEFT, self.ranks[rank])
        return PeerFailure(NO_FAILURE, 0)

    cdef int close(self, bint unused) except -1:
        if self.mapping.data != NULL and (unused or add[int64_t](&self.segment.members_gone, 1) == self.size):
            self.mapping.discard()
        self.mapping.unmap()
        return 0


cdef void touch_incoming_shares(const Channel* channel) noexcept nogil:
    """Touch the shares that this rank reads before any peer writes them, which puts them on its NUMA node."""
    cdef int64_t stride = share_stride(channel), page = whole_pages(1), at
    cdef int rank, step
    for rank in range(channel.size):
        for step in range(2):
            at = channel.rank * stride
            while at < (channel.rank + 1) * stride:
                add[int](<int*>(buffer_at(channel, rank, step) + at), 0)
                at += page


cdef class ShmFabric(Fabric):
    """The ranks of one host.

    Their memory file holds the status table, the liveness table, the segment table, and then the segments.
    """

    cdef LivenessTable liveness
    cdef Mapping segments
    cdef object file
    cdef int64_t first_segment
    cdef Host host
    cdef uint32_t idle_doorbell
    cdef int has_stopped_idling

    def __cinit__(self, file, int rank, int job_size, list ranks, int ranks_on_machine, int cores, settings):
        self.file = file
        self.rank = rank
        self.size = len(ranks)
        self.ranks_on_machine = ranks_on_machine
        self.cores = cores
        self.status_table = StatusTable(file.fileno(), job_size)
        cdef int64_t liveness_at = status_table_bytes(job_size)
        cdef int64_t segments_at = liveness_at + liveness_bytes(self.size)
        liveness_memory = Mapping(file.fileno(), liveness_at, segments_at - liveness_at)
        self.liveness = LivenessTable(liveness_memory, rank, ranks)
        self.segments = Mapping(file.fileno(), segments_at, sizeof(ShmSegments))
        self.first_segment = segments_at + whole_pages(sizeof(ShmSegments))
        self.doorbell = self.liveness.doorbell(rank)
        cdef ShmSegments* table = <ShmSegments*>self.segments.data
        self.host = describe_host(&table.caches, ranks_on_machine, cores, settings)

    cpdef Backend connect(self, list ranks, int64_t message_limit, int64_t number, bint is_pair):
        cdef int size = len(ranks)
        cdef Tuning tuning = tune(&self.host, size, is_pair)
        cdef int64_t private_bytes = 0 if tuning.is_oversubscribed else message_limit
        message_limit += max(tuning.payload_limits)
        cdef int64_t control_bytes = round_up(sizeof(ControlBlock) + message_limit, 128) + INLINE_BYTES
        cdef int64_t buffer_bytes = tuning.buffer_bytes
        cdef int64_t identities_at = 2 * size * (buffer_bytes + control_bytes)
        cdef int64_t bytes = whole_pages(identities_at + size * sizeof(Identity))

        cdef ShmBackend backend = ShmBackend()
        backend.liveness = self.liveness
        backend.segments = self.segments
        backend.segment = claim_segment(<ShmSegments*>self.segments.data, number, bytes)
        cdef int64_t offset = self.first_segment + load(&backend.segment.end) - bytes
        backend.mapping = Mapping(self.file.fileno(), offset, bytes)
        backend.transfer.tuning = tuning
        backend.payload_limits = tuning.payload_limits
        backend.ranks = ranks
        backend.rank = backend.channel.rank = ranks.index(self.rank)
        backend.size = backend.channel.size = size
        backend.message_limit = message_limit
        backend.own_message.resize(private_bytes)
        backend.channel.buffers = backend.mapping.data
        backend.channel.buffer_bytes = buffer_bytes
        backend.channel.control_blocks = backend.mapping.data + 2 * size * buffer_bytes
        backend.channel.control_bytes = control_bytes
        for rank in ranks:
            backend.channel.doorbells.push_back(self.liveness.doorbell(rank))
            backend.channel.halted_flags.push_back(self.liveness.halted_flag(rank))
        backend.transfer.channel = &backend.channel
        backend.transfer.parts.resize(size)
        open_single_copy(
            &backend.single_copy, &backend.channel, <Identity*>(backend.mapping.data + identities_at)
        )
        backend.uses_addresses = tuning.single_copy_kinds != 0
        if size > 2 and has_several_numa_nodes():
            touch_incoming_shares(&backend.channel)
        return backend

    def first_failure(self):
        """Return the job's first failure as (rank, kind)."""
        cdef PeerFailure failure = self.peer_failure()
        return failure.rank, failure.kind

    cdef int mark_alive(self) except -1 nogil:
        return self.liveness.mark_alive()

    cdef void mark_halted(self) noexcept nogil:
        store[int](self.liveness.halted_flag(self.rank), True)

    cdef void mark_left(self) noexcept nogil:
        self.liveness.mark_left()

    cdef PeerFailure peer_failure(self) noexcept nogil:
        return self.liveness.peer_failure()

    cdef PeerFailure report(self, PeerFailure failure) noexcept nogil:
        return self.liveness.report(failure)

    cdef int heartbeat(self, int64_t elapsed_ns, int64_t timeout_ns) except -1 nogil:
        self.liveness.heartbeat(elapsed_ns, timeout_ns)
        return 0

    cdef int idle(self, int64_t ns) except -1 nogil:
        cdef uint32_t ticket = doorbell_arm(&self.idle_doorbell)
        if not load(&self.has_stopped_idling):
            doorbell_wait(&self.idle_doorbell, ticket, ns)
        return 0

    cdef void stop_idling(self) noexcept nogil:
        store[int](&self.has_stopped_idling, True)
        doorbell_ring(&self.idle_doorbell)
