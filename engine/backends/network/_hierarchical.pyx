"""The hierarchical collectives, which use shared memory inside each host and the network between hosts.

*Rail* k consists of the kth member of every host. There are as many rails as the smallest host has members,
so hosts may be uneven. The members of rail 0 are the hosts' *leaders*. A *share* is the range of a chunk that
one rail reduces.
"""

cimport cython

from engine.backends._interface cimport ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER
from engine.backends._reduction cimport FLOAT32, Reduction, stage_of
from engine.backends._segment_lists cimport (
    address_of_range, append_segment, bytes_within, clear_list, extend_by_range, read_range, reset_lists,
    write_range,
)
from engine.backends.network._buffers cimport reserve, share_bytes, within
from engine.backends.network._flat cimport ALL, after_chunk


cdef enum:
    # This sets a least size for a share, since a small tensor is faster on one rail.
    MOST_SHARES_IN_CHUNK = 32


cdef struct Location:
    int host
    int local_rank


@cython.final
cdef class HierarchicalCollectives:
    def __cinit__(
        self, LocalGroup local, FlatCollectives everyone, FlatCollectives rail, list hosts, int own_host
    ):
        self.local = local
        self.everyone = everyone
        self.rail = rail
        self.rails = min(map(len, hosts))
        self.hosts = hosts
        self.own_host = own_host
        self.local_rank = local.backend.rank

    cdef int run(self, Operation* op) except -1 nogil:
        if op.kind == BROADCAST:
            return broadcast(self, op)
        if op.kind == ALLGATHER:
            return allgather(self, op)
        if op.kind == ALLTOALL:
            return alltoall(self, op)
        if op.reduction.partial_kernel == NULL:
            return self.everyone.run(op)
        if op.kind == ALLREDUCE:
            return allreduce(
                self, op.reduction, &op.sends[0], &op.receives[0],
                locate(self, op.root).host if op.to_root else <int>ALL,
            )
        return reducescatter(self, op)


cdef Location locate(HierarchicalCollectives self, int member) noexcept nogil:
    cdef int host, local_rank
    for host in range(<int>self.hosts.size()):
        for local_rank in range(<int>self.hosts[host].size()):
            if self.hosts[host][local_rank] == member:
                return Location(host, local_rank)
    return Location(0, 0)


cdef int allreduce(
    HierarchicalCollectives self, Reduction reduction, SegmentList* source, SegmentList* target, int root_host
) except -1 nogil:
    """Only the members on `root_host` get the result, unless that is ALL."""
    cdef int64_t chunk = self.everyone.chunk, offset = 0, bytes
    if reduction.widen != NULL:
        reduction.kernel = reduction.partial_kernel
        reduction.dtype = FLOAT32
        chunk //= 2
    while offset < source.bytes:
        bytes = bytes_within(source, offset, chunk)
        if reduction.widen == NULL:
            allreduce_chunk(self, reduction, source, target, offset, bytes, root_host)
        else:
            read_range(source, offset, bytes, reserve(&self.narrow, bytes))
            reduction.widen(self.narrow.view.data, reserve(&self.wide, 2 * bytes), bytes // 2)
            allreduce_chunk(self, reduction, &self.wide.seglist, &self.wide.seglist, 0, 2 * bytes, root_host)
            reduction.narrow(self.wide.view.data, self.narrow.view.data, bytes // 2)
            write_range(target, offset, bytes, self.narrow.view.data)
        offset += bytes
        after_chunk(self.local.transport, offset < source.bytes)
    return 0


cdef int allreduce_chunk(
    HierarchicalCollectives self, Reduction reduction, SegmentList* source, SegmentList* target,
    int64_t offset, int64_t bytes, int root_host,
) except -1 nogil:
    """Reduce-scatter inside the host, allreduce each share along its rail, and allgather inside the host."""
    cdef int64_t least = share_bytes(self.everyone.chunk, MOST_SHARES_IN_CHUNK)
    cdef int64_t share = min(max(share_bytes(bytes, self.rails), least), bytes)
    cdef Reduction across = stage_of(reduction, False, True)
    cdef int rail
    reserve(&self.share, within(bytes, self.local_rank * share, share))

    cdef Operation* op = self.local.prepare(REDUCESCATTER, share)
    op.reduction = stage_of(reduction, True, False)
    for rail in range(self.rails):
        extend_by_range(&op.sends[rail], source, offset + rail * share, within(bytes, rail * share, share))
    op.receives[0] = self.share.seglist
    self.local.run()

    if self.rail is not None:
        self.rail.allreduce(&across, &self.share.seglist, &self.share.seglist, root_host)
    if root_host != ALL and root_host != self.own_host:
        return 0

    op = self.local.prepare(ALLGATHER, share)
    op.sends[0] = self.share.seglist
    for rail in range(self.rails):
        extend_by_range(&op.receives[rail], target, offset + rail * share, within(bytes, rail * share, share))
    return self.local.run()


cdef int reducescatter(HierarchicalCollectives self, Operation* op) except -1 nogil:
    """Reduce-scatter inside the host, and then along each rail, so that a result reaches only its own host.

    A member's result comes by the rail that it is on. The members of a larger host that are on no rail are
    dealt to the rails in turn, and get their results through shared memory.
    """
    cdef Reduction reduction = op.reduction
    cdef int width = 1 if reduction.widen == NULL else 2, member
    cdef int64_t offset = 0, total = 0
    if op.longest == 0:
        return 0
    if width == 2:
        reduction.kernel = reduction.partial_kernel
        reduction.dtype = FLOAT32
    for member in range(self.everyone.group.size):
        total += op.sends[member].bytes
    cdef int64_t part = share_bytes(self.everyone.chunk // width, (total + op.longest - 1) // op.longest)
    while offset < op.longest:
        scatter_inside(self, op, reduction, offset, part, width)
        if self.rail is not None:
            scatter_along_rail(self, op, reduction, offset, part, width)
        hand_out(self, op, offset, part)
        offset += part
        after_chunk(self.local.transport, offset < op.longest)
    return 0


cdef int64_t on_rail(
    HierarchicalCollectives self, Operation* op, int rail, size_t host, int64_t offset, int64_t part,
    SegmentList* parts,
) except -1 nogil:
    """The bytes of the parts that a rail carries to a host. They are added to `parts`, unless it is NULL."""
    cdef int64_t bytes = 0
    cdef size_t local_rank = rail
    while local_rank < self.hosts[host].size():
        bytes += bytes_within(&op.sends[self.hosts[host][local_rank]], offset, part)
        if parts != NULL:
            extend_by_range(parts, &op.sends[self.hosts[host][local_rank]], offset, part)
        local_rank += self.rails
    return bytes


cdef int scatter_inside(
    HierarchicalCollectives self, Operation* op, Reduction reduction, int64_t offset, int64_t part, int width
) except -1 nogil:
    """Leave in `share` this host's partial results for all the parts that this rank's rail carries."""
    cdef Operation* inside = self.local.prepare(REDUCESCATTER, 0)
    cdef SegmentList* source = &self.source if width == 1 else &self.wide.seglist
    cdef int64_t start = 0
    cdef size_t host
    cdef int rail
    self.counts.assign(self.rails, 0)
    clear_list(&self.source)
    for rail in range(self.rails):
        for host in range(self.hosts.size()):
            self.counts[rail] += width * on_rail(self, op, rail, host, offset, part, &self.source)
    if width == 2:
        read_range(&self.source, 0, self.source.bytes, reserve(&self.narrow, self.source.bytes))
        reserve(&self.wide, 2 * self.source.bytes)
        reduction.widen(self.narrow.view.data, self.wide.view.data, self.source.bytes // 2)
    for rail in range(self.rails):
        extend_by_range(&inside.sends[rail], source, start, self.counts[rail])
        inside.longest = max(inside.longest, self.counts[rail])
        start += self.counts[rail]
    reserve(&self.share, inside.sends[self.local_rank].bytes)
    inside.receives[0] = self.share.seglist
    inside.reduction = stage_of(reduction, True, False)
    return self.local.run()


cdef int scatter_along_rail(
    HierarchicalCollectives self, Operation* op, Reduction reduction, int64_t offset, int64_t part, int width
) except -1 nogil:
    """Reduce the hosts' partial results, and leave in `target` the parts of this host's members."""
    cdef Operation* across = &self.remote
    cdef int64_t start = 0, bytes
    cdef size_t host
    across.kind, across.longest, across.reduction = REDUCESCATTER, 0, stage_of(reduction, False, True)
    reset_lists(&across.sends, self.hosts.size())
    reset_lists(&across.receives, 1)
    for host in range(self.hosts.size()):
        bytes = width * on_rail(self, op, self.local_rank, host, offset, part, NULL)
        append_segment(&across.sends[host], &self.share.view, start, bytes)
        across.longest = max(across.longest, bytes)
        start += bytes
    self.target = across.receives[0] = across.sends[self.own_host]
    self.rail.run(across)
    if width == 2 and self.target.bytes:
        bytes = self.target.bytes // 2
        reserve(&self.narrow, bytes)
        reduction.narrow(address_of_range(&self.target, 0, 2 * bytes), self.narrow.view.data, bytes // 2)
        self.target = self.narrow.seglist
    return 0


cdef int hand_out(HierarchicalCollectives self, Operation* op, int64_t offset, int64_t part) except -1 nogil:
    """Write the parts in `target` to the results of this rank, and of any members that are on no rail."""
    cdef const vector[int]* members = &self.hosts[self.own_host]
    cdef int64_t start = 0, bytes
    cdef size_t local_rank = self.local_rank
    if <int>members.size() == self.rails:
        if self.target.bytes:
            write_range(&op.receives[0], offset, part, address_of_range(&self.target, 0, self.target.bytes))
        return 0
    cdef Operation* inside = self.local.prepare(ALLTOALL, within(op.longest, offset, part))
    extend_by_range(&inside.receives[self.local_rank % self.rails], &op.receives[0], offset, part)
    while self.rail is not None and local_rank < members.size():
        bytes = bytes_within(&op.sends[members[0][local_rank]], offset, part)
        extend_by_range(&inside.sends[local_rank], &self.target, start, bytes)
        start += bytes
        local_rank += self.rails
    return self.local.run()


cdef int broadcast(HierarchicalCollectives self, Operation* op) except -1 nogil:
    """Broadcast inside the root's host, then among the leaders, and then inside the other hosts."""
    cdef Location root = locate(self, op.root)
    cdef int64_t offset = 0, bytes
    while offset < op.longest:
        bytes = within(op.longest, offset, self.everyone.chunk)
        clear_list(&self.source)
        clear_list(&self.target)
        extend_by_range(&self.source, &op.sends[0], offset, bytes)
        extend_by_range(&self.target, &op.receives[0], offset, bytes)
        if self.own_host == root.host:
            broadcast_inside(self, &self.source, &self.target, root.local_rank)
        if self.local_rank == 0:
            self.rail.broadcast(&self.target, &self.target, root.host)
        if self.own_host != root.host:
            broadcast_inside(self, &self.target, &self.target, 0)
        offset += bytes
        after_chunk(self.local.transport, offset < op.longest)
    return 0


cdef int broadcast_inside(
    HierarchicalCollectives self, const SegmentList* source, const SegmentList* target, int root
) except -1 nogil:
    cdef Operation* op = self.local.prepare(BROADCAST, source.bytes)
    op.root = root
    op.sends[0] = source[0]
    op.receives[0] = target[0]
    return self.local.run()


cdef int allgather(HierarchicalCollectives self, Operation* op) except -1 nogil:
    """Allgather inside each host, then among the leaders, and broadcast the other hosts' data inside each.

    In each pass, a buffer holds one part of every member's data, ordered by host.
    """
    cdef int64_t part = self.everyone.part_bytes(), offset = 0, total, start, end, bytes
    cdef Operation* inside
    cdef char* data
    cdef size_t host, local_rank
    cdef int member
    self.counts.resize(self.hosts.size())
    while offset < op.longest:
        total = start = 0
        for host in range(self.hosts.size()):
            if <int>host == self.own_host:
                start = total
            self.counts[host] = 0
            for member in self.hosts[host]:
                self.counts[host] += bytes_within(&op.receives[member], offset, part)
            total += self.counts[host]
        data = reserve(&self.wide, total)

        inside = self.local.prepare(ALLGATHER, within(op.longest, offset, part))
        extend_by_range(&inside.sends[0], &op.sends[0], offset, part)
        end = start
        for local_rank in range(self.hosts[self.own_host].size()):
            bytes = bytes_within(&op.receives[self.hosts[self.own_host][local_rank]], offset, part)
            append_segment(&inside.receives[local_rank], &self.wide.view, end, bytes)
            end += bytes
        self.local.run()
        if self.local_rank == 0:
            self.rail.group.allgather(data, self.counts.data())
        clear_list(&self.target)
        append_segment(&self.target, &self.wide.view, 0, start)
        append_segment(&self.target, &self.wide.view, end, total - end)
        broadcast_inside(self, &self.target, &self.target, 0)

        for host in range(self.hosts.size()):
            for member in self.hosts[host]:
                write_range(&op.receives[member], offset, part, data)
                data += bytes_within(&op.receives[member], offset, part)
        offset += part
        after_chunk(self.local.transport, offset < op.longest)
    return 0


cdef int alltoall(HierarchicalCollectives self, Operation* op) except -1 nogil:
    """Nothing can be combined on the way, so members on different hosts exchange their data directly."""
    cdef int64_t chunk = self.everyone.chunk, offset = 0
    cdef Operation* inside
    cdef size_t local_rank
    cdef int member
    while offset < op.longest:
        inside = self.local.prepare(ALLTOALL, within(op.longest, offset, chunk))
        for local_rank in range(self.hosts[self.own_host].size()):
            member = self.hosts[self.own_host][local_rank]
            extend_by_range(&inside.sends[local_rank], &op.sends[member], offset, chunk)
            extend_by_range(&inside.receives[local_rank], &op.receives[member], offset, chunk)
        self.local.run()
        offset += chunk
        after_chunk(self.local.transport, offset < op.longest)
    self.remote = op[0]
    for member in self.hosts[self.own_host]:
        clear_list(&self.remote.sends[member])
        clear_list(&self.remote.receives[member])
    return self.everyone.alltoall(&self.remote)
