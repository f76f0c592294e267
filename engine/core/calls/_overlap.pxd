from cpython.object cimport PyObject
from libcpp.vector cimport vector

from engine.backends._views cimport View
from engine.core.calls._request cimport Request


# The addresses from a view's lowest byte to its highest.
cdef struct Span:
    size_t start
    size_t end
    const View* view
    int tensor  # within its request
    bint is_written


# A span of a request that is in flight. It must not move while it is in a bucket's list.
cdef cppclass Access:
    size_t start
    size_t end
    Access* next
    Access** link  # the pointer to it
    int number  # of its class
    PyObject* owner
    View view


cdef int list_spans(const Request* request, vector[Span]* spans) except -1
cdef int check_tensors_are_apart(vector[Span]* spans) except -1
cdef bint may_conflict(const Request* request) except -1
cdef list find_conflicts(const Request* request)
cdef int add_accesses(const Request* request, PyObject* owner, vector[Access]* accesses) except -1
cdef void remove_accesses(vector[Access]* accesses) noexcept
