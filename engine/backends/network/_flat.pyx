"""The flat collectives, in which all members of a group talk to each other over the network.

A segment list is processed one *chunk* at a time, so that buffers stay small and counts stay far below 2^31.
A *part* is the range of a chunk that belongs to one member. Except in `sum_in_library`, the network carries
only original values and final results, and each element is reduced in the members' order.
"""

cimport cython

from engine.backends._interface cimport ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST
from engine.backends._reduction cimport AVERAGE, FLOAT32, FLOAT64, SUM, Operands, apply_reduction, stage_of
from engine.backends._segment_lists cimport (
    address_of_range, bytes_within, copy_range, extend_by_range, read_range, reset_lists, write_range,
)
from engine.backends.network._buffers cimport reserve, share_bytes, within


cdef enum:
    MOST_DIRECT_MEMBERS = 8  # More of them gather in the library's ring, which needs only two connections.
    PIECE_BYTES = 128 << 10  # A member of a chain passes this much on at a time.


@cython.final
cdef class FlatCollectives:
    def __cinit__(
        self, Transport transport, Group group, list members, int rank, int64_t chunk, bint deterministic
    ):
        self.transport = transport
        self.group = group
        self.rank, self.size = rank, len(members)
        self.exchange = DirectExchange(transport, members, rank, share_bytes(chunk, self.size))
        self.chunk = chunk
        self.deterministic = deterministic
        self.counts.resize(self.size)

    cdef int run(self, Operation* op) except -1 nogil:
        if op.kind == ALLREDUCE:
            return self.allreduce(
                &op.reduction, &op.sends[0], &op.receives[0], op.root if op.to_root else <int>ALL
            )
        if op.kind == BROADCAST:
            return self.broadcast(&op.sends[0], &op.receives[0], op.root, op.longest)
        if op.kind == ALLTOALL:
            return self.alltoall(op)
        return allgather(self, op) if op.kind == ALLGATHER else reducescatter(self, op)

    cdef int allreduce(
        self, const Reduction* reduction, SegmentList* source, SegmentList* target, int root
    ) except -1 nogil:
        """Only the root gets the result, unless the root is ALL."""
        if self.size == 2:
            return reduce_in_pair(self, reduction, source, target, root)
        cdef bint adds_reals = reduction.op in (SUM, AVERAGE) and reduction.dtype in (FLOAT32, FLOAT64)
        cdef int64_t offset = 0, bytes
        while offset < source.bytes:
            bytes = bytes_within(source, offset, self.chunk)
            if root == ALL and adds_reals and not self.deterministic:
                sum_in_library(self, reduction, source, target, offset, bytes)
            else:
                reduce_by_shares(self, reduction, source, target, offset, bytes, root)
            offset += bytes
            self.transport.after_chunk(offset < source.bytes)
        return 0

    cdef int broadcast(
        self, SegmentList* source, SegmentList* target, int root, int64_t total
    ) except -1 nogil:
        """`total` is the bytes of this call and of those that belong with it, for choosing the algorithm."""
        if self.size > 2:
            return broadcast_chunks(self, source, target, root, total >= self.size * <int64_t>PIECE_BYTES)
        self.exchange.clear()
        if self.rank == root:
            self.exchange.sends[0] = self.exchange.sends[1] = source
        self.exchange.receives[root] = target
        return self.exchange.copy()

    cdef int alltoall(self, Operation* op) except -1 nogil:
        cdef int member
        for member in range(self.size):
            self.exchange.sends[member] = &op.sends[member]
            self.exchange.receives[member] = &op.receives[member]
        return self.exchange.copy()


cdef char* room_for(
    FlatCollectives self, SegmentList* seglist, int64_t offset, int64_t bytes
) except NULL nogil:
    """Return contiguous memory for a range: the tensor's own if possible, and otherwise the buffer."""
    cdef char* data = address_of_range(seglist, offset, bytes) if self.transport.is_zero_copy else NULL
    return data if data != NULL else reserve(&self.buffer, bytes)


cdef void unpack(
    FlatCollectives self, SegmentList* seglist, int64_t offset, int64_t bytes, const char* data
) noexcept nogil:
    if data == self.buffer.memory.data():
        write_range(seglist, offset, bytes, data)


cdef int broadcast_chunks(
    FlatCollectives self, SegmentList* source, SegmentList* target, int root, bint in_chain
) except -1 nogil:
    """The library's tree takes fewer hops than a chain, but its root sends the data once for each level."""
    cdef int64_t offset = 0, bytes
    cdef char* data
    while offset < source.bytes:
        bytes = bytes_within(source, offset, self.chunk)
        data = room_for(self, source if self.rank == root else target, offset, bytes)
        if self.rank == root and data == self.buffer.memory.data():
            read_range(source, offset, bytes, data)
        if in_chain:
            pass_along_chain(self, data, bytes, root)
        else:
            self.group.broadcast(data, bytes, root)
        if self.rank == root:
            copy_range(source, target, offset, bytes)
        else:
            unpack(self, target, offset, bytes, data)
        offset += bytes
        self.transport.after_chunk(offset < source.bytes)
    return 0


cdef int pass_along_chain(FlatCollectives self, char* data, int64_t bytes, int root) except -1 nogil:
    cdef int previous = self.exchange.members[(self.rank + self.size - 1) % self.size]
    cdef int following = self.exchange.members[(self.rank + 1) % self.size]
    cdef int pieces = (bytes + PIECE_BYTES - 1) // PIECE_BYTES, piece
    cdef bint is_last = (self.rank + 1) % self.size == root
    cdef int64_t at
    self.received = self.sent = 0
    for piece in range(pieces):
        at = piece * <int64_t>PIECE_BYTES
        if self.rank != root:  # one at a time, since MPI may complete several receives in any order
            self.transport.receive(previous, data + at, within(bytes, at, PIECE_BYTES), &self.received)
            self.transport.wait(&self.received, piece + 1)
        if not is_last:
            self.transport.send(following, data + at, within(bytes, at, PIECE_BYTES), &self.sent)
    return self.transport.wait(&self.sent, 0 if is_last else pieces)


cdef int allgather(FlatCollectives self, Operation* op) except -1 nogil:
    cdef int member
    if self.size > (MOST_DIRECT_MEMBERS if self.transport.is_zero_copy else 2):
        return allgather_in_library(self, op)
    for member in range(self.size):
        self.exchange.sends[member] = &op.sends[0]
        self.exchange.receives[member] = &op.receives[member]
    return self.exchange.copy()


cdef int allgather_in_library(FlatCollectives self, Operation* op) except -1 nogil:
    cdef int64_t part = self.exchange.part_bytes, offset = 0, bytes, own_start = 0
    cdef char* data
    cdef int member
    while offset < op.longest:
        bytes = 0
        for member in range(self.size):
            if member == self.rank:
                own_start = bytes
            self.counts[member] = bytes_within(&op.receives[member], offset, part)
            bytes += self.counts[member]
        data = reserve(&self.buffer, bytes)
        read_range(&op.sends[0], offset, part, data + own_start)
        self.group.allgather(data, self.counts.data())
        for member in range(self.size):
            write_range(&op.receives[member], offset, part, data)
            data += self.counts[member]
        offset += part
        self.transport.after_chunk(offset < op.longest)
    return 0


cdef int reducescatter(FlatCollectives self, Operation* op) except -1 nogil:
    cdef int member
    self.exchange.clear()
    for member in range(self.size):
        self.exchange.sends[member] = &op.sends[member]
    return self.exchange.reduce(&op.reduction, &op.receives[0])


# Three ways to allreduce

cdef int reduce_in_pair(
    FlatCollectives self, const Reduction* reduction, SegmentList* source, SegmentList* target, int root
) except -1 nogil:
    """Two members swap their values and both reduce. That sends no more than a ring, and takes one step."""
    cdef int member
    self.exchange.clear()
    for member in range(2):
        if root == <int>ALL or root == member:
            self.exchange.sends[member] = source
    return self.exchange.reduce(reduction, target)


cdef int reduce_by_shares(
    FlatCollectives self, const Reduction* reduction, SegmentList* source, SegmentList* target,
    int64_t offset, int64_t bytes, int root,
) except -1 nogil:
    """Reduce-scatter and allgather: each member reduces one share of a chunk, and distributes the result.

    It keeps that result in the buffer, because a rank that has joined has no tensor for it.
    """
    cdef int member
    list_shares(self, source, offset, bytes)
    self.exchange.clear()
    for member in range(self.size):
        self.exchange.sends[member] = &self.shares[member]
    reserve(&self.buffer, self.shares[self.rank].bytes)
    self.exchange.reduce(reduction, &self.buffer.seglist)

    list_shares(self, target, offset, bytes)
    self.exchange.clear()
    for member in range(self.size):
        if root == <int>ALL or root == member:
            self.exchange.sends[member] = &self.buffer.seglist
        if root == <int>ALL or root == self.rank:
            self.exchange.receives[member] = &self.shares[member]
    return self.exchange.copy()


cdef int list_shares(FlatCollectives self, SegmentList* whole, int64_t offset, int64_t bytes) except -1 nogil:
    cdef int64_t share = share_bytes(bytes, self.size)
    cdef int member
    reset_lists(&self.shares, self.size)
    for member in range(self.size):
        extend_by_range(
            &self.shares[member], whole, offset + member * share, within(bytes, member * share, share)
        )
    return 0


cdef int sum_in_library(
    FlatCollectives self, const Reduction* reduction, SegmentList* source, SegmentList* target,
    int64_t offset, int64_t bytes,
) except -1 nogil:
    """Use the library's allreduce. It needs fewer connections, but its bits depend on an element's offset."""
    cdef Reduction adding = stage_of(reduction[0], False, False)
    cdef char* data = room_for(self, target, offset, bytes)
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
