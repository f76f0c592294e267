# Whether a broadcast's root writes its chunks with cached or with non-temporal stores. Cached ones are faster
# if all readers share the root's last-level cache, and several times slower if not. The scheduler, or a
# virtual machine's host, changes that at any time. So now and then the root times a chunk of each kind. The
# readers need not know of its choice.

from libc.stdint cimport int64_t

from engine.backends._sync cimport monotonic_ns


cdef enum:
    CHUNKS_PER_TRIAL = 128


cdef struct StoreTrials:
    bint prefers_cached
    int64_t chunks
    int64_t started_at
    double usual_cost  # in nanoseconds a byte


cdef inline bint begin_chunk(StoreTrials* trials) noexcept nogil:
    """Return whether to use cached stores. A trial is the usual kind and then the other."""
    trials.chunks = (trials.chunks + 1) % CHUNKS_PER_TRIAL
    if trials.chunks >= CHUNKS_PER_TRIAL - 2:
        trials.started_at = monotonic_ns()
    return trials.prefers_cached != (trials.chunks == CHUNKS_PER_TRIAL - 1)


cdef inline void end_chunk(StoreTrials* trials, int64_t bytes) noexcept nogil:
    """Cached stores may take somewhat longer, since they also spare the readers a trip to memory."""
    if trials.chunks < CHUNKS_PER_TRIAL - 2:
        return
    cdef double cost = <double>(monotonic_ns() - trials.started_at) / bytes
    if trials.chunks == CHUNKS_PER_TRIAL - 2:
        trials.usual_cost = cost
        return
    cdef double ratio = trials.usual_cost / cost if trials.prefers_cached else cost / trials.usual_cost
    trials.prefers_cached = ratio < 1.75
