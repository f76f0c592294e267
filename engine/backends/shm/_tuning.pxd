# How a channel moves its data, chosen from the number of ranks, the cores and the caches. All ranks of a
# channel must make the same choices.

from libc.stdint cimport int64_t


cdef enum:
    AUTO = -1  # in place of a setting's flag


cdef struct Host:
    int64_t core_cache_bytes
    int64_t last_cache_bytes
    int cores
    bint is_oversubscribed  # the machine has more ranks than cores
    int64_t chunk_bytes  # the rest are the settings
    int non_temporal
    int single_copy


cdef struct Tuning:
    int64_t buffer_bytes
    int64_t[5] payload_limits  # as in `Backend`
    int64_t most_read_by_all  # the largest reduction in which every rank reads all inputs
    bint is_oversubscribed
    # A buffer is written with non-temporal stores if both the chunk and the operation have these sizes.
    int64_t least_non_temporal_chunk
    int64_t least_non_temporal_operation
    int64_t least_non_temporal_result
    bint times_stores  # a broadcast's root finds out whether cached stores would be faster after all
    # These collectives, each a bit, are read straight from the senders if the longest list has that size.
    int single_copy_kinds
    int64_t least_single_copy


cdef Host describe_host(int64_t* agreed, int ranks_on_machine, int cores, settings) except *
cdef Tuning tune(const Host* host, int size, bint is_pair) noexcept
