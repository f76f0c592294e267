"""Segment lists that members send straight to each other, with no member in between.

The lists go one *part* at a time. The next part is posted before the last is awaited, so that the link has
data while the processor copies or reduces.

Over a byte stream, each side divides a part into *pieces* as suits its own tensors. A long contiguous run is
sent from where it lies, or received there, and what lies between two such runs passes through a buffer.
"""

cimport cython

from engine.backends._segment_lists cimport (
    Contributions, Run, bytes_within, copy_range, overlaps, read_range, reduce_range, run_at, write_range,
)
from engine.backends.network._buffers cimport reserve


cdef enum:
    STEPS_IN_FLIGHT = 2
    LEAST_RUN_BYTES = 64 << 10  # A shorter run is copied faster than it gets a system call of its own.


cdef struct Piece:
    char* data  # NULL if it passes through a buffer
    int64_t bytes


@cython.final
cdef class DirectExchange:
    def __cinit__(self, Transport transport, list members, int rank, int64_t part_bytes):
        self.transport = transport
        self.members = members
        self.rank, self.size = rank, len(members)
        self.part_bytes = part_bytes
        self.parts.resize(self.size)
        self.sends.resize(self.size)
        self.receives.resize(self.size)
        self.steps.resize(STEPS_IN_FLIGHT)
        for index in range(STEPS_IN_FLIGHT):
            self.steps[index].outgoing.resize(self.size)
            self.steps[index].incoming.resize(self.size)

    cdef void clear(self) noexcept nogil:
        cdef int member
        for member in range(self.size):
            self.sends[member] = self.receives[member] = NULL

    cdef int copy(self) except -1 nogil:
        """Fill each member's entry of `receives` with what that member, or this one itself, sends here."""
        return run(self, NULL, NULL)

    cdef int reduce(self, const Reduction* reduction, SegmentList* target) except -1 nogil:
        """Reduce what all members send here, in their order. If this one has no list, it only sends."""
        return run(self, reduction, target)


cdef int run(DirectExchange self, const Reduction* reduction, SegmentList* target) except -1 nogil:
    cdef int64_t longest = 0, index
    cdef int member
    for member in range(self.size):
        longest = max(longest, length_of(self.sends[member]), length_of(self.receives[member]))
    cdef int64_t count = (longest + self.part_bytes - 1) // self.part_bytes
    for index in range(count + 1):
        if index < count:
            post(self, index, reduction != NULL)
        if index > 0:
            finish(self, index - 1, reduction, target)
            self.transport.after_chunk(index < count)
    return 0


cdef inline int64_t length_of(const SegmentList* seglist) noexcept nogil:
    return 0 if seglist == NULL else seglist.bytes


cdef inline int64_t part_of(DirectExchange self, const SegmentList* seglist, int64_t offset) noexcept nogil:
    return 0 if seglist == NULL else bytes_within(seglist, offset, self.part_bytes)


cdef int post(DirectExchange self, int64_t index, bint reduces) except -1 nogil:
    """The members take their peers in different orders, so that they do not all begin with the same one."""
    cdef Step* step = &self.steps[index % STEPS_IN_FLIGHT]
    cdef int64_t offset = index * self.part_bytes, bytes
    cdef int distance, member
    step.posted = step.done = 0
    for distance in range(1, self.size):
        member = (self.rank + self.size - distance) % self.size
        if not reduces:
            post_pieces(self, step, member, offset, False)
        elif bytes := part_of(self, self.sends[self.rank], offset):
            step.posted += 1
            self.transport.receive(
                self.members[member], reserve(&step.incoming[member], bytes), bytes, &step.done
            )
    for distance in range(1, self.size):
        post_pieces(self, step, (self.rank + distance) % self.size, offset, True)
    return self.transport.progress()


cdef int post_pieces(DirectExchange self, Step* step, int member, int64_t start, bint sends) except -1 nogil:
    cdef SegmentList* seglist = self.sends[member] if sends else self.receives[member]
    cdef Buffer* buffer = &step.outgoing[member] if sends else &step.incoming[member]
    cdef int64_t bytes = part_of(self, seglist, start), at = 0
    cdef Piece piece
    while at < bytes:
        piece = piece_at(self, seglist, start + at, bytes - at, sends)
        if piece.data == NULL:
            piece.data = reserve(buffer, bytes) + at
            if sends:
                read_range(seglist, start + at, piece.bytes, piece.data)
        step.posted += 1
        if sends:
            self.transport.send(self.members[member], piece.data, piece.bytes, &step.done)
        else:
            self.transport.receive(self.members[member], piece.data, piece.bytes, &step.done)
        at += piece.bytes
    return 0


cdef Piece piece_at(
    DirectExchange self, SegmentList* seglist, int64_t offset, int64_t limit, bint sends
) noexcept nogil:
    cdef int64_t buffered = 0 if self.transport.is_zero_copy else limit
    cdef Run run
    while buffered < limit:
        run = run_at(seglist, offset + buffered, limit - buffered)
        if run.data != NULL and run.bytes >= min(limit, <int64_t>LEAST_RUN_BYTES):
            if sends or not is_sent(self, run):
                return Piece(NULL, buffered) if buffered else Piece(run.data, run.bytes)
        buffered += run.bytes
    return Piece(NULL, limit)


cdef bint is_sent(DirectExchange self, Run run) noexcept nogil:
    """An output may share memory with the input. It is then written only once its part has been sent."""
    cdef int member
    for member in range(self.size):
        if self.sends[member] != NULL and overlaps(self.sends[member], run.data, run.bytes):
            return True
    return False


cdef int finish(
    DirectExchange self, int64_t index, const Reduction* reduction, SegmentList* target
) except -1 nogil:
    cdef Step* step = &self.steps[index % STEPS_IN_FLIGHT]
    cdef SegmentList* own = self.sends[self.rank]
    cdef int64_t offset = index * self.part_bytes
    cdef int member
    if reduction == NULL and own != NULL and self.receives[self.rank] != NULL:
        copy_range(own, self.receives[self.rank], offset, self.part_bytes)
    self.transport.wait(&step.done, step.posted)
    for member in range(self.size):
        self.parts[member] = step.incoming[member].memory.data()
        if reduction == NULL and member != self.rank:
            unpack(self, self.receives[member], offset, self.parts[member])
    if reduction != NULL and own != NULL:
        reduce_range(
            reduction, own, target, offset, self.part_bytes,
            Contributions(self.parts.data(), self.size, self.rank), NULL, NULL,
        )
    return 0


cdef void unpack(DirectExchange self, SegmentList* seglist, int64_t start, const char* buffer) noexcept nogil:
    cdef int64_t bytes = part_of(self, seglist, start), at = 0
    cdef Piece piece
    while at < bytes:
        piece = piece_at(self, seglist, start + at, bytes - at, False)
        if piece.data == NULL:
            write_range(seglist, start + at, piece.bytes, buffer + at)
        at += piece.bytes
