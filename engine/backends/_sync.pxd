from libc.stdint cimport int64_t, uint32_t


cdef extern from "engine/backends/sync.hpp" namespace "engine" nogil:
    T load[T](T* at)
    void store[T](T* at, T value)
    T add[T](T* at, T value)
    T exchange[T](T* at, T value)
    bint replace[T](T* at, T expected, T value)
    void release[T](T* at, T value)

    void cpu_relax()
    void prefetch_for_write(const void* at)
    void prefetch_range(const void* start, size_t bytes)
    int64_t monotonic_ns()
    int64_t coarse_ns()
    int64_t wall_ns()

    uint32_t doorbell_arm(uint32_t* doorbell)
    bint doorbell_wait(uint32_t* doorbell, uint32_t ticket, int64_t timeout_ns)
    void doorbell_ring(uint32_t* doorbell)


cdef extern from "<sched.h>" nogil:
    int sched_yield()
