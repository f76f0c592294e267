"""The response cache: signatures that all ranks have agreed on, each under a small number."""

cimport cython
from cython.operator cimport dereference as deref


cdef inline void unlink(ResponseCache cache, int slot) noexcept nogil:
    cdef int older = cache.entries[slot].older, newer = cache.entries[slot].newer
    if older == NO_SLOT:
        cache.oldest = newer
    else:
        cache.entries[older].newer = newer
    if newer == NO_SLOT:
        cache.newest = older
    else:
        cache.entries[newer].older = older


cdef inline void link_as_newest(ResponseCache cache, int slot) noexcept nogil:
    cache.entries[slot].older = cache.newest
    cache.entries[slot].newer = NO_SLOT
    if cache.newest == NO_SLOT:
        cache.oldest = slot
    else:
        cache.entries[cache.newest].newer = slot
    cache.newest = slot


@cython.final
cdef class ResponseCache:
    """Evicts the entry least recently used. Only the planner changes it, so every rank's is the same."""

    def __cinit__(self, int capacity):
        if not 0 <= capacity <= 1 << SLOT_BITS:
            raise ValueError(f"a cache cannot hold {capacity} entries")
        self.capacity = capacity
        self.oldest = self.newest = NO_SLOT

    cdef int find(self, const string& key) noexcept nogil:
        cdef unordered_map[string, int].iterator found = self.index.find(key)
        return NO_SLOT if found == self.index.end() else deref(found).second

    cdef void touch(self, int slot) noexcept nogil:
        if slot != self.newest:
            unlink(self, slot)
            link_as_newest(self, slot)

    cdef int insert(self, const string& key, SignaturePtr signature, vector[int]* dropped) except -1 nogil:
        if self.capacity == 0 or self.find(key) != NO_SLOT:
            return 0
        if <int>self.index.size() == self.capacity:
            self.drop(self.oldest, dropped)
        if self.free.empty():
            self.free.push_back(self.entries.size())
            self.entries.resize(self.entries.size() + 1)
        cdef int slot = self.free.back()
        self.free.pop_back()
        self.index[key] = slot
        self.insertions += 1
        self.entries[slot].key = &deref(self.index.find(key)).first
        self.entries[slot].signature = signature
        self.entries[slot].serial = self.insertions
        link_as_newest(self, slot)
        return 0

    cdef int drop(self, int slot, vector[int]* dropped) except -1 nogil:
        unlink(self, slot)
        self.index.erase(self.index.find(self.entries[slot].key[0]))
        self.entries[slot].signature.reset()
        self.entries[slot].serial = 0
        self.free.push_back(slot)
        dropped.push_back(slot)
        return 0
