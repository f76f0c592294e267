# A collective that a graph's kernel asks for. `_graph_calls` has the functions on it.

from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libcpp.string cimport string
from libcpp.vector cimport vector

from engine.backends._reduction cimport DType
from engine.core.calls._request cimport Request
from engine.core.calls._set_registry cimport SetEntry
from engine.core.negotiation._signature cimport Head


cdef enum Fault:
    NO_FAULT
    BAD_ARGUMENT  # this rank can see it alone, and nothing was submitted
    MISMATCH
    ENGINE_FAILURE
    NO_MEMORY
    INTERRUPTED  # the request stays in flight, and `raise_interruption` has the exception


cdef struct Described:
    DType dtype
    int ndim
    size_t first  # in `dimensions`


cdef cppclass Call:
    # The framework sets these,
    Head head
    int process_set_id
    string name  # empty for a request that is matched by its sequence number
    string instance  # sets apart runs of one operation that the framework does not keep in order
    bint has_splits
    vector[int64_t] splits  # of each tensor in turn
    vector[int64_t] owners  # if not empty, an allreduce or a broadcast has this root for each tensor
    int device_type  # DLPack's, if the tensors are on the thread's current GPU; else 0
    int64_t stream  # of that GPU, or NO_STREAM if the framework does not tell it
    void* context
    void (*conclude)(Call*) noexcept nogil  # if set, called once, with the result or the fault
    void (*dispose)(Call*) noexcept nogil  # called after it, once the engine has let go of the tensors

    # and reads these.
    Request request
    Fault fault
    string message
    int last_joined  # global
    # Every rank counts the process set's requests alike. This one's sequence number is at least the
    # first of these, and less than the second.
    int64_t span[2]

    vector[Described] described
    vector[int64_t] dimensions
    PyObject* entry
    string claim  # on its name
    Call* whole  # of a join in one of the other process sets
    int unfinished


cdef inline bint is_member(const Call* call) noexcept nogil:
    return call.entry != NULL and (<SetEntry>call.entry).port is not None
