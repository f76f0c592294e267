"""Choosing a channel's buffer size, and where its copies bypass the caches or the buffers."""

from libc.stdint cimport INT64_MAX

from engine.backends._interface cimport ALLGATHER, ALLREDUCE, ALLTOALL, BARRIER, BROADCAST
from engine.backends._mapping cimport round_up
from engine.backends._processor cimport has_cache_per_core_group
from engine.backends._sync cimport load, replace

from engine._topology import cache_kibibytes


cdef enum:
    KIB = 1024
    # Every rank maps all buffers of a set, so their total counts towards each rank's memory.
    USUAL_TOTAL_BYTES = 4096 * KIB
    MOST_TOTAL_BYTES = 8192 * KIB
    # A reduction in which every rank reads all inputs saves a step, but each rank then reads the data (ranks
    # - 1) times instead of twice. It is chosen while the extra bytes stay within this limit.
    READ_ALL_EXTRA_BYTES = 32 * KIB


cdef int flag(setting) except -2:
    return AUTO if setting is None else bool(setting)


cdef Host describe_host(int64_t* agreed, int ranks_on_machine, int cores, settings) except *:
    """A processor's cores may have different caches, so all ranks go by the first to write to `agreed`."""
    core, last = cache_kibibytes()
    replace[int64_t](agreed, 0, core << 32 | last)
    return Host(
        (load(agreed) >> 32) * KIB, (load(agreed) & ((<int64_t>1 << 32) - 1)) * KIB, cores,
        ranks_on_machine > cores, settings.chunk_bytes, flag(settings.non_temporal),
        flag(settings.single_copy),
    )


cdef int64_t choose_buffer_bytes(const Host* host, int size, bint is_pair) noexcept:
    """A step touches about four buffers' worth, which should fit a core's cache. Two ranks gain from half,
    and from still less where all cores share the last-level cache.

    On an oversubscribed machine each step costs a context switch, so fewer and larger steps are faster. A
    rank may have many pairs, so their buffers stay small.
    """
    cdef int64_t bytes = max(min(host.core_cache_bytes // 4, 512 * KIB) // (2 if size <= 2 else 1), 128 * KIB)
    if size == 2 and not has_cache_per_core_group():
        bytes = 64 * KIB
    if host.is_oversubscribed and not is_pair:
        bytes = max(bytes, USUAL_TOTAL_BYTES // (2 * size))
    bytes = host.chunk_bytes or min(bytes, MOST_TOTAL_BYTES // (2 * size))
    return round_up(max(bytes, 64 * size), 64)


cdef Tuning tune(const Host* host, int size, bint is_pair) noexcept:
    cdef Tuning tuning
    tuning.buffer_bytes = choose_buffer_bytes(host, size, is_pair)
    tuning.is_oversubscribed = host.is_oversubscribed
    tuning.most_read_by_all = READ_ALL_EXTRA_BYTES // (size - 2) if size > 2 else INT64_MAX
    choose_stores(host, size, &tuning)
    choose_payloads(host, size, is_pair, &tuning)
    choose_single_copies(host, size, &tuning)
    return tuning


cdef void choose_stores(const Host* host, int size, Tuning* tuning) noexcept:
    """Overwriting lines that a core of another group has read is several times slower than writing to memory.

    Ranks that share a core share its caches too, so they keep to cached stores where the data fits.
    """
    tuning.least_non_temporal_chunk = tuning.least_non_temporal_result = INT64_MAX
    tuning.least_non_temporal_operation = 0
    tuning.times_stores = False
    if host.non_temporal == 1:
        tuning.least_non_temporal_chunk = tuning.least_non_temporal_result = 0
    elif host.non_temporal == AUTO:
        tuning.least_non_temporal_result = host.last_cache_bytes // max(min(size, host.cores), 1)
        if has_cache_per_core_group():
            tuning.least_non_temporal_chunk = 2 * KIB
            if host.is_oversubscribed:
                tuning.least_non_temporal_operation = tuning.least_non_temporal_result
            else:
                tuning.times_stores = True


cdef void choose_payloads(const Host* host, int size, bint is_pair, Tuning* tuning) noexcept:
    """A payload saves a step, which may cost a context switch, but it is written with ordinary stores."""
    cdef bint may_grow = not is_pair and not host.chunk_bytes
    cdef int64_t limit = tuning.least_non_temporal_chunk if tuning.times_stores else 0
    cdef int kind
    if host.is_oversubscribed and may_grow:
        limit = min(<int64_t>128 * KIB, 1024 * KIB // size // 8 * 8)
    for kind in range(<int>BARRIER):
        tuning.payload_limits[kind] = limit
    if size > 2:
        tuning.payload_limits[<int>ALLREDUCE] = max(min(limit or 16 * KIB, tuning.most_read_by_all), 1)
    elif may_grow and not limit:  # the root then writes its next broadcast while its peer reads the last
        tuning.payload_limits[<int>BROADCAST] = 64 * KIB


cdef void choose_single_copies(const Host* host, int size, Tuning* tuning) noexcept:
    """The kernel pins every page that it reads, which costs as much as a second copy within the caches.

    So one copy wins only where the second would be costly, which is an alltoall whose many steps would each
    cost a context switch. On AMD cores that have 1 MiB of cache, even that is faster through the buffers,
    while all ranks' tensors fit the last-level cache.
    """
    tuning.single_copy_kinds, tuning.least_single_copy = 0, 1
    if host.single_copy == 1:
        tuning.single_copy_kinds = 1 << <int>ALLGATHER | 1 << <int>ALLTOALL | 1 << <int>BROADCAST
    elif host.single_copy == AUTO and size > 2 and host.is_oversubscribed:
        tuning.single_copy_kinds, tuning.least_single_copy = 1 << <int>ALLTOALL, 64 * KIB
        if has_cache_per_core_group() and host.core_cache_bytes >= 1024 * KIB:
            tuning.least_single_copy = max(tuning.least_single_copy, host.last_cache_bytes // size // size)
