"""The allreduce in int8, among members that talk to each other over the network.

Each member owns a *share* of a chunk. The others send it their values of that share, quantized. It adds them
to its own in float32, quantizes the sum, and sends that to all. Every member, the owner too, takes its result
from the quantized sum, so all have the same bits. A member quantizes each element exactly once, as a value or
as a sum, and so has one rounding error for it.

The three phases of neighbouring chunks overlap, so that the link has data while the processor converts.
"""

cimport cython

from engine.backends._int8 cimport block_bytes, decode, encode
from engine.backends._quantizer cimport BLOCK_BYTES, in_whole_blocks
from engine.backends._reduction cimport stage_of
from engine.backends.network._buffers cimport reserve, within


cdef enum:
    PHASES = 3


cdef struct Share:  # in blocks
    int64_t first
    int64_t count


@cython.final
cdef class QuantizedAllreduce:
    def __cinit__(self, Transport transport, list members, int rank, int64_t chunk):
        self.transport = transport
        self.members = members
        self.rank = rank
        self.chunk = in_whole_blocks(chunk)
        self.exchanges.resize(PHASES)

    cdef int run(self, Operation* op) except -1 nogil:
        cdef Blocks blocks = Blocks(
            op.quantizer, stage_of(op.reduction, True, True), &op.sends[0], &op.receives[0], 0, &op.errors, 0
        )
        cdef int64_t size = block_bytes(&op.reduction), total = op.longest // size
        cdef int64_t length = self.chunk // size, chunks = (total + length - 1) // length, newest
        for newest in range(chunks + PHASES - 1):
            if newest < chunks:
                blocks.start = blocks.errors_start = newest * length
                self.send_shares(newest, blocks, within(total, blocks.start, length))
            if 0 < newest <= chunks:
                self.send_sums(newest - 1)
            if newest > 1:
                self.receive_sums(newest - 2)
            self.transport.after_chunk(0 < newest < chunks)
        return 0

    cdef int send_shares(self, int64_t index, Blocks blocks, int64_t count) except -1 nogil:
        """Begin the chunk with that index. The one three before it must have ended."""
        cdef Exchange* exchange = &self.exchanges[index % PHASES]
        cdef int size = self.members.size(), step, member
        exchange.blocks, exchange.count = blocks, count
        exchange.sends_done = exchange.shares_done = exchange.sums_done = 0
        cdef int64_t own_bytes = share_of(self, exchange, self.rank).count * BLOCK_BYTES
        cdef char* received = reserve(&exchange.received, (size - 1) * own_bytes)
        cdef char* sent = reserve(&exchange.sent, count * BLOCK_BYTES)
        cdef char* data
        cdef Share share
        for step in range(1, size):
            member = (self.rank + step) % size
            share = share_of(self, exchange, member)
            data = sent + share.first * BLOCK_BYTES
            encode(&exchange.blocks, share.first, share.count, NULL, 0, data)
            self.transport.receive(
                self.members[member], received + (step - 1) * own_bytes, own_bytes, &exchange.shares_done
            )
            self.transport.send(self.members[member], data, share.count * BLOCK_BYTES, &exchange.sends_done)
        return self.transport.progress()

    cdef int send_sums(self, int64_t index) except -1 nogil:
        cdef Exchange* exchange = &self.exchanges[index % PHASES]
        cdef int size = self.members.size(), step, member
        cdef Share own = share_of(self, exchange, self.rank), share
        cdef char* sums = reserve(&exchange.sums, exchange.count * BLOCK_BYTES)
        cdef char* own_sums = sums + own.first * BLOCK_BYTES
        self.transport.wait(&exchange.shares_done, size - 1)
        encode(&exchange.blocks, own.first, own.count, exchange.received.view.data, size - 1, own_sums)
        for step in range(1, size):
            member = (self.rank + step) % size
            share = share_of(self, exchange, member)
            self.transport.receive(
                self.members[member], sums + share.first * BLOCK_BYTES, share.count * BLOCK_BYTES,
                &exchange.sums_done,
            )
            self.transport.send(self.members[member], own_sums, own.count * BLOCK_BYTES, &exchange.sends_done)
        return self.transport.progress()

    cdef int receive_sums(self, int64_t index) except -1 nogil:
        cdef Exchange* exchange = &self.exchanges[index % PHASES]
        cdef int others = self.members.size() - 1
        self.transport.wait(&exchange.sums_done, others)
        decode(&exchange.blocks, 0, exchange.count, exchange.sums.view.data)
        return self.transport.wait(&exchange.sends_done, 2 * others)


cdef inline Share share_of(QuantizedAllreduce self, const Exchange* exchange, int member) noexcept nogil:
    cdef int64_t size = self.members.size(), first = exchange.count * member // size
    return Share(first, exchange.count * (member + 1) // size - first)
