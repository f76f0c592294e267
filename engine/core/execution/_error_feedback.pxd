from libc.stdint cimport int64_t
from libcpp.deque cimport deque
from libcpp.map cimport map
from libcpp.memory cimport shared_ptr
from libcpp.mutex cimport mutex
from libcpp.string cimport string
from libcpp.vector cimport vector

from engine.backends._views cimport View
from engine.core.calls._request cimport Request
from engine.core.negotiation._signature cimport Signature


# What this rank has rounded away from one request's tensors, as a float32 for each element.
cdef cppclass Errors:
    string signature
    shared_ptr[void] memory
    View view
    vector[int64_t] starts  # of each tensor in the view


cdef class ErrorFeedback:
    cdef mutex guard  # for `by_name`
    cdef map[string, deque[shared_ptr[Errors]]] by_name  # the last to be used comes first
    cdef vector[shared_ptr[Errors]] in_use  # by the operation under way

    cdef Errors* errors_of(self, const Request* request, const Signature* signature) except NULL nogil
