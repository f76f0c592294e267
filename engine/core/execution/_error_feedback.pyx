"""The rounding errors that named requests in int8 carry from one call to the next.

They belong to one rank, and are never sent. The ranks' results therefore agree whatever becomes of them.
"""

cimport cython
from libc.stdlib cimport calloc

from engine.backends._quantizer cimport BLOCK_VALUES
from engine.backends._views cimport set_contiguous
from engine.core.execution._kernels cimport itemsize_of
from engine.core.negotiation._signature cimport Extent


cdef extern from * nogil:
    """
    static void own_allocation(std::shared_ptr<void>* owner, void* memory) { owner->reset(memory, free); }
    """
    void own_allocation(shared_ptr[void]* owner, void* memory) except +


cdef enum:
    MOST_SIGNATURES = 4  # of one name. Gradient tapes share a name, and a group may lack some gradients.


@cython.final
cdef class ErrorFeedback:
    cdef Errors* errors_of(self, const Request* request, const Signature* signature) except NULL nogil:
        """They last at least until `in_use` is cleared. Those of a new request are zeros."""
        cdef string name = request.key.substr(1)
        cdef shared_ptr[Errors] found
        cdef size_t i
        self.guard.lock()
        cdef deque[shared_ptr[Errors]]* known = &self.by_name[name]
        for i in range(known.size()):
            if known[0][i].get().signature == signature.encoded:
                found = known[0][i]
                known.erase(known.begin() + i)
                break
        if found.get() == NULL:
            found.reset(new_errors(signature))
        known.push_front(found)
        known.resize(min(known.size(), <size_t>MOST_SIGNATURES))
        self.guard.unlock()
        self.in_use.push_back(found)
        return found.get()

    def forget(self, str prefix):
        """Free the errors of the names that start with the prefix."""
        cdef string start = prefix.encode()
        if not self.guard.try_lock():  # in a forked child, nothing would ever unlock it
            return
        cdef map[string, deque[shared_ptr[Errors]]].iterator entry = self.by_name.lower_bound(start)
        while entry != self.by_name.end() and cython.operator.dereference(entry).first.rfind(start, 0) == 0:
            entry = self.by_name.erase(entry)
        self.guard.unlock()


cdef Errors* new_errors(const Signature* signature) noexcept nogil:
    """A rank touches only the pages of its rail's shares. Without memory, the view discards the errors."""
    cdef Errors* errors = new Errors()
    cdef int64_t bytes = 0, values
    cdef Extent extent
    cdef size_t i
    errors.signature = signature.encoded
    for i in range(signature.tensors.size()):
        extent = signature.tensors[i]
        values = extent.rows * extent.row_bytes // itemsize_of(extent.dtype)
        errors.starts.push_back(bytes)
        bytes += (values + BLOCK_VALUES - 1) // BLOCK_VALUES * BLOCK_VALUES * sizeof(float)
    own_allocation(&errors.memory, calloc(bytes, 1))
    set_contiguous(&errors.view, <char*>errors.memory.get(), bytes, sizeof(float))
    return errors
