from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._reduction cimport DType
from engine.core.negotiation._planner cimport Plan
from engine.core.negotiation._signature cimport Head


cdef struct Part:
    int step
    int tensor


# Tensors that go through the back end as one operation.
cdef struct Batch:
    Head head
    DType dtype
    int device_index
    int64_t bytes  # counting one row where rows vary
    vector[Part] parts


cdef int fuse(
    const Plan* plan, int64_t threshold, bint deterministic, vector[Batch]* batches
) except -1 nogil
