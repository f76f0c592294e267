from libc.stdint cimport int64_t


cdef extern from "engine/backends/processor.hpp" namespace "engine" nogil:
    bint has_cache_per_core_group()
    void copy_bytes(char* target, const char* source, int64_t bytes)
    void copy_non_temporal(char* target, const char* source, int64_t bytes)
    void finish_non_temporal()

    struct Swap:
        char* received
        char* shared
        const char* next
        char* kept
        const char* own
    int64_t swap_bytes(const Swap& swap, int64_t bytes, bint is_non_temporal)
