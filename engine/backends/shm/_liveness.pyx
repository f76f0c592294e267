"""The table in shared memory that shows which ranks of a host are alive, and holds their doorbells.

Each rank holds a robust mutex for as long as it is in the job, and the kernel marks that mutex if the rank
dies. A socket would not do, because a forked child keeps it open, and nor would a process id, which can be
reused. A frozen rank still holds its mutex, so each rank also counts heartbeats.
"""

from libcpp.algorithm cimport lower_bound

from engine.backends._interface cimport DIED, NO_FAILURE, TIMED_OUT, FailureKind
from engine.backends._mapping cimport whole_pages
from engine.backends._sync cimport add, doorbell_ring, load, replace, store


cdef extern from "<errno.h>" nogil:
    int EBUSY, EOWNERDEAD


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_mutexattr_t:
        pass
    int PTHREAD_PROCESS_SHARED, PTHREAD_MUTEX_ROBUST
    int pthread_mutexattr_init(pthread_mutexattr_t*)
    int pthread_mutexattr_setpshared(pthread_mutexattr_t*, int)
    int pthread_mutexattr_setrobust(pthread_mutexattr_t*, int)
    int pthread_mutexattr_destroy(pthread_mutexattr_t*)
    int pthread_mutex_init(pthread_mutex_t*, const pthread_mutexattr_t*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_trylock(pthread_mutex_t*)
    int pthread_mutex_consistent(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)


cdef enum:
    SLOT_BYTES = 256  # The first slot holds the job's first failure, and each later one belongs to a rank.
    KINDS = 8  # A failure is stored as one int, rank * KINDS + kind, so that it can be set atomically.


cdef struct Slot:
    uint32_t doorbell
    int halted
    char[120] padding  # Peers read the doorbell at every step, so no field that changes shares its lines.
    int left
    uint32_t heartbeats
    pthread_mutex_t alive_mutex


cdef int64_t liveness_bytes(int size) noexcept nogil:
    return whole_pages((size + 1) * SLOT_BYTES)


cdef inline Slot* slot(LivenessTable liveness, int rank) noexcept nogil:
    cdef vector[int]* ranks = &liveness.ranks
    cdef size_t index = lower_bound(ranks.begin(), ranks.end(), rank) - ranks.begin()
    return <Slot*>(liveness.mapping.data + (index + 1) * SLOT_BYTES)


cdef inline PeerFailure first_failure(LivenessTable liveness) noexcept nogil:
    cdef int code = load(<int*>liveness.mapping.data)
    return PeerFailure(<FailureKind>(code % KINDS), code // KINDS)


cdef class LivenessTable:
    def __cinit__(self, Mapping mapping, int rank, list ranks):
        self.mapping = mapping
        self.rank = rank
        self.ranks = ranks
        self.heartbeats.resize(len(ranks))
        self.silent_ns.resize(len(ranks))

    cdef uint32_t* doorbell(self, int rank) noexcept nogil:
        return &slot(self, rank).doorbell

    cdef int* halted_flag(self, int rank) noexcept nogil:
        return &slot(self, rank).halted

    cdef bint has_left(self, int rank) noexcept nogil:
        return load(&slot(self, rank).left)

    cdef int mark_alive(self) except -1 nogil:
        cdef pthread_mutex_t* alive_mutex = &slot(self, self.rank).alive_mutex
        cdef pthread_mutexattr_t attributes
        pthread_mutexattr_init(&attributes)
        cdef int error = (
            pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED)
            or pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST)
            or pthread_mutex_init(alive_mutex, &attributes)
            or pthread_mutex_lock(alive_mutex)
        )
        pthread_mutexattr_destroy(&attributes)
        if error:
            with gil:
                raise OSError(error, "this system does not support robust, process-shared mutexes")
        return 0

    cdef void mark_left(self) noexcept nogil:
        store[int](&slot(self, self.rank).left, 1)
        pthread_mutex_unlock(&slot(self, self.rank).alive_mutex)
        self.ring_all()

    cdef PeerFailure peer_failure(self) noexcept nogil:
        cdef pthread_mutex_t* alive_mutex
        cdef int rank, state
        for rank in self.ranks:
            if rank == self.rank or self.has_left(rank):
                continue
            alive_mutex = &slot(self, rank).alive_mutex
            state = pthread_mutex_trylock(alive_mutex)
            if state == EBUSY:
                continue
            if not self.has_left(rank):
                self.report(PeerFailure(DIED, rank))
            if state == EOWNERDEAD:
                pthread_mutex_consistent(alive_mutex)
            if state == EOWNERDEAD or state == 0:
                pthread_mutex_unlock(alive_mutex)
        return first_failure(self)

    cdef PeerFailure report(self, PeerFailure failure) noexcept nogil:
        if replace[int](<int*>self.mapping.data, <int>NO_FAILURE, failure.rank * KINDS + <int>failure.kind):
            self.ring_all()
        return first_failure(self)

    cdef void heartbeat(self, int64_t elapsed_ns, int64_t timeout_ns) noexcept nogil:
        cdef uint32_t heartbeats
        cdef size_t i
        add[uint32_t](&slot(self, self.rank).heartbeats, 1)
        self.peer_failure()
        for i in range(self.ranks.size()):
            heartbeats = load(&slot(self, self.ranks[i]).heartbeats)
            self.silent_ns[i] = self.silent_ns[i] + elapsed_ns if heartbeats == self.heartbeats[i] else 0
            self.heartbeats[i] = heartbeats
            if self.silent_ns[i] >= timeout_ns and not self.has_left(self.ranks[i]):
                self.report(PeerFailure(TIMED_OUT, self.ranks[i]))

    cdef void ring_all(self) noexcept nogil:
        cdef int rank
        for rank in self.ranks:
            doorbell_ring(self.doorbell(rank))
