from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector


cdef enum:
    MAX_IN_FLIGHT = 1000000


cdef class Name:
    cdef object holder  # the latest handle, until it lets go
    cdef object inactive  # a handle whose persistent request is over, or None
    cdef bint is_swept  # out of its `Names`
    cdef int slot  # where it was last cached
    cdef uint64_t serial
    cdef str text  # the very string by which it was last found, or None once it is swept
    cdef Name next  # the one that was found after it, or None


cdef class Names:
    cdef dict entries
    cdef Py_ssize_t sweep_at
    cdef Name latest  # that was found

    cdef Name find(self, str name)
    cdef Name entry(self, object name)


cdef struct Numbered:
    int64_t number
    PyObject* handle  # NULL if the slot is free


cdef class Numbers:
    cdef vector[Numbered] slots
    cdef vector[int] free
    cdef int64_t issued
    cdef Py_ssize_t in_use

    cdef int64_t add(self, object handle) except -1
    cdef object find(self, int64_t number)
    cdef int remove(self, int64_t number) except -1
