"""The collectives that only move bytes, over NCCL."""

from libc.stdint cimport int64_t

from engine.backends._streams cimport bytes_within
from engine.backends.nccl._api cimport NCCL_UINT8
from engine.backends.nccl._mover cimport PACK, Change, copying
from engine.backends.nccl._workspace cimport in_vectors


cdef inline void queue_broadcast(
    Workspace work, char* sent, char* received, int64_t bytes, int root
) noexcept nogil:
    work.communicator.note(
        work.nccl.broadcast(sent, received, bytes, NCCL_UINT8, root, work.communicator.handle, work.stream)
    )


cdef int broadcast(Workspace work, Operation* op) except -1 nogil:
    cdef Change copy = copying(op.itemsize)
    cdef int64_t offset = 0, bytes
    cdef char* sent
    cdef char* received
    while offset < op.longest:
        bytes = min(work.capacity, op.longest - offset)
        sent = received = work.landing(copy, &op.receives[0], offset, bytes, work.buffer)
        if work.rank == op.root:
            sent = work.source(copy, &op.sends[0], offset, bytes, received)
        work.begin()
        queue_broadcast(work, sent, received, bytes, op.root)
        work.end()
        work.deliver(copy, &op.receives[0], offset, bytes, received)
        offset += bytes
    return 0


cdef int allgather(Workspace work, Operation* op) except -1 nogil:
    """NCCL's wants equal parts side by side, so it gets padded ones if they fit the buffer."""
    cdef Change copy = copying(op.itemsize)
    cdef int64_t padded = in_vectors(op.longest)
    cdef int rank
    if padded > work.share:
        return broadcast_from_all(work, op)
    work.mover.add(PACK, copy, &op.sends[0], 0, padded, work.buffer + work.rank * padded)
    work.gather(work.buffer, padded)
    for rank in range(work.size):
        work.deliver(copy, &op.receives[rank], 0, padded, work.buffer + rank * padded)
    return 0


cdef int broadcast_from_all(Workspace work, Operation* op) except -1 nogil:
    cdef Change copy = copying(op.itemsize)
    cdef int64_t offset = 0, window = 2 * work.share, bytes
    cdef char* own
    cdef int rank
    while offset < op.longest:
        for rank in range(work.size):
            work.received[rank] = work.landing(
                copy, &op.receives[rank], offset, window, work.buffer + rank * window
            )
        own = work.source(copy, &op.sends[0], offset, window, work.received[work.rank])
        work.begin()
        for rank in range(work.size):
            bytes = bytes_within(&op.receives[rank], offset, window)
            if bytes:
                queue_broadcast(
                    work, own if rank == work.rank else work.received[rank], work.received[rank], bytes, rank
                )
        work.end()
        for rank in range(work.size):
            work.deliver(copy, &op.receives[rank], offset, window, work.received[rank])
        offset += window
    return 0


cdef int alltoall(Workspace work, Operation* op) except -1 nogil:
    cdef Change copy = copying(op.itemsize)
    cdef int64_t offset = 0, window = work.share
    cdef char* slot
    cdef int rank
    while offset < op.longest:
        for rank in range(work.size):
            slot = work.buffer + 2 * rank * window
            work.sent[rank] = work.source(copy, &op.sends[rank], offset, window, slot)
            work.sent_bytes[rank] = bytes_within(&op.sends[rank], offset, window)
            work.received[rank] = work.landing(copy, &op.receives[rank], offset, window, slot + window)
            work.received_bytes[rank] = bytes_within(&op.receives[rank], offset, window)
        work.exchange()
        for rank in range(work.size):
            work.deliver(copy, &op.receives[rank], offset, window, work.received[rank])
        offset += window
    return 0
