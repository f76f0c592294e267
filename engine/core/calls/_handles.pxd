from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from engine.core.calls._lookup cimport Name
from engine.core.calls._overlap cimport Access
from engine.core.calls._request cimport Request
from engine.core.execution._communicator cimport Communicator
from engine.core.execution._progress cimport Progress
from engine.core.negotiation._signature cimport DEVICE_INDICES
from engine.core.tensors._layouts cimport Arrays, Layout


cdef class Port:
    cdef readonly Progress progress
    cdef readonly Communicator comm
    cdef readonly list ranks
    cdef vector[int] members  # the same, for threads without the GIL
    cdef int rank
    cdef int size
    cdef object find_call_site  # gives bytes, or None; or is None
    cdef list names  # a `Names` for each form
    cdef uint64_t next_sequence  # of unnamed requests
    cdef uint64_t[DEVICE_INDICES] next_in_xla  # the same for XLA's programs, by device index

    cdef void restart_sequences(self) noexcept nogil


# Where a Python object and its native counterpart were. The addresses are only ever prefetched.
cdef struct Addresses:
    const void* python
    const void* native


cdef class Handle:
    cdef Request request
    cdef Port port
    cdef Arrays arrays
    cdef object name
    cdef bytes call_site
    cdef Name entry  # while it has a name and is enrolled
    cdef bint grouped
    cdef bint is_persistent  # see `_persistent.pyx`
    cdef bint without_splits  # an alltoall's result has None for them
    cdef object output  # a list if grouped; where rows vary, each is (input, dtype, trailing shape)
    cdef vector[PyObject*] held  # not a list, which the garbage collector would keep visiting
    cdef Addresses[2] last_held  # a persistent request's array and its owner, in the call before
    cdef list on_gpu  # the arrays that are, or None
    cdef vector[Access] accesses  # to its memory, while the program can make other calls
    cdef uint64_t completions_before  # that the program had seen when those began

    cdef int describe(self, object array, bint is_written, Layout* layout) except -1
    cdef int hold_memory(self) except -1
    cdef Handle find_predecessor(self)
    cdef Handle enroll(self)
    cdef object launch(self, bint blocking)
    cdef object error(self)
    cdef int release_name(self) except -1


cdef inline int hold(Handle handle, object owner) except -1:
    """Keep alive something that a tensor's memory depends on."""
    handle.held.push_back(<PyObject*>owner)
    Py_INCREF(owner)
    return 0


cdef int check_room(Py_ssize_t in_flight, str advice) except -1
cdef Handle new_handle()
cdef int recycle(Handle handle) except -1
