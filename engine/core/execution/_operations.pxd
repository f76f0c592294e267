from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._interface cimport Operation
from engine.backends._views cimport View
from engine.core.calls._request cimport Request
from engine.core.execution._error_feedback cimport ErrorFeedback
from engine.core.execution._fusion cimport Batch, Part
from engine.core.execution._gpus cimport Gpus
from engine.core.monitoring._recorder cimport Recorder
from engine.core.negotiation._planner cimport Plan
from engine.core.negotiation._signature cimport Extent


cdef class OperationBuilder:
    cdef int rank
    cdef int size
    cdef bint uses_network
    cdef vector[int] ranks  # global
    cdef int simd_level
    cdef Gpus gpus
    cdef Recorder recorder
    cdef readonly ErrorFeedback error_feedback

    cdef const Plan* plan
    cdef vector[Request*]* requests  # one for each step of the plan, or NULL where this rank has none
    cdef Operation operation  # the latest
    cdef View absent  # stands in for the tensors of a rank that has joined
    cdef vector[int] later_owners  # those whose tensors of the batch still need an operation of their own

    cdef vector[int64_t] own_rows
    cdef vector[int64_t] all_rows  # by sender, part, and for an alltoall by receiver
    cdef View own_rows_view
    cdef View all_rows_view


cdef inline Extent extent_of(OperationBuilder self, Part part) noexcept nogil:
    return self.plan.steps[part.step].signature.get().tensors[part.tensor]


cdef int lay_out(OperationBuilder self, Batch* batch) except -1 nogil
cdef int lay_out_next_owner(OperationBuilder self, Batch* batch) except -1 nogil
# Where rows vary, the first of these exchanges the counts, and the second needs them in `all_rows`.
cdef int lay_out_counts(OperationBuilder self, Batch* batch) except -1 nogil
cdef int lay_out_counted(OperationBuilder self, Batch* batch) except -1 nogil
