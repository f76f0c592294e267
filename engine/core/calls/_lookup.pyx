"""Finding handles by name and by number, with nothing allocated for a call that repeats."""

cimport cython
from cpython.ref cimport Py_INCREF, Py_XDECREF


cdef enum:
    IDLE_NAMES = 2048  # that may gather before they are swept away
    SLOT_BITS = 20  # enough for MAX_IN_FLIGHT
    SLOT_MASK = (1 << SLOT_BITS) - 1


@cython.final
@cython.no_gc
cdef class Name:
    pass


@cython.final
@cython.no_gc_clear
cdef class Names:
    def __cinit__(self):
        self.entries = {}
        self.sweep_at = IDLE_NAMES
        self.latest = Name.__new__(Name)

    def __dealloc__(self):
        for entry in self.entries.values():
            sweep(<Name>entry)

    cdef Name find(self, str name):
        """The name's entry, or None. A loop gives its names in one order, so the next one is tried first."""
        cdef Name found = self.latest.next
        if found is None or found.text is not name:
            found = <Name>self.entries.get(name)
            if found is None:
                return None
            found.text, self.latest.next = name, found
        self.latest = found
        return found

    cdef Name entry(self, object name):
        found = self.entries.get(name)
        if found is None:
            if len(self.entries) >= self.sweep_at:
                self.sweep_at += 1 << 30  # a finalizer or another thread may come here meanwhile
                for key in list(self.entries):
                    if (<Name>self.entries[key]).holder is None:
                        sweep(<Name>self.entries.pop(key))
                self.sweep_at = 2 * len(self.entries) + IDLE_NAMES
            found = self.entries.setdefault(name, Name.__new__(Name))
        return <Name>found


cdef void sweep(Name entry) noexcept:
    """The garbage collector does not see names, so the cycles that `next` makes are broken here."""
    entry.is_swept = True
    entry.text = entry.next = None


@cython.final
cdef class Numbers:
    """A number is never given twice. Its low bits say where its handle is."""

    cdef int64_t add(self, object handle) except -1:
        if self.free.empty():
            self.slots.push_back(Numbered(0, NULL))
            self.free.push_back(self.slots.size() - 1)
        self.issued += 1
        cdef int slot = self.free.back()
        self.free.pop_back()
        self.slots[slot] = Numbered(self.issued << SLOT_BITS | slot, <PyObject*>handle)
        Py_INCREF(handle)
        self.in_use += 1
        return self.slots[slot].number

    cdef object find(self, int64_t number):
        cdef PyObject* handle = handle_of(self, number)
        return None if handle == NULL else <object>handle

    cdef int remove(self, int64_t number) except -1:
        """Returns whether the number was in use."""
        cdef PyObject* handle = handle_of(self, number)
        if handle == NULL:
            return False
        cdef int slot = number & SLOT_MASK
        self.free.push_back(slot)
        self.slots[slot] = Numbered(0, NULL)
        self.in_use -= 1
        Py_XDECREF(handle)
        return True


cdef inline PyObject* handle_of(Numbers self, int64_t number) noexcept:
    cdef size_t slot = number & SLOT_MASK
    cdef bint is_known = slot < self.slots.size() and self.slots[slot].number == number
    return self.slots[slot].handle if is_known else NULL
