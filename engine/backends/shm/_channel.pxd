# A channel is the shared memory through which the ranks of one process set communicate, in lock step. In each
# *step*, a rank writes its own slot, publishes it, waits until all ranks have published, and reads their
# slots. Even and odd steps use different slots. No other flow control is needed: a rank that has published
# step t + 1 has finished reading step t, so once all have, the slots of step t are free for step t + 2.
#
# A *slot* consists of a control block, which holds the step's number and a round's message, and a buffer for
# tensor data. The control block ends in a small inline buffer, which is used instead for a few bytes of data.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.vector cimport vector

from engine.backends._sync cimport doorbell_ring, load, store


cdef enum:
    INLINE_BYTES = 128


cdef struct ControlBlock:  # The message follows, so that a short one is in the same cache line.
    uint64_t published  # one more than the last step for which this block was published
    int64_t bytes


cdef cppclass Channel:
    int rank
    int size
    uint64_t step
    uint64_t data_step  # counts only the steps that use the data buffers
    char* control_blocks
    int64_t control_bytes
    char* buffers
    int64_t buffer_bytes
    vector[uint32_t*] doorbells
    vector[int*] halted_flags


cdef inline ControlBlock* control_block(const Channel* channel, int rank) noexcept nogil:
    return <ControlBlock*>(channel.control_blocks + (2 * rank + (channel.step & 1)) * channel.control_bytes)


cdef inline char* inline_buffer(const Channel* channel, int rank) noexcept nogil:
    return <char*>control_block(channel, rank) + channel.control_bytes - INLINE_BYTES


cdef inline char* buffer_at(const Channel* channel, int rank, uint64_t data_step) noexcept nogil:
    # Two ranks swap their buffers at each data step, so that each writes to the cache lines that it has just
    # read. A rank must therefore not read its own buffer after publishing it.
    if channel.size == 2:
        return channel.buffers + (rank ^ (data_step & 1)) * channel.buffer_bytes
    return channel.buffers + (2 * rank + (data_step & 1)) * channel.buffer_bytes


cdef inline bint has_published(const Channel* channel, int rank) noexcept nogil:
    return load(&control_block(channel, rank).published) > channel.step


cdef inline bint all_published(const Channel* channel) noexcept nogil:
    cdef int rank
    for rank in range(channel.size):
        if rank != channel.rank and not has_published(channel, rank):
            return False
    return True


cdef inline void publish(const Channel* channel, bint wake_missing) noexcept nogil:
    """Publish this rank's slot for the current step.

    The last rank to publish wakes all others. With `wake_missing`, an earlier one wakes those that have not
    yet published, since they may not know that the step has begun.
    """
    cdef int rank
    store[uint64_t](&control_block(channel, channel.rank).published, channel.step + 1)
    cdef bint last = all_published(channel)
    if last or wake_missing:
        for rank in range(channel.size):
            if rank != channel.rank and (last or not has_published(channel, rank)):
                doorbell_ring(channel.doorbells.const_data()[rank])
