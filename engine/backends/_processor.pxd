from libc.stdint cimport int64_t


cdef extern from "engine/backends/processor.hpp" namespace "engine" nogil:
    int64_t core_cache_bytes()
    int64_t last_cache_bytes()
    bint has_cache_per_core_group()
    void copy_non_temporal(char* target, const char* source, int64_t bytes)
    void finish_non_temporal()
