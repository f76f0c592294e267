"""Choosing a channel's buffer size, and where its copies bypass the caches or the buffers."""

from libc.stdint cimport INT64_MAX

from engine.backends._mapping cimport round_up
from engine.backends._processor cimport core_cache_bytes, has_cache_per_core_group, last_cache_bytes
from engine.backends._sync cimport load, replace


cdef enum:
    KIB = 1024
    # Every rank maps all buffers of a set, so their total counts towards each rank's memory.
    USUAL_TOTAL_BYTES = 4096 * KIB
    MOST_TOTAL_BYTES = 8192 * KIB


cdef int flag(setting) except -2:
    return AUTO if setting is None else bool(setting)


cdef Host describe_host(int64_t* agreed, int ranks_on_machine, int cores, settings) except *:
    """A processor's cores may have different caches, so all ranks go by the first to write to `agreed`."""
    cdef int64_t core = core_cache_bytes() // KIB, last = last_cache_bytes() // KIB
    replace[int64_t](agreed, 0, (core if core > 0 else 1024) << 32 | (last if last > 0 else 32 * 1024))
    return Host(
        (load(agreed) >> 32) * KIB, (load(agreed) & ((<int64_t>1 << 32) - 1)) * KIB, cores,
        ranks_on_machine > cores, settings.chunk_bytes, flag(settings.non_temporal),
        flag(settings.single_copy),
    )


cdef int64_t choose_buffer_bytes(const Host* host, int size, bint is_pair) noexcept:
    """A step touches about four buffers' worth, which should fit a core's cache. Two ranks gain from half.

    On an oversubscribed machine each step costs a context switch, so fewer and larger steps are faster. A
    rank may have many pairs, so their buffers stay small.
    """
    cdef int64_t bytes = min(max(host.core_cache_bytes // 4, 128 * KIB), 512 * KIB) // (2 if size <= 2 else 1)
    if host.is_oversubscribed and not is_pair:
        bytes = max(bytes, USUAL_TOTAL_BYTES // (2 * size))
    bytes = host.chunk_bytes or min(bytes, MOST_TOTAL_BYTES // (2 * size))
    return round_up(max(bytes, 64 * size), 64)


cdef Tuning tune(const Host* host, int size, bint is_pair) noexcept:
    cdef Tuning tuning = Tuning(
        choose_buffer_bytes(host, size, is_pair), 0, host.is_oversubscribed, INT64_MAX, INT64_MAX, INT64_MAX,
        INT64_MAX, host.single_copy == 1,
    )
    # Overwriting lines that a core of another group has read is several times slower than writing to memory.
    cdef bint avoids_shared_lines = has_cache_per_core_group() and not host.is_oversubscribed
    if host.non_temporal == 1:
        tuning.least_non_temporal_chunk = tuning.least_non_temporal_result = 0
    elif host.non_temporal == AUTO:
        tuning.least_non_temporal_result = host.last_cache_bytes // min(size, host.cores)
        if avoids_shared_lines:
            tuning.least_non_temporal_chunk, tuning.payload_limit = 2 * KIB, 2 * KIB
    if host.single_copy == 1:
        tuning.least_single_copy = 1
    elif host.single_copy == AUTO and not avoids_shared_lines:
        tuning.least_single_copy, tuning.most_single_copy = 64 * KIB, 1024 * KIB
    return tuning
