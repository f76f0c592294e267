"""The hierarchical collectives, which use shared memory inside each host and the network between hosts.

*Rail* k consists of the kth member of every host. There are as many rails as the smallest host has members,
so hosts may be uneven. A *share* is the range of a chunk that one rail carries. Where each member has data of
its own, a *part* is that member's range of a chunk, and goes by the member's rail. The members of a larger
host that are on no rail are dealt to the rails in turn.

A chunk has three phases: one inside the hosts, one along the rails, and one inside again. While a chunk is on
the rails, the next one's first phase and the last one's third go on in shared memory. In int8, the phase
along the rails is itself three.
"""

cimport cython

from engine.backends._int8 cimport Blocks, block_bytes
from engine.backends._interface cimport ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER
from engine.backends._quantizer cimport in_whole_blocks
from engine.backends._reduction cimport FLOAT32, stage_of
from engine.backends._segment_lists cimport (
    append_segment, bytes_within, clear_list, extend_by_range, read_range, reset_lists, write_range,
)
from engine.backends.network._buffers cimport reserve, share_bytes, within
from engine.backends.network._flat cimport ALL


cdef enum:
    # These set a least size for a share, since a small tensor is faster on one rail.
    MOST_SHARES = 32
    USUAL_CHUNK_BYTES = 1 << 20
    MOST_PHASES = 5


# A phase may submit the chunk's operation `inside`, which has completed when its next phase begins.
ctypedef int (*Phase)(HierarchicalCollectives self, Chunk* chunk) except -1 nogil


@cython.final
cdef class HierarchicalCollectives:
    def __cinit__(
        self, LocalGroup local, FlatCollectives everyone, FlatCollectives rail, QuantizedAllreduce quantized,
        list hosts, int own_host,
    ):
        self.local = local
        self.everyone = everyone
        self.rail = rail
        self.quantized = quantized
        self.rails = min(map(len, hosts))
        self.hosts = hosts
        self.own_host = own_host
        self.local_rank = local.backend.rank
        self.chunks.resize(MOST_PHASES)

    cdef int run(self, Operation* op) except -1 nogil:
        cdef int64_t chunk = self.everyone.chunk
        self.op, self.width = op, 1
        self.root = locate(self, op.root) if op.kind == BROADCAST or op.to_root else Location(ALL, 0)
        if op.kind == BROADCAST:
            return pipeline(self, chunk, broadcast_from_root, broadcast_along_rail, NULL)
        if op.kind == ALLGATHER:
            return pipeline(self, part_bytes(self), gather_inside, gather_along_rail, deliver_parts)
        if op.kind == ALLTOALL:
            return alltoall(self)
        if op.reduction.partial_kernel == NULL:
            return self.everyone.run(op)
        self.reduction = op.reduction
        if op.reduction.widen != NULL:
            self.reduction.kernel, self.reduction.dtype, self.width = op.reduction.partial_kernel, FLOAT32, 2
        if op.quantizer != NULL:
            return allreduce_in_int8(self, in_whole_blocks(chunk // self.width))
        if op.kind == ALLREDUCE:
            return pipeline(self, chunk // self.width, reduce_inside, reduce_along_rail, narrow_result)
        return pipeline(self, part_bytes(self), scatter_inside, scatter_along_rail, NULL)


cdef int pipeline(
    HierarchicalCollectives self, int64_t chunk_bytes, Phase first, Phase second, Phase third
) except -1 nogil:
    cdef Phase[3] phases = [first, second, third]
    return run_phases(self, chunk_bytes, phases, 3)


cdef int run_phases(
    HierarchicalCollectives self, int64_t chunk_bytes, const Phase* phases, int depth
) except -1 nogil:
    cdef int64_t count = (self.op.longest + chunk_bytes - 1) // chunk_bytes, newest, index
    cdef Chunk* chunk
    cdef int phase
    for newest in range(count + depth - 1):
        for phase in range(depth):
            index = newest - phase
            if not 0 <= index < count:
                continue
            chunk = &self.chunks[index % depth]
            chunk.index, chunk.offset = index, index * chunk_bytes
            chunk.bytes = within(self.op.longest, chunk.offset, chunk_bytes)
            self.local.wait_for(chunk.awaited)
            if phases[phase] != NULL:
                phases[phase](self, chunk)
        self.local.transport.after_chunk(0 < newest < count)
    return 0


cdef int submit(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    self.local.submit(&chunk.inside)
    chunk.awaited = self.local.submitted
    return 0


cdef Location locate(HierarchicalCollectives self, int member) noexcept nogil:
    cdef int host, local_rank
    for host in range(<int>self.hosts.size()):
        for local_rank in range(<int>self.hosts[host].size()):
            if self.hosts[host][local_rank] == member:
                return Location(host, local_rank)
    return Location(0, 0)


cdef SegmentList* widened(HierarchicalCollectives self, Chunk* chunk) except NULL nogil:
    """What `scratch` lists, in float32 if it is of a half type."""
    cdef int64_t bytes = self.scratch.bytes
    if self.width == 1:
        return &self.scratch
    read_range(&self.scratch, 0, bytes, reserve(&chunk.narrow, bytes))
    self.reduction.widen(chunk.narrow.view.data, reserve(&chunk.wide, 2 * bytes), bytes // 2)
    return &chunk.wide.seglist


# Allreduce and broadcast, which divide a chunk into shares

cdef int64_t share_of(HierarchicalCollectives self, const Chunk* chunk) noexcept nogil:
    cdef int64_t bytes = self.width * chunk.bytes
    cdef int64_t least = share_bytes(min(self.everyone.chunk, <int64_t>USUAL_CHUNK_BYTES), MOST_SHARES)
    cdef int64_t share = max(share_bytes(bytes, self.rails), least)
    return min(share if self.op.quantizer == NULL else in_whole_blocks(share), bytes)


cdef int list_shares(
    HierarchicalCollectives self, const Chunk* chunk, SegmentList* whole, int64_t offset, SegmentList* shares
) except -1 nogil:
    cdef int64_t share = share_of(self, chunk)
    cdef int rail
    for rail in range(self.rails):
        extend_by_range(
            &shares[rail], whole, offset + rail * share, within(self.width * chunk.bytes, rail * share, share)
        )
    return 0


cdef int reduce_inside(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    cdef Operation* inside = self.local.prepare(&chunk.inside, REDUCESCATTER, share_of(self, chunk))
    clear_list(&self.scratch)
    extend_by_range(&self.scratch, &self.op.sends[0], chunk.offset, chunk.bytes)
    list_shares(self, chunk, widened(self, chunk), 0, inside.sends.data())
    return submit_reduction(self, chunk)


cdef int submit_reduction(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    """Reduce what the operation lists for this rank into the chunk's `share`."""
    reserve(&chunk.share, chunk.inside.sends[self.local_rank].bytes)
    chunk.inside.receives[0] = chunk.share.seglist
    chunk.inside.reduction = stage_of(self.reduction, True, False)
    return submit(self, chunk)


cdef inline bint gets_result(HierarchicalCollectives self) noexcept nogil:
    return self.root.host == <int>ALL or self.root.host == self.own_host


cdef int reduce_along_rail(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    cdef Reduction across = stage_of(self.reduction, False, True)
    if self.rail is not None:
        self.rail.allreduce(&across, &chunk.share.seglist, &chunk.share.seglist, self.root.host)
    return gather_shares(self, chunk) if gets_result(self) else 0


cdef int gather_shares(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    cdef Operation* inside = self.local.prepare(&chunk.inside, ALLGATHER, share_of(self, chunk))
    inside.sends[0] = chunk.share.seglist
    if self.width == 1:
        list_shares(self, chunk, &self.op.receives[0], chunk.offset, inside.receives.data())
    else:
        list_shares(self, chunk, &chunk.wide.seglist, 0, inside.receives.data())
    return submit(self, chunk)


cdef int narrow_result(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    if self.width == 2 and gets_result(self):
        self.reduction.narrow(chunk.wide.view.data, chunk.narrow.view.data, chunk.bytes // 2)
        write_range(&self.op.receives[0], chunk.offset, chunk.bytes, chunk.narrow.view.data)
    return 0


cdef int allreduce_in_int8(HierarchicalCollectives self, int64_t chunk_bytes) except -1 nogil:
    """The sums inside a host are exact, and only what crosses a rail is quantized."""
    cdef Phase[MOST_PHASES] phases = [reduce_inside, send_shares, send_sums, receive_sums, narrow_result]
    return run_phases(self, chunk_bytes, phases, MOST_PHASES)


cdef int send_shares(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    if self.quantized is None:
        return 0
    cdef SegmentList* share = &chunk.share.seglist
    cdef int64_t size = block_bytes(&self.reduction)
    cdef int64_t start = (self.width * chunk.offset + self.local_rank * share_of(self, chunk)) // size
    cdef Blocks blocks = Blocks(
        self.op.quantizer, stage_of(self.reduction, False, True), share, share, 0, &self.op.errors, start
    )
    return self.quantized.send_shares(chunk.index, blocks, share.bytes // size)


cdef int send_sums(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    return 0 if self.quantized is None else self.quantized.send_sums(chunk.index)


cdef int receive_sums(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    if self.quantized is not None:
        self.quantized.receive_sums(chunk.index)
    return gather_shares(self, chunk)


cdef int broadcast_from_root(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    if self.own_host != self.root.host:
        return 0
    cdef Operation* inside = self.local.prepare(&chunk.inside, BROADCAST, chunk.bytes)
    inside.root = self.root.local_rank
    extend_by_range(&inside.sends[0], &self.op.sends[0], chunk.offset, chunk.bytes)
    extend_by_range(&inside.receives[0], &self.op.receives[0], chunk.offset, chunk.bytes)
    return submit(self, chunk)


cdef int broadcast_along_rail(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    cdef Operation* inside = self.local.prepare(&chunk.inside, ALLGATHER, share_of(self, chunk))
    list_shares(self, chunk, &self.op.receives[0], chunk.offset, inside.receives.data())
    inside.sends[0] = inside.receives[self.local_rank]
    if self.rail is not None:
        self.rail.broadcast(&inside.sends[0], &inside.sends[0], self.root.host, self.op.longest // self.rails)
    return 0 if self.own_host == self.root.host else submit(self, chunk)


# Reducescatter and allgather, in which each member has a part

cdef inline SegmentList* list_of(HierarchicalCollectives self, size_t host, size_t local_rank) noexcept nogil:
    cdef int member = self.hosts[host][local_rank]
    return &self.op.receives[member] if self.op.kind == ALLGATHER else &self.op.sends[member]


cdef int64_t part_bytes(HierarchicalCollectives self) noexcept nogil:
    """The size of a part at which all parts together are about a chunk, even if some members have none."""
    cdef int64_t total = 0, longest = max(self.op.longest, 1)
    cdef size_t host, local_rank
    for host in range(self.hosts.size()):
        for local_rank in range(self.hosts[host].size()):
            total += list_of(self, host, local_rank).bytes
    return share_bytes(self.everyone.chunk // self.width, max((total + longest - 1) // longest, 1))


cdef int64_t on_rail(
    HierarchicalCollectives self, const Chunk* chunk, int rail, size_t host, SegmentList* parts
) except -1 nogil:
    """The bytes of a host's parts that go by a rail. The parts are added to `parts`, unless it is NULL."""
    cdef int64_t bytes = 0
    cdef size_t local_rank = rail
    while local_rank < self.hosts[host].size():
        bytes += bytes_within(list_of(self, host, local_rank), chunk.offset, chunk.bytes)
        if parts != NULL:
            extend_by_range(parts, list_of(self, host, local_rank), chunk.offset, chunk.bytes)
        local_rank += self.rails
    return bytes


cdef int list_parts(HierarchicalCollectives self, const Chunk* chunk) except -1 nogil:
    """List all parts in `scratch`, by rail and then by host.

    `counts` gets the offset of each rail's parts for each host, in the same order, and then the total.
    """
    cdef size_t host
    cdef int rail
    clear_list(&self.scratch)
    self.counts.assign(1, 0)
    for rail in range(self.rails):
        for host in range(self.hosts.size()):
            on_rail(self, chunk, rail, host, &self.scratch)
            self.counts.push_back(self.width * self.scratch.bytes)
    return 0


cdef inline int64_t start_of(HierarchicalCollectives self, int rail, size_t host) noexcept nogil:
    """After `list_parts`. The host may be one past the last."""
    return self.counts[rail * self.hosts.size() + host]


cdef int list_own_hosts_parts(
    HierarchicalCollectives self, const Chunk* chunk, int rail, Buffer* buffer, int64_t start,
    SegmentList* parts,
) except -1 nogil:
    """A rail's parts of this host lie in the buffer from `start` on. List each under its local rank."""
    cdef size_t local_rank = rail
    cdef int64_t bytes
    while local_rank < self.hosts[self.own_host].size():
        bytes = bytes_within(list_of(self, self.own_host, local_rank), chunk.offset, chunk.bytes)
        append_segment(&parts[local_rank], &buffer.view, start, bytes)
        start += bytes
        local_rank += self.rails
    return 0


cdef int scatter_inside(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    """Leave in `share` this host's partial results for all the parts that this rank's rail carries."""
    cdef Operation* inside = self.local.prepare(&chunk.inside, REDUCESCATTER, 0)
    cdef int64_t start
    cdef int rail
    list_parts(self, chunk)
    cdef SegmentList* source = widened(self, chunk)
    for rail in range(self.rails):
        start = start_of(self, rail, 0)
        extend_by_range(&inside.sends[rail], source, start, start_of(self, rail + 1, 0) - start)
        inside.longest = max(inside.longest, inside.sends[rail].bytes)
    return submit_reduction(self, chunk)


cdef int scatter_along_rail(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    """Reduce the hosts' partial results, so that each reaches only its own host, and hand them out there."""
    cdef Operation* inside = self.local.prepare(&chunk.inside, ALLTOALL, chunk.bytes)
    cdef Buffer* results = &chunk.share if self.width == 1 else &chunk.narrow
    cdef int64_t start = 0 if self.rail is None else reduce_hosts_parts(self, chunk)
    if <int>self.hosts[self.own_host].size() == self.rails:
        write_range(&self.op.receives[0], chunk.offset, chunk.bytes, results.view.data + start)
        return 0
    if self.rail is not None:
        list_own_hosts_parts(self, chunk, self.local_rank, results, start, inside.sends.data())
    cdef SegmentList* from_rail = &inside.receives[self.local_rank % self.rails]
    extend_by_range(from_rail, &self.op.receives[0], chunk.offset, chunk.bytes)
    return submit(self, chunk)


cdef int64_t reduce_hosts_parts(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    """Return where this host's results begin: in `narrow` for a half type, and otherwise in `share`."""
    cdef Operation* across = &self.remote
    cdef int64_t start = 0, own_start = 0, bytes
    cdef size_t host
    across.kind, across.longest, across.reduction = REDUCESCATTER, 0, stage_of(self.reduction, False, True)
    reset_lists(&across.sends, self.hosts.size())
    reset_lists(&across.receives, 1)
    for host in range(self.hosts.size()):
        own_start = start if <int>host == self.own_host else own_start
        bytes = self.width * on_rail(self, chunk, self.local_rank, host, NULL)
        append_segment(&across.sends[host], &chunk.share.view, start, bytes)
        across.longest = max(across.longest, bytes)
        start += bytes
    across.receives[0] = across.sends[self.own_host]
    self.rail.run(across)
    if self.width == 1:
        return own_start
    bytes = across.receives[0].bytes // 2
    self.reduction.narrow(chunk.share.view.data + own_start, reserve(&chunk.narrow, bytes), bytes // 2)
    return 0


cdef int gather_inside(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    """The parts are gathered in `wide`, because a rank may have no result in which to keep them."""
    cdef Operation* inside = self.local.prepare(&chunk.inside, ALLGATHER, chunk.bytes)
    cdef int rail
    list_parts(self, chunk)
    reserve(&chunk.wide, self.scratch.bytes)
    extend_by_range(&inside.sends[0], &self.op.sends[0], chunk.offset, chunk.bytes)
    for rail in range(self.rails):
        list_own_hosts_parts(
            self, chunk, rail, &chunk.wide, start_of(self, rail, self.own_host), inside.receives.data()
        )
    return submit(self, chunk)


cdef int gather_along_rail(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    cdef Operation* inside = self.local.prepare(&chunk.inside, ALLGATHER, 0)
    cdef int own = self.own_host, rail
    cdef int64_t start, end
    cdef size_t host
    list_parts(self, chunk)
    for rail in range(self.rails):
        start, end = start_of(self, rail, 0), start_of(self, rail, own)
        append_segment(&inside.receives[rail], &chunk.wide.view, start, end - start)
        start, end = start_of(self, rail, own + 1), start_of(self, rail + 1, 0)
        append_segment(&inside.receives[rail], &chunk.wide.view, start, end - start)
        inside.longest = max(inside.longest, inside.receives[rail].bytes)
    inside.sends[0] = inside.receives[self.local_rank]
    if self.rail is not None and start_of(self, self.local_rank + 1, 0) > start_of(self, self.local_rank, 0):
        start = start_of(self, self.local_rank, 0)
        for host in range(self.hosts.size()):
            self.counts[host] = on_rail(self, chunk, self.local_rank, host, NULL)
        self.rail.group.allgather(chunk.wide.view.data + start, self.counts.data())
    return submit(self, chunk)


cdef int deliver_parts(HierarchicalCollectives self, Chunk* chunk) except -1 nogil:
    list_parts(self, chunk)
    write_range(&self.scratch, 0, self.scratch.bytes, chunk.wide.view.data)
    return 0


cdef int alltoall(HierarchicalCollectives self) except -1 nogil:
    """Nothing can be combined on the way, so members on different hosts exchange their data directly."""
    cdef Chunk* chunk = &self.chunks[0]
    cdef Operation* inside = self.local.prepare(&chunk.inside, ALLTOALL, self.op.longest)
    cdef size_t local_rank
    cdef int member
    self.remote = self.op[0]
    for local_rank in range(self.hosts[self.own_host].size()):
        member = self.hosts[self.own_host][local_rank]
        inside.sends[local_rank] = self.op.sends[member]
        inside.receives[local_rank] = self.op.receives[member]
        clear_list(&self.remote.sends[member])
        clear_list(&self.remote.receives[member])
    submit(self, chunk)
    self.everyone.alltoall(&self.remote)
    return self.local.wait_for(chunk.awaited)
