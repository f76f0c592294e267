"""Allreduce and reducescatter over NCCL."""

cimport cython
from libc.stdint cimport int64_t

from engine.backends._reduction cimport (
    AVERAGE, BFLOAT16, BOOL, COMPLEX64, COMPLEX128, FLOAT16, FLOAT32, INT16, MAX, MIN, PRODUCT, SUM, UINT16,
    DType,
)
from engine.backends._streams cimport Segment, bytes_within, clear_stream, extend_stream
from engine.backends.nccl._api cimport (
    ADD, BFLOAT, DOUBLE, FLOAT, GREATEST, HALF, LEAST, MULTIPLY, NCCL_AVERAGE, NCCL_BFLOAT16, NCCL_FLOAT16,
    NCCL_FLOAT32, NCCL_FLOAT64, NCCL_MAX, NCCL_MIN, NCCL_PRODUCT, NCCL_SUM, NCCL_UINT8, THREADS, VECTOR_BYTES,
    Format, Handle, Parts, Scale, bytes_of,
)
from engine.backends.nccl._mover cimport PACK, copying
from engine.backends.nccl._workspace cimport in_vectors


cdef enum:
    # Up to here one allgather of everything beats two steps, and it needs no link to every peer.
    MOST_GATHERED_BYTES = 1 << 20


@cython.final
cdef class Reductions:
    cdef Route choose(self, const Reduction* reduction) noexcept nogil:
        """Every rank makes the same choice. It holds for the next operation."""
        self.reduction = reduction
        self.nccl_op = (
            NCCL_MIN if reduction.op == MIN else NCCL_MAX if reduction.op == MAX
            else NCCL_PRODUCT if reduction.op == PRODUCT else NCCL_SUM
        )
        self.route = choose_for_floats(self) if reduction.dtype >= FLOAT16 else choose_for_integers(self)
        return self.route

    cdef int allreduce(self, Operation* op) except -1 nogil:
        """A large tensor goes by itself, and so where it lies. The rest are packed."""
        cdef Segment given, taken
        cdef size_t i
        clear_stream(&self.small_sends)
        clear_stream(&self.small_receives)
        for i in range(op.sends[0].segments.size()):
            given, taken = op.sends[0].segments[i], op.receives[0].segments[i]
            if given.end - given.start >= self.work.capacity // 4:
                allreduce_range(self, &op.sends[0], &op.receives[0], given.start, given.end)
            else:
                extend_stream(&self.small_sends, given.view, given.first, given.end - given.start)
                extend_stream(&self.small_receives, taken.view, taken.first, taken.end - taken.start)
        return allreduce_range(self, &self.small_sends, &self.small_receives, 0, self.small_sends.bytes)

    cdef int reducescatter(self, Operation* op) except -1 nogil:
        cdef int64_t offset = 0, window = self.work.share
        if self.route == BY_NCCL:
            window = 2 * window // widening(self)
        while offset < op.longest:
            if self.route == IN_ORDER:
                scatter_in_order(self, op, offset, window)
            elif op.longest <= window:
                scatter_padded(self, op)
            else:
                reduce_to_each(self, op, offset, window)
            offset += window
        return 0


cdef Route choose_for_integers(Reductions self) noexcept nogil:
    """NCCL's wrap round as ours do. But it has no 16-bit ones, and no wider type to average in."""
    cdef const Reduction* reduction = self.reduction
    cdef DType dtype = reduction.dtype
    if (
        dtype in (INT16, UINT16) or reduction.divisor != 1
        or reduction.prescale != 1 or reduction.postscale != 1
    ):
        return ON_HOST
    if dtype == BOOL:
        self.type = NCCL_UINT8
        self.nccl_op = NCCL_MIN if reduction.op == MIN or reduction.op == PRODUCT else NCCL_MAX
    else:  # the two lists are in one order
        self.type = <NcclType>(<int>dtype - (1 if dtype < INT16 else 3))
    self.before = self.after = copying(1 if dtype < INT16 else 4 if <int>self.type < 4 else 8)
    return BY_NCCL


cdef Route choose_for_floats(Reductions self) noexcept nogil:
    cdef const Reduction* reduction = self.reduction
    cdef DType dtype = reduction.dtype
    cdef bint adds = reduction.op == SUM or reduction.op == AVERAGE
    cdef int size = self.work.size
    cdef Format format = (
        HALF if dtype == FLOAT16 else BFLOAT if dtype == BFLOAT16
        else FLOAT if dtype == FLOAT32 or dtype == COMPLEX64 else DOUBLE
    )
    cdef bint is_half = format == HALF or format == BFLOAT
    if not adds and (dtype == COMPLEX64 or dtype == COMPLEX128):
        return ON_HOST
    # Inside a host, trading shares of a half type takes half the bytes that widening it would.
    if not adds or self.deterministic or (is_half and not self.rounds_halves and not self.spans_hosts):
        self.before = self.after = Change(format, format, Scale(1, 1))
        self.fold = (
            ADD if adds else LEAST if reduction.op == MIN else GREATEST if reduction.op == MAX else MULTIPLY
        )
        return IN_ORDER

    cdef Format flat = FLOAT if is_half and not self.rounds_halves else format
    self.type = (
        NCCL_FLOAT16 if flat == HALF else NCCL_BFLOAT16 if flat == BFLOAT
        else NCCL_FLOAT32 if flat == FLOAT else NCCL_FLOAT64
    )
    self.before = Change(format, flat, Scale(reduction.prescale, 1))
    self.after = Change(format, flat, Scale(reduction.postscale, reduction.divisor))
    # NCCL averages by scaling its inputs. That saves a pass, and is exact for a power of two. It also
    # keeps a half type from overflowing.
    if reduction.divisor > 1 and (size & (size - 1) == 0 or flat == HALF or flat == BFLOAT):
        self.nccl_op = NCCL_AVERAGE
        self.after.scale.divisor = 1
    return BY_NCCL


cdef inline int64_t widening(Reductions self) noexcept nogil:
    return bytes_of(self.before.flat_format) // bytes_of(self.before.tensor_format)


cdef inline int64_t items_in(Reductions self, int64_t bytes) noexcept nogil:
    return bytes // bytes_of(self.before.tensor_format)


cdef inline Handle handle_of(Reductions self) noexcept nogil:
    return self.work.communicator.handle


cdef int allreduce_range(
    Reductions self, Stream* sends, Stream* receives, int64_t offset, int64_t end
) except -1 nogil:
    cdef int64_t window = self.work.capacity // (widening(self) if self.route == BY_NCCL else 2), bytes
    while offset < end:
        bytes = min(window, end - offset)
        if self.route == BY_NCCL:
            allreduce_by_nccl(self, sends, receives, offset, bytes)
        elif (
            bytes <= self.work.share
            and (self.work.size <= 2 or bytes * self.work.size <= MOST_GATHERED_BYTES)
        ):
            gather_and_reduce(self, sends, receives, offset, bytes)
        else:
            reduce_shares(self, sends, receives, offset, bytes)
        offset += bytes
    return 0


# By NCCL

cdef int allreduce_by_nccl(
    Reductions self, Stream* sends, Stream* receives, int64_t offset, int64_t bytes
) except -1 nogil:
    cdef char* received = self.work.landing(self.after, receives, offset, bytes, self.work.buffer)
    cdef char* sent = self.work.source(self.before, sends, offset, bytes, received)
    self.work.begin()
    self.work.communicator.note(self.work.nccl.allreduce(
        sent, received, items_in(self, bytes), self.type, self.nccl_op, handle_of(self), self.work.stream
    ))
    self.work.end()
    return self.work.deliver(self.after, receives, offset, bytes, received)


cdef int scatter_padded(Reductions self, Operation* op) except -1 nogil:
    """NCCL's wants equal parts side by side. What it makes of the padding is never read."""
    cdef int64_t padded = in_vectors(op.longest), slot = padded * widening(self)
    cdef char* own = self.work.buffer + self.work.rank * slot
    cdef int rank
    for rank in range(self.work.size):
        self.work.mover.add(PACK, self.before, &op.sends[rank], 0, padded, self.work.buffer + rank * slot)
    self.work.begin()
    self.work.communicator.note(self.work.nccl.reducescatter(
        self.work.buffer, own, items_in(self, padded), self.type, self.nccl_op, handle_of(self),
        self.work.stream,
    ))
    self.work.end()
    return self.work.deliver(self.after, &op.receives[0], 0, padded, own)


cdef int reduce_to_each(Reductions self, Operation* op, int64_t offset, int64_t window) except -1 nogil:
    cdef int64_t slot = 2 * self.work.share, bytes
    cdef char* own = self.work.buffer + self.work.rank * slot
    cdef int rank
    own = self.work.landing(self.after, &op.receives[0], offset, window, own)
    for rank in range(self.work.size):
        self.work.sent[rank] = self.work.source(
            self.before, &op.sends[rank], offset, window, self.work.buffer + rank * slot
        )
    self.work.begin()
    for rank in range(self.work.size):
        bytes = bytes_within(&op.sends[rank], offset, window)
        if bytes:
            self.work.communicator.note(self.work.nccl.reduce(
                self.work.sent[rank], own, items_in(self, bytes), self.type, self.nccl_op, rank,
                handle_of(self), self.work.stream,
            ))
    self.work.end()
    return self.work.deliver(self.after, &op.receives[0], offset, window, own)


# In order. The first half of the buffer takes this rank's values, and the second the parts that it reduces.

cdef inline char* second_half(Reductions self) noexcept nogil:
    return self.work.buffer + self.work.capacity // 2


cdef int reduce_parts(Reductions self, char* target, int64_t stride, int64_t bytes) except -1 nogil:
    cdef const Reduction* reduction = self.reduction
    cdef Parts parts = Parts(
        target, second_half(self), stride, in_vectors(bytes) // VECTOR_BYTES, self.work.size,
        self.before.flat_format, self.fold, reduction.prescale, Scale(reduction.postscale, reduction.divisor),
    )
    if bytes == 0:
        return 0
    cdef unsigned blocks = (parts.vectors + THREADS - 1) // THREADS
    return self.work.mover.device.launch(
        self.work.mover.device.reduce_kernel, blocks, &parts, self.work.stream
    )


cdef int gather_and_reduce(
    Reductions self, Stream* sends, Stream* receives, int64_t offset, int64_t bytes
) except -1 nogil:
    cdef int64_t padded = in_vectors(bytes)
    self.work.mover.add(PACK, self.before, sends, offset, bytes, second_half(self) + self.work.rank * padded)
    self.work.gather(second_half(self), padded)
    reduce_parts(self, self.work.buffer, padded, bytes)
    return self.work.deliver(self.after, receives, offset, bytes, self.work.buffer)


cdef int reduce_shares(
    Reductions self, Stream* sends, Stream* receives, int64_t offset, int64_t bytes
) except -1 nogil:
    cdef int64_t share = in_vectors((bytes + self.work.size - 1) // self.work.size)
    cdef char* flat = self.work.source(self.before, sends, offset, bytes, self.work.buffer)
    cdef int rank
    for rank in range(self.work.size):
        self.work.sent_bytes[rank] = max(0, min(share, bytes - rank * share))
        self.work.sent[rank] = flat + rank * share
    cdef int64_t own_bytes = self.work.sent_bytes[self.work.rank]
    trade_and_reduce(self, self.work.buffer + self.work.rank * share, share, own_bytes)
    self.work.gather(self.work.buffer, share)
    return self.work.deliver(self.after, receives, offset, bytes, self.work.buffer)


cdef int scatter_in_order(Reductions self, Operation* op, int64_t offset, int64_t window) except -1 nogil:
    cdef int rank
    for rank in range(self.work.size):
        self.work.sent_bytes[rank] = bytes_within(&op.sends[rank], offset, window)
        self.work.sent[rank] = self.work.source(
            self.before, &op.sends[rank], offset, window, self.work.buffer + rank * window
        )
    trade_and_reduce(self, self.work.buffer, window, self.work.sent_bytes[self.work.rank])
    return self.work.deliver(self.after, &op.receives[0], offset, window, self.work.buffer)


cdef int trade_and_reduce(Reductions self, char* target, int64_t stride, int64_t bytes) except -1 nogil:
    cdef int rank
    for rank in range(self.work.size):
        self.work.received[rank] = second_half(self) + rank * stride
        self.work.received_bytes[rank] = bytes
    self.work.exchange()
    return reduce_parts(self, target, stride, bytes)
