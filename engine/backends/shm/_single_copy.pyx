"""Allgather, alltoall and broadcast by one copy, straight from the sender's memory, with process_vm_readv.

In a first step, each rank publishes an *offer*, which lists the contiguous *pieces* that it sends. Each then
reads what it receives, and reports the outcome in a second step. Unless all have succeeded, all run the
operation again through the buffers, which is safe because no input has changed. If the round has already
carried the tensors' addresses, the first step is left out.

No rank ever writes to another's memory, because a rank that halts frees its tensors without waiting.
"""

from posix.types cimport pid_t
from posix.uio cimport iovec
from posix.unistd cimport getpid

from engine.backends._interface cimport ALLTOALL, BLOCKED, BROADCAST, DONE, MOVED
from engine.backends._segment_lists cimport Run, Segment, SegmentList, copy_range, overlaps, run_at
from engine.backends._sync cimport load
from engine.backends.shm._channel cimport all_published, buffer_at, inline_buffer, publish

import secrets


cdef extern from "<sys/uio.h>" nogil:
    ssize_t process_vm_readv(pid_t, const iovec*, unsigned long, const iovec*, unsigned long, unsigned long)


cdef enum:
    SLICE_BYTES = 1 << 20  # in one call of `advance_single_copy`
    LEAST_MEAN_PIECE = 16384  # the kernel pins each piece's pages, which smaller ones do not repay


cdef enum Outcome:
    SUCCEEDED, FAILED, FORBIDDEN


cdef struct Offer:  # followed by the index of each list's first piece, one more, and then the pieces
    int64_t takes_part


cdef inline int send_lists(const SingleCopy* copy) noexcept nogil:
    return copy.channel.size if copy.operation.kind == ALLTOALL else 1


cdef inline bint is_sender(const SingleCopy* copy) noexcept nogil:
    return copy.operation.kind != BROADCAST or copy.operation.root == copy.channel.rank


cdef inline Offer* offer_of(const SingleCopy* copy, int rank) noexcept nogil:
    return <Offer*>buffer_at(copy.channel, rank, copy.channel.data_step)


cdef inline int64_t* firsts_in(Offer* offer) noexcept nogil:
    return <int64_t*>(offer + 1)


cdef inline iovec* pieces_in(const SingleCopy* copy, Offer* offer) noexcept nogil:
    return <iovec*>(firsts_in(offer) + send_lists(copy) + 1)


cdef SegmentList* received_from(const SingleCopy* copy, int rank) noexcept nogil:
    """NULL if that rank sends nothing."""
    if copy.operation.kind != BROADCAST:
        return &copy.operation.receives[rank]
    return &copy.operation.receives[0] if rank == copy.operation.root else NULL


cdef int open_single_copy(SingleCopy* copy, Channel* channel, Identity* identities) except -1:
    copy.channel, copy.identities, copy.cookie = channel, identities, secrets.randbits(64)
    copy.is_recognised.resize(channel.size)
    identities[channel.rank] = Identity(getpid(), copy.cookie, &copy.cookie)
    return 0


cdef void choose_single_copy(SingleCopy* copy, Operation* operation, const Tuning* tuning) noexcept nogil:
    """The choice depends only on values that are the same on all ranks."""
    cdef bint is_chosen = (
        tuning.single_copy_kinds & 1 << <int>operation.kind and copy.channel.size > 1
        and not copy.is_forbidden and operation.longest >= tuning.least_single_copy
    )
    copy.operation, copy.phase = operation, OFFERING if is_chosen else OFF
    if is_chosen and has_addresses(copy):
        copy.outcome = SUCCEEDED if can_receive(copy) else FAILED
        start_reading(copy)


cdef inline bint has_addresses(const SingleCopy* copy) noexcept nogil:
    return not copy.operation.addresses.empty()


cdef int advance_single_copy(SingleCopy* copy) noexcept nogil:
    """Do a bounded amount of work, and return a Status or FALL_BACK."""
    cdef Channel* channel = copy.channel
    cdef int status = BLOCKED, worst, rank
    if copy.phase == OFFERING:
        copy.outcome = SUCCEEDED if write_offer(copy) else FAILED
        publish(channel, False)
        copy.phase, status = OFFERED, MOVED
    if copy.phase == OFFERED:
        if not all_published(channel):
            return status
        for rank in range(channel.size):
            if copy.outcome == <int>FAILED or rank != channel.rank and not offer_of(copy, rank).takes_part:
                end_first_step(copy)
                copy.phase = OFF
                return FALL_BACK
        start_reading(copy)
    if copy.phase == READING:
        if read_slice(copy):
            return MOVED
        if not has_addresses(copy):
            end_first_step(copy)
        inline_buffer(channel, channel.rank)[0] = copy.outcome
        publish(channel, False)
        copy.phase, copy.offset, status = REPORTED, 0, MOVED
    if copy.outcome == <int>SUCCEEDED and keep_slice(copy):
        return MOVED
    if not all_published(channel):
        return status
    worst = SUCCEEDED
    for rank in range(channel.size):
        worst = max(worst, <int>inline_buffer(channel, rank)[0])
    channel.step += 1
    copy.phase, copy.is_forbidden = OFF, worst == <int>FORBIDDEN
    return <int>DONE if worst == <int>SUCCEEDED else <int>FALL_BACK


cdef inline void end_first_step(SingleCopy* copy) noexcept nogil:
    copy.channel.step += 1
    copy.channel.data_step += 1


# Offering

cdef bint write_offer(SingleCopy* copy) noexcept nogil:
    """Return whether this rank can take part: its tensors are contiguous, and in few enough pieces."""
    cdef Operation* op = copy.operation
    cdef Offer* offer = offer_of(copy, copy.channel.rank)
    cdef iovec* pieces = pieces_in(copy, offer)
    cdef int64_t room = (<char*>offer + copy.channel.buffer_bytes - <char*>pieces) // <int64_t>sizeof(iovec)
    cdef int64_t count = 0
    cdef Segment segment
    cdef int index
    offer.takes_part = False
    for index in range(send_lists(copy)):
        firsts_in(offer)[index] = count
        if (<int64_t>op.sends[index].segments.size() - 1) * LEAST_MEAN_PIECE > op.sends[index].bytes:
            return False
        for segment in op.sends[index].segments:
            if not is_sender(copy):
                break
            if count >= room or segment.view.data == NULL or not segment.view.axes.empty():
                return False
            pieces[count] = iovec(segment.view.data + segment.first, segment.end - segment.start)
            count += 1
    firsts_in(offer)[send_lists(copy)] = count
    offer.takes_part = can_receive(copy)
    return offer.takes_part


cdef bint can_receive(SingleCopy* copy) noexcept nogil:
    """Whether the results are contiguous, and apart from what the peers will be reading."""
    cdef SegmentList* seglist
    cdef Segment segment
    cdef int rank
    for rank in range(copy.channel.size):
        seglist = received_from(copy, rank)
        if seglist == NULL or rank == copy.channel.rank and copy.operation.kind != ALLTOALL:
            continue
        for segment in seglist.segments:
            if not segment.view.axes.empty() or segment.view.data != NULL and is_sent(copy, segment):
                return False
    return True


cdef bint is_sent(SingleCopy* copy, Segment result) noexcept nogil:
    """Whether this rank sends any byte of the result. What it sends is contiguous."""
    cdef int index
    for index in range(send_lists(copy) if is_sender(copy) else 0):
        if overlaps(&copy.operation.sends[index], result.view.data + result.first, result.end - result.start):
            return True
    return False


# Reading. Each rank starts with the next one, so that they do not all contend for one process's page tables.

cdef inline int sender_of(const SingleCopy* copy) noexcept nogil:
    return (copy.channel.rank + copy.distance) % copy.channel.size


cdef inline int own_list(const SingleCopy* copy) noexcept nogil:
    return copy.channel.rank if copy.operation.kind == ALLTOALL else 0


cdef void start_reading(SingleCopy* copy) noexcept nogil:
    copy.phase, copy.distance = READING, 0
    start_next_rank(copy)


cdef void start_next_rank(SingleCopy* copy) noexcept nogil:
    copy.distance += 1
    copy.offset = copy.piece_start = 0
    if copy.distance < copy.channel.size and not has_addresses(copy):
        copy.piece = firsts_in(offer_of(copy, sender_of(copy)))[own_list(copy)]


cdef bint read_slice(SingleCopy* copy) noexcept nogil:
    """Return whether there is more to read."""
    cdef int64_t left = SLICE_BYTES, bytes
    cdef SegmentList* target
    while copy.distance < copy.channel.size and copy.outcome == <int>SUCCEEDED:
        target = received_from(copy, sender_of(copy))
        if target == NULL or copy.offset >= target.bytes:
            start_next_rank(copy)
            continue
        if left == 0:
            return True
        bytes = read_piece(copy, target, min(left, target.bytes - copy.offset))
        copy.offset += bytes
        left -= bytes
    return False


cdef bint keep_slice(SingleCopy* copy) noexcept nogil:
    """Copy what this rank sends to itself, which no peer need wait for. Return whether there is more."""
    cdef SegmentList* target = received_from(copy, copy.channel.rank)
    if target == NULL or copy.offset >= target.bytes:
        return False
    copy_range(&copy.operation.sends[own_list(copy)], target, copy.offset, SLICE_BYTES)
    copy.offset += SLICE_BYTES
    return copy.offset < target.bytes


cdef int64_t read_piece(SingleCopy* copy, SegmentList* target, int64_t most) noexcept nogil:
    """Read as much as is contiguous on both sides, and return its length."""
    cdef int sender = sender_of(copy)
    cdef const Identity* peer = &copy.identities[sender]
    cdef iovec piece
    if has_addresses(copy):
        piece = iovec(<char*>copy.operation.addresses[sender], target.bytes)
    else:
        piece = pieces_in(copy, offer_of(copy, sender))[copy.piece]
    cdef int64_t within = copy.offset - copy.piece_start
    cdef Run run = run_at(target, copy.offset, min(most, <int64_t>piece.iov_len - within))
    if not copy.is_recognised[sender] and not recognise(peer):
        copy.outcome = FORBIDDEN
        return 0
    copy.is_recognised[sender] = True
    if run.data != NULL and not read_memory(peer.pid, <char*>piece.iov_base + within, run.data, run.bytes):
        copy.outcome = FORBIDDEN  # as for a device's mapped memory, which is likely to be sent again
    if load[int](copy.channel.halted_flags[sender]):  # its tensor may have changed while it was being read
        copy.outcome = FAILED
    if within + run.bytes == <int64_t>piece.iov_len:
        copy.piece, copy.piece_start = copy.piece + 1, copy.piece_start + piece.iov_len
    copy.bytes_read += run.bytes
    return run.bytes


cdef bint recognise(const Identity* peer) noexcept nogil:
    """Whether the kernel allows the read. In another container, the process id would be someone else's."""
    cdef uint64_t cookie = 0
    return read_memory(peer.pid, <char*>peer.cookie_address, <char*>&cookie, 8) and cookie == peer.cookie


cdef bint read_memory(int64_t pid, char* address, char* target, int64_t bytes) noexcept nogil:
    cdef iovec local = iovec(target, bytes), remote = iovec(address, bytes)
    return process_vm_readv(pid, &local, 1, &remote, 1, 0) == bytes
