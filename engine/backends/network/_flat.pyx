"""The flat collectives, in which all members of a group talk to each other over the network.

A segment list is processed one *chunk* at a time, so that buffers stay small and counts stay far below 2^31.
A *part* is the range of a chunk that belongs to one member. Except in `sum_in_library`, the network carries
only original values and final results, and each element is reduced in the members' order.
"""

cimport cython

from engine.backends._interface cimport ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST
from engine.backends._reduction cimport AVERAGE, FLOAT32, FLOAT64, SUM, Operands, apply_reduction, stage_of
from engine.backends._segment_lists cimport (
    Contributions, address_of_range, bytes_within, copy_range, read_range, reduce_range, write_range,
)
from engine.backends.network._buffers cimport reserve, share_bytes, within


@cython.final
cdef class FlatCollectives:
    def __cinit__(self, Transport transport, Group group, int64_t chunk, bint deterministic):
        self.transport = transport
        self.group = group
        self.chunk = chunk
        self.deterministic = deterministic
        self.sent.resize(group.size)
        self.received.resize(group.size)
        self.parts.resize(group.size)

    cdef int64_t part_bytes(self) noexcept nogil:
        return share_bytes(self.chunk, self.group.size)

    cdef int run(self, Operation* op) except -1 nogil:
        if op.kind == ALLREDUCE:
            return self.allreduce(
                &op.reduction, &op.sends[0], &op.receives[0], op.root if op.to_root else <int>ALL
            )
        if op.kind == BROADCAST:
            return self.broadcast(&op.sends[0], &op.receives[0], op.root)
        if op.kind == ALLTOALL:
            return self.alltoall(op)
        return allgather(self, op) if op.kind == ALLGATHER else reducescatter(self, op)

    cdef int allreduce(
        self, const Reduction* reduction, SegmentList* source, SegmentList* target, int root
    ) except -1 nogil:
        """Only the root gets the result, unless the root is ALL."""
        cdef bint adds_reals = reduction.op in (SUM, AVERAGE) and reduction.dtype in (FLOAT32, FLOAT64)
        cdef int64_t offset = 0, bytes
        while offset < source.bytes:
            bytes = bytes_within(source, offset, self.chunk)
            if self.group.size == 2:
                reduce_in_pair(self, reduction, source, target, offset, bytes, root)
            elif root == ALL and adds_reals and not self.deterministic:
                sum_in_library(self, reduction, source, target, offset, bytes)
            else:
                reduce_by_shares(self, reduction, source, target, offset, bytes, root)
            offset += bytes
            after_chunk(self.transport, offset < source.bytes)
        return 0

    cdef int broadcast(self, SegmentList* source, SegmentList* target, int root) except -1 nogil:
        cdef int64_t offset = 0, bytes
        cdef char* data
        while offset < source.bytes:
            bytes = bytes_within(source, offset, self.chunk)
            if self.group.rank == root:
                self.group.broadcast(send_buffer(self, source, offset, bytes), bytes, root)
                copy_range(source, target, offset, bytes)
            else:
                data = receive_buffer(self, target, offset, bytes)
                self.group.broadcast(data, bytes, root)
                unpack(self, target, offset, bytes, data)
            offset += bytes
            after_chunk(self.transport, offset < source.bytes)
        return 0

    cdef int alltoall(self, Operation* op) except -1 nogil:
        cdef int64_t part = self.part_bytes(), offset = 0
        cdef int own = self.group.rank, member
        while offset < op.longest:
            for member in range(self.group.size):
                self.received[member] = bytes_within(&op.receives[member], offset, part)
            exchange_parts(self, op, offset)
            copy_range(&op.sends[own], &op.receives[own], offset, part)
            for member in range(self.group.size):
                if member != own:
                    write_range(&op.receives[member], offset, part, self.parts[member])
            offset += part
            after_chunk(self.transport, offset < op.longest)
        return 0


cdef int after_chunk(Transport transport, bint more) except -1 nogil:
    """Pause between chunks, so that other process sets and signal handlers can run."""
    transport.moved = True
    return transport.pause() if more else 0


cdef char* send_buffer(
    FlatCollectives self, SegmentList* seglist, int64_t offset, int64_t bytes
) except NULL nogil:
    """Return a range as contiguous memory: the tensor's own if possible, and otherwise a packed copy."""
    cdef char* data = address_of_range(seglist, offset, bytes) if self.transport.is_zero_copy else NULL
    if data == NULL:
        data = reserve(&self.outgoing, bytes)
        read_range(seglist, offset, bytes, data)
    return data


cdef char* receive_buffer(
    FlatCollectives self, SegmentList* seglist, int64_t offset, int64_t bytes
) except NULL nogil:
    """Return contiguous memory in which to receive a range. The caller must call `unpack` afterwards."""
    cdef char* data = address_of_range(seglist, offset, bytes) if self.transport.is_zero_copy else NULL
    return data if data != NULL else reserve(&self.incoming, bytes)


cdef void unpack(
    FlatCollectives self, SegmentList* seglist, int64_t offset, int64_t bytes, const char* data
) noexcept nogil:
    if data == self.incoming.memory.data():
        write_range(seglist, offset, bytes, data)


cdef int alltoall_into_parts(FlatCollectives self, const char* data) except -1 nogil:
    cdef int64_t bytes = 0, count
    cdef int member
    for count in self.received:
        bytes += count
    cdef char* incoming = reserve(&self.incoming, bytes)
    self.group.alltoall(data, self.sent.data(), incoming, self.received.data())
    for member in range(self.group.size):
        self.parts[member] = incoming
        incoming += self.received[member]
    return 0


cdef int exchange_parts(FlatCollectives self, Operation* op, int64_t offset) except -1 nogil:
    """Send each other member a part of its segment list.

    The caller has put the sizes to expect in `received`.
    """
    cdef int64_t part = self.part_bytes(), bytes = 0
    cdef int own = self.group.rank, member
    for member in range(self.group.size):
        self.sent[member] = 0 if member == own else bytes_within(&op.sends[member], offset, part)
        bytes += self.sent[member]
    self.received[own] = 0
    cdef char* data = reserve(&self.outgoing, bytes)
    for member in range(self.group.size):
        read_range(&op.sends[member], offset, self.sent[member], data)
        data += self.sent[member]
    return alltoall_into_parts(self, data - bytes)


cdef inline Contributions contributions(FlatCollectives self) noexcept nogil:
    return Contributions(self.parts.data(), self.group.size, self.group.rank)


cdef int allgather(FlatCollectives self, Operation* op) except -1 nogil:
    cdef int64_t part = self.part_bytes(), offset = 0, bytes, own_start = 0
    cdef char* data
    cdef int member
    while offset < op.longest:
        bytes = 0
        for member in range(self.group.size):
            if member == self.group.rank:
                own_start = bytes
            self.received[member] = bytes_within(&op.receives[member], offset, part)
            bytes += self.received[member]
        data = reserve(&self.incoming, bytes)
        read_range(&op.sends[0], offset, part, data + own_start)
        self.group.allgather(data, self.received.data())
        for member in range(self.group.size):
            write_range(&op.receives[member], offset, part, data)
            data += self.received[member]
        offset += part
        after_chunk(self.transport, offset < op.longest)
    return 0


cdef int reducescatter(FlatCollectives self, Operation* op) except -1 nogil:
    cdef SegmentList* own = &op.sends[self.group.rank]
    cdef int64_t part = self.part_bytes(), offset = 0
    while offset < op.longest:
        self.received.assign(self.group.size, bytes_within(own, offset, part))
        exchange_parts(self, op, offset)
        reduce_range(&op.reduction, own, &op.receives[0], offset, part, contributions(self), NULL, NULL)
        offset += part
        after_chunk(self.transport, offset < op.longest)
    return 0


# Three ways to allreduce a chunk

cdef int reduce_in_pair(
    FlatCollectives self, const Reduction* reduction, SegmentList* source, SegmentList* target,
    int64_t offset, int64_t bytes, int root,
) except -1 nogil:
    """Two members swap their chunks and both reduce. That sends no more than a ring, and takes one step."""
    cdef int own = self.group.rank
    self.sent[own] = self.received[own] = 0
    self.sent[1 - own] = 0 if root == own else bytes
    self.received[1 - own] = 0 if root == 1 - own else bytes
    alltoall_into_parts(self, send_buffer(self, source, offset, bytes))
    if root != 1 - own:
        reduce_range(reduction, source, target, offset, bytes, contributions(self), NULL, NULL)
    return 0


cdef int reduce_by_shares(
    FlatCollectives self, const Reduction* reduction, SegmentList* source, SegmentList* target,
    int64_t offset, int64_t bytes, int root,
) except -1 nogil:
    """Reduce-scatter and allgather: each member reduces one share, and distributes the result."""
    cdef int64_t share = share_bytes(bytes, self.group.size)
    cdef int member
    for member in range(self.group.size):
        self.sent[member] = within(bytes, member * share, share)
    cdef int64_t start = min(self.group.rank * share, bytes), end = start + self.sent[self.group.rank]
    self.received.assign(self.group.size, end - start)
    alltoall_into_parts(self, send_buffer(self, source, offset, bytes))
    cdef char* results = reserve(&self.outgoing, bytes)
    reduce_range(
        reduction, source, target, offset + start, end - start, contributions(self), results + start, NULL
    )
    if root != ALL:
        return gather_shares(self, results + start, target, offset, root)
    self.group.allgather(results, self.sent.data())
    write_range(target, offset, start, results)
    write_range(target, offset + end, bytes - end, results + end)
    return 0


cdef int gather_shares(
    FlatCollectives self, const char* own, SegmentList* target, int64_t offset, int root
) except -1 nogil:
    """Gather the reduced shares at the root. On entry, `sent` holds their sizes."""
    cdef int64_t own_bytes = self.sent[self.group.rank]
    cdef int member
    self.received.swap(self.sent)
    self.sent.assign(self.group.size, 0)
    self.sent[root] = own_bytes
    if self.group.rank != root:
        self.received.assign(self.group.size, 0)
    alltoall_into_parts(self, own)
    for member in range(self.group.size):
        write_range(target, offset, self.received[member], self.parts[member])
        offset += self.received[member]
    return 0


cdef int sum_in_library(
    FlatCollectives self, const Reduction* reduction, SegmentList* source, SegmentList* target,
    int64_t offset, int64_t bytes,
) except -1 nogil:
    """Use the library's allreduce. It needs fewer connections, but its bits depend on an element's offset."""
    cdef Reduction adding = stage_of(reduction[0], False, False)
    cdef char* data = receive_buffer(self, target, offset, bytes)
    if data != address_of_range(source, offset, bytes):
        read_range(source, offset, bytes, data)
    scale(stage_of(reduction[0], True, False), data, bytes)
    self.group.sum(data, bytes, &adding)
    scale(stage_of(reduction[0], False, True), data, bytes)
    unpack(self, target, offset, bytes, data)
    return 0


cdef void scale(Reduction reduction, char* data, int64_t bytes) noexcept nogil:
    cdef const char* source = data
    if reduction.prescale != 1 or reduction.postscale != 1 or reduction.divisor != 1:
        apply_reduction(reduction, Operands(data, &source, 1, bytes, NULL, NULL))
