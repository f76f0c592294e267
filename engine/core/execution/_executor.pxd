from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._adasum cimport Adasum
from engine.backends._interface cimport Backend, Operation
from engine.backends._views cimport View
from engine.core.calls._request cimport Request
from engine.core.execution._error_feedback cimport ErrorFeedback
from engine.core.execution._fusion cimport Batch
from engine.core.execution._gpus cimport Gpus
from engine.core.monitoring._recorder cimport Recorder
from engine.core.negotiation._announcement cimport Announcement
from engine.core.negotiation._planner cimport Plan


cdef class Executor:
    cdef Backend backend
    cdef Adasum adasum
    cdef Gpus gpus
    cdef Recorder recorder
    cdef vector[int] ranks  # global
    cdef int64_t fusion_threshold
    cdef int simd_level
    cdef bint deterministic
    cdef readonly ErrorFeedback error_feedback

    cdef const Plan* plan  # NULL when there is nothing to do
    cdef vector[Request*]* requests  # each is set to NULL as it completes
    cdef vector[Batch] batches
    cdef int batch_count
    cdef int batch_index
    cdef Operation operation
    cdef PyObject* carrier  # the back end that has the operation
    cdef PyObject* gpu  # the same if it is a GPU's, else NULL
    cdef View absent  # stands in for the tensors of a rank that has joined
    cdef vector[const char*] payloads

    cdef vector[int] later_owners  # those whose tensors of the batch still need an operation of their own

    cdef bint counting  # the operation under way exchanges the batch's row counts
    cdef vector[int64_t] own_rows
    cdef vector[int64_t] all_rows  # by sender, part, and for an alltoall by receiver
    cdef View own_rows_view
    cdef View all_rows_view

    cdef vector[Request*] to_call_back  # completed, with an `on_over`
    cdef int64_t completed  # requests
    cdef int64_t operations

    cdef int begin(
        self, const Plan* plan, vector[Request*]* requests, const Announcement* announcements
    ) except -1 nogil
    cdef int advance(self) except -1 nogil


cdef inline int64_t scattered_rows(int64_t rows, int rank, int size) noexcept nogil:
    """A rank's share of a reducescatter. The spare rows go to the lowest ranks."""
    return rows // size + (rank < rows % size)
