from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._adasum cimport Adasum
from engine.backends._interface cimport Backend
from engine.core.calls._request cimport Request
from engine.core.execution._fusion cimport Batch
from engine.core.execution._gpus cimport Gpus
from engine.core.execution._operations cimport OperationBuilder
from engine.core.monitoring._recorder cimport Recorder
from engine.core.negotiation._announcement cimport Announcement
from engine.core.negotiation._planner cimport Plan


cdef class Executor:
    cdef Backend backend
    cdef Adasum adasum
    cdef Gpus gpus
    cdef Recorder recorder
    cdef int64_t fusion_threshold
    cdef bint deterministic
    cdef readonly OperationBuilder builder

    cdef const Plan* plan  # NULL when there is nothing to do
    cdef vector[Request*]* requests  # each is set to NULL as it completes
    cdef vector[Batch] batches
    cdef int batch_count
    cdef int batch_index
    cdef PyObject* carrier  # the back end that has the operation
    cdef PyObject* gpu  # the same if it is a GPU's, else NULL
    cdef vector[const char*] payloads
    cdef bint counting  # the operation under way exchanges the batch's row counts

    cdef vector[Request*] to_call_back  # completed, with an `on_over`
    cdef int64_t completed  # requests
    cdef int64_t operations

    cdef int begin(
        self, const Plan* plan, vector[Request*]* requests, const Announcement* announcements
    ) except -1 nogil
    cdef int advance(self) except -1 nogil
