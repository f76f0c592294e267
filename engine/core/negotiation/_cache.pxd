from libc.stdint cimport uint64_t
from libcpp.string cimport string
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from engine.core.negotiation._signature cimport SignaturePtr


cdef enum:
    NO_SLOT = -1
    SLOT_BITS = 20  # bounds the capacity


cdef struct CacheEntry:
    const string* key  # in the index
    SignaturePtr signature
    uint64_t serial  # never used twice; 0 while the slot is free
    int older
    int newer


cdef class ResponseCache:
    cdef int capacity
    cdef vector[CacheEntry] entries
    cdef unordered_map[string, int] index
    cdef vector[int] free
    cdef int oldest
    cdef int newest
    cdef uint64_t insertions

    cdef int find(self, const string& key) noexcept nogil
    cdef void touch(self, int slot) noexcept nogil
    cdef int insert(self, const string& key, SignaturePtr signature, vector[int]* dropped) except -1 nogil
    cdef int drop(self, int slot, vector[int]* dropped) except -1 nogil


cdef inline uint64_t serial_of(ResponseCache cache, int slot) noexcept nogil:
    """Identifies what the slot holds; 0 for nothing."""
    return cache.entries[slot].serial if <size_t>slot < cache.entries.size() else 0
