"""The shared-memory collectives. Each is a pair of functions: what a rank writes and reads in one step.

`_channel.pxd` describes the steps and the buffers. A *chunk* is the part of a segment list that one step
covers. A *share* is the part of a buffer that is meant for one rank. Every element is reduced from the ranks'
original values in rank order, so its bits depend neither on the algorithm nor on how it was fused.
"""

from libc.stdint cimport INT64_MAX

from engine.backends._interface cimport ALLGATHER, ALLTOALL, BROADCAST, REDUCESCATTER
from engine.backends._mapping cimport round_up
from engine.backends._processor cimport Swap, copy_non_temporal, finish_non_temporal, swap_bytes
from engine.backends._segment_lists cimport (
    Contributions, Run, SegmentList, address_of_range, bytes_within, copy_range, move_non_temporal,
    read_range, reduce_range, run_near, write_range,
)
from engine.backends.shm._channel cimport INLINE_BYTES, buffer_at, inline_buffer
from engine.backends.shm._store_trials cimport begin_chunk, end_chunk


cdef enum:
    CACHE_LINE = 64  # also a multiple of every item size
    PAGE = 4096
    # A broadcast is split into at least this many chunks, of at least this size, so that the root's writes
    # overlap with the others' reads.
    PIPELINED_CHUNKS = 16
    LEAST_PIPELINED_BYTES = 32768


cdef inline int64_t offset(const Transfer* t) noexcept nogil:
    return t.index * t.chunk


cdef inline char* buffer_of(const Transfer* t, int rank) noexcept nogil:
    return inline_buffer(t.channel, rank) if t.is_inline else buffer_at(t.channel, rank, t.channel.data_step)


cdef int64_t share_stride(const Channel* channel) noexcept nogil:
    """The distance between two shares. Where it can be, it is whole pages, which each have a NUMA node."""
    cdef int64_t bytes = channel.buffer_bytes // channel.size
    return bytes - bytes % (PAGE if bytes >= 4 * PAGE else CACHE_LINE)


cdef inline int64_t share_of(const Transfer* t, int rank) noexcept nogil:
    return rank * share_stride(t.channel)


# The copies to and from the buffers.

cdef inline bint receives_in_turn(const Transfer* t) noexcept nogil:
    """Whether there are two ranks, and this one reads the lines that it will write in the next step."""
    cdef Operation* op = t.operation
    cdef int own = t.channel.rank
    if t.channel.size != 2 or op.kind == BROADCAST or op.to_root:
        return False
    return offset(t) < (op.receives[1 - own] if op.kind in (ALLGATHER, ALLTOALL) else op.receives[0]).bytes


cdef void put(Transfer* t, SegmentList* source, int64_t start, int64_t bytes, int64_t at) noexcept nogil:
    """Copy a range to that position in this rank's buffer."""
    put_in(t, buffer_of(t, t.channel.rank) + at, source, start, bytes)


cdef void put_in(Transfer* t, char* target, SegmentList* source, int64_t start, int64_t bytes) noexcept nogil:
    bytes = bytes_within(source, start, bytes)
    t.bytes_written += bytes
    if bytes >= t.least_non_temporal and not receives_in_turn(t):
        move_non_temporal(source, start, bytes, target, True)
    else:
        read_range(source, start, bytes, target)


cdef void take(Transfer* t, SegmentList* target, int64_t start, int64_t bytes, char* source) noexcept nogil:
    """Copy from another rank's buffer to a range of a result."""
    t.bytes_read += bytes_within(target, start, bytes)
    if t.has_large_result:
        move_non_temporal(target, start, bytes, source, False)
    else:
        write_range(target, start, bytes, source)


cdef void keep(Transfer* t, SegmentList* source, SegmentList* target, int64_t done=0) noexcept nogil:
    """Copy the chunk that this rank sends to itself, except for its first `done` bytes."""
    cdef int64_t start = offset(t) + done, bytes = bytes_within(source, start, t.chunk - done)
    cdef char* data = address_of_range(source, start, bytes) if bytes and t.has_large_result else NULL
    if data == NULL:
        copy_range(source, target, start, bytes)
    elif data != address_of_range(target, start, bytes):
        move_non_temporal(target, start, bytes, data, False)


cdef void reduce(
    Transfer* t, SegmentList* source, int64_t start, int64_t bytes, int64_t position, char* copy,
    SegmentList* refills,
) noexcept nogil:
    """Reduce a range with what is at `position` in the other ranks' buffers. See `reduce_range`."""
    cdef int rank
    for rank in range(t.channel.size):
        t.parts[rank] = buffer_of(t, rank) + position
    cdef int64_t length = bytes_within(source, start, bytes)
    t.bytes_read += (t.channel.size - 1) * length
    if refills != NULL:
        t.bytes_written += bytes_within(refills, start + bytes, length)
    reduce_range(
        &t.operation.reduction, source, &t.operation.receives[0], start, bytes,
        Contributions(t.parts.data(), t.channel.size, t.channel.rank), copy, refills,
    )


# Broadcast and allgather: senders write a chunk, and the others copy it out.

cdef void write_chunk(Transfer* t) noexcept nogil:
    if t.channel.size > 1:
        put(t, &t.operation.sends[0], offset(t), t.chunk, 0)


cdef void write_broadcast(Transfer* t) noexcept nogil:
    if t.channel.rank != t.operation.root:
        return
    cdef int64_t bytes = bytes_within(&t.operation.sends[0], offset(t), t.chunk)
    if not t.tuning.times_stores or bytes < LEAST_PIPELINED_BYTES:
        write_chunk(t)
        return
    t.least_non_temporal = INT64_MAX if begin_chunk(&t.trials) else 0
    write_chunk(t)
    end_chunk(&t.trials, bytes)


cdef void read_broadcast(Transfer* t) noexcept nogil:
    cdef Operation* op = t.operation
    if t.channel.rank == op.root:
        keep(t, &op.sends[0], &op.receives[0])
    else:
        take(t, &op.receives[0], offset(t), t.chunk, buffer_of(t, op.root))


cdef inline void read_from_each(Transfer* t, int own_send, int64_t position) noexcept nogil:
    """Each rank starts with the next one's buffer, so that they do not all read from one core at once."""
    cdef Operation* op = t.operation
    cdef int distance, rank
    keep(t, &op.sends[own_send], &op.receives[t.channel.rank])
    for distance in range(1, t.channel.size):
        rank = (t.channel.rank + distance) % t.channel.size
        take(t, &op.receives[rank], offset(t), t.chunk, buffer_of(t, rank) + position)


cdef void read_allgather(Transfer* t) noexcept nogil:
    read_from_each(t, 0, 0)


# Alltoall and reducescatter: each rank writes a chunk for each peer, in that peer's share.

cdef void write_shares(Transfer* t) noexcept nogil:
    cdef int rank
    for rank in range(t.channel.size):
        if rank != t.channel.rank:
            put(t, &t.operation.sends[rank], offset(t), t.chunk, share_of(t, rank))


cdef void read_alltoall(Transfer* t) noexcept nogil:
    read_from_each(t, t.channel.rank, share_of(t, t.channel.rank))


cdef void read_reducescatter(Transfer* t) noexcept nogil:
    cdef int own = t.channel.rank
    reduce(t, &t.operation.sends[own], offset(t), t.chunk, share_of(t, own), NULL, NULL)


# Allgather, alltoall and reducescatter between two ranks. Only the first chunk is written separately. Each
# later one is written over the peer's chunk while that is read, because the two swap buffers after each step.

cdef inline SegmentList* sent_to(const Transfer* t, int rank) noexcept nogil:
    return &t.operation.sends[0 if t.operation.kind == ALLGATHER else rank]


cdef void write_first_for_peer(Transfer* t) noexcept nogil:
    if t.index == 0:
        put(t, sent_to(t, 1 - t.channel.rank), 0, t.chunk, 0)


cdef inline char* narrow_to_run(
    SegmentList* seglist, int64_t start, int64_t* bytes, size_t* recent=NULL
) noexcept nogil:
    """Shorten the range to what is contiguous, and return its address. Past the list's end, return NULL."""
    if start >= seglist.bytes:
        return NULL
    cdef Run run = run_near(seglist, recent if recent else &seglist.recent, start, bytes[0])
    bytes[0] = 0 if run.data == NULL else run.bytes
    return run.data


cdef int64_t swap_in_one_loop(Transfer* t) noexcept nogil:
    """Make all of the step's copies together for as long as that can be, and return the bytes of each."""
    cdef int own = t.channel.rank, peer = 1 - own
    cdef SegmentList* received = &t.operation.receives[peer]
    cdef int64_t end = bytes_within(received, offset(t), t.chunk), done = 0, bytes = end, start
    cdef size_t ahead = sent_to(t, peer).recent
    cdef Swap swap
    while bytes and done < end:
        start, bytes = offset(t) + done, end - done
        swap.shared = buffer_of(t, peer) + done
        swap.received = narrow_to_run(received, start, &bytes)
        swap.next = narrow_to_run(sent_to(t, peer), start + t.chunk, &bytes, &ahead)
        swap.own = narrow_to_run(sent_to(t, own), start, &bytes)
        swap.kept = narrow_to_run(&t.operation.receives[own], start, &bytes)
        if swap.kept == swap.own:
            swap.kept = NULL
        elif swap.received == swap.own:  # the loop would overwrite the input before it is kept
            break
        bytes = swap_bytes(swap, bytes, t.has_large_result)
        t.bytes_read += bytes
        t.bytes_written += 0 if swap.next == NULL else bytes
        done += bytes
    return done


cdef void swap_with_peer(Transfer* t) noexcept nogil:
    cdef int own = t.channel.rank, peer = 1 - own
    cdef int64_t done = swap_in_one_loop(t), start = offset(t) + done, left = t.chunk - done
    if left:
        keep(t, sent_to(t, own), &t.operation.receives[own], done)
        take(t, &t.operation.receives[peer], start, left, buffer_of(t, peer) + done)
        put_in(t, buffer_of(t, peer) + done, sent_to(t, peer), start + t.chunk, left)


cdef void reduce_with_peer(Transfer* t) noexcept nogil:
    """This rank's share may end before the peer's does."""
    cdef int own = t.channel.rank, peer = 1 - own
    cdef int64_t done = bytes_within(sent_to(t, own), offset(t), t.chunk)
    reduce(t, sent_to(t, own), offset(t), t.chunk, 0, NULL, sent_to(t, peer))
    put_in(t, buffer_of(t, peer) + done, sent_to(t, peer), offset(t) + t.chunk + done, t.chunk - done)


# Allreduce by reading all: each rank writes its chunk, and reduces the chunks of all ranks. With two ranks,
# only the first chunk is written separately. Each later one is written over the peer's chunk while that is
# reduced, because the two ranks swap buffers for the next step.

cdef void write_first_chunk(Transfer* t) noexcept nogil:
    if t.index == 0:
        write_chunk(t)


cdef void read_all(Transfer* t) noexcept nogil:
    cdef SegmentList* source = &t.operation.sends[0]
    reduce(t, source, offset(t), t.chunk, 0, NULL, source if t.channel.size == 2 else <SegmentList*>NULL)


# Reduce by reading all: the other ranks write their chunks, and the root reduces them.

cdef void write_for_root(Transfer* t) noexcept nogil:
    if t.channel.rank != t.operation.root:
        write_chunk(t)


cdef void read_at_root(Transfer* t) noexcept nogil:
    if t.channel.rank == t.operation.root:
        reduce(t, &t.operation.sends[0], offset(t), t.chunk, 0, NULL, NULL)


# Allreduce by shares, which is a pipelined reduce-scatter and allgather: each rank reduces one share of a
# chunk, and the others copy the result out one step later. The result goes in the rank's own share of its
# next buffer, which is otherwise unused. In a reduce, only the root has somewhere to copy it to.

cdef void write_by_shares(Transfer* t) noexcept nogil:
    cdef int64_t share = t.chunk // t.channel.size
    cdef int rank
    for rank in range(t.channel.size):
        if rank != t.channel.rank:
            put(t, &t.operation.sends[0], offset(t) + rank * share, share, share_of(t, rank))


cdef void read_by_shares(Transfer* t) noexcept nogil:
    cdef Operation* op = t.operation
    cdef int own = t.channel.rank, distance, rank
    cdef int64_t share = t.chunk // t.channel.size, start = offset(t) + own * share
    cdef bint wants_result = not op.to_root or op.root == own
    cdef char* result
    for distance in range(1, t.channel.size if t.index > 0 and wants_result else 0):
        rank = (own + distance) % t.channel.size
        result = buffer_of(t, rank) + share_of(t, rank)
        take(t, &op.receives[0], offset(t) - t.chunk + rank * share, share, result)
    cdef int64_t bytes = bytes_within(&op.sends[0], start, share)
    result = buffer_at(t.channel, own, t.channel.data_step + 1) + share_of(t, own)
    cdef bint is_non_temporal = bytes >= t.least_non_temporal
    cdef char* copy = t.reduced.data() if is_non_temporal else result
    reduce(t, &op.sends[0], start, share, share_of(t, own), copy, NULL)
    if is_non_temporal:
        copy_non_temporal(result, copy, bytes)
        finish_non_temporal()
    t.bytes_written += bytes


cdef int choose_algorithm(Transfer* t, Operation* operation) except -1 nogil:
    """Set up the transfer. The choice depends only on values that are the same on all ranks."""
    cdef int size = t.channel.size, rank
    cdef int64_t longest = operation.longest, buffer_bytes = t.channel.buffer_bytes, result_bytes = 0
    cdef int64_t input_bytes = 0
    cdef int late_steps = 0
    t.operation = operation
    t.index = 0
    for rank in range(size if operation.kind in (ALLGATHER, ALLTOALL) else 1):
        result_bytes += operation.receives[rank].bytes
    if operation.kind in (ALLGATHER, ALLTOALL):  # their inputs take up the cache too
        for rank in range(size if operation.kind == ALLTOALL else 1):
            input_bytes += operation.sends[rank].bytes
    t.has_large_result = result_bytes + input_bytes >= t.tuning.least_non_temporal_result
    t.least_non_temporal = t.tuning.least_non_temporal_chunk
    if result_bytes < t.tuning.least_non_temporal_operation:
        t.least_non_temporal = INT64_MAX
    # A tiny allgather of row counts precedes some operations. It goes inline so that it does not count as a
    # data step, which would cancel out the swapping of buffers between two ranks.
    t.is_inline = operation.kind == ALLGATHER and longest <= INLINE_BYTES
    t.chunk = INLINE_BYTES if t.is_inline else buffer_bytes
    if operation.kind == BROADCAST:
        t.write, t.read = write_broadcast, read_broadcast
        if not t.tuning.is_oversubscribed:
            t.chunk = max(round_up(longest // PIPELINED_CHUNKS, CACHE_LINE), LEAST_PIPELINED_BYTES)
            t.chunk = min(t.chunk, buffer_bytes)
    elif size == 2 and operation.kind in (ALLGATHER, ALLTOALL):
        t.write, t.read = write_first_for_peer, swap_with_peer
    elif size == 2 and operation.kind == REDUCESCATTER:
        t.write, t.read = write_first_for_peer, reduce_with_peer
    elif operation.kind == ALLGATHER:
        t.write, t.read = write_chunk, read_allgather
    elif operation.kind == ALLTOALL or operation.kind == REDUCESCATTER:
        t.write, t.read = write_shares, read_alltoall if operation.kind == ALLTOALL else read_reducescatter
        t.chunk = share_stride(t.channel)
    elif operation.to_root and (size <= 3 or longest <= t.tuning.most_read_by_all):
        t.write, t.read = write_for_root, read_at_root
    elif size <= 2:
        t.write, t.read = write_first_chunk, read_all
    elif longest <= t.tuning.most_read_by_all:
        t.write, t.read = write_chunk, read_all
    else:
        t.write, t.read = write_by_shares, read_by_shares
        t.chunk = size * min(share_stride(t.channel), round_up((longest + size - 1) // size, CACHE_LINE))
        t.reduced.resize(share_stride(t.channel))
        late_steps = 1
    t.steps = (longest + t.chunk - 1) // t.chunk + late_steps
    return 0
