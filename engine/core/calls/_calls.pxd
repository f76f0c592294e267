from engine.core.calls._handles cimport Port
from engine.core.tensors._layouts cimport Arrays


# Flags that say how a collective was called.
cdef enum:
    IS_ASYNC = 1
    IS_IN_PLACE = 2
    IS_GROUPED = 4
    IS_UNLAUNCHED = 8  # only make the handle, for a `Deferred` or for `launch`
    IS_FLAT = 16  # the ranks agree on the number of elements, and each element is a row
    IS_INTO = 32  # a tensor is a pair of an input and its output; with IS_FLAT, either may be a list
    IS_ONLY_READ = 64  # with IS_IN_PLACE: on this rank, nothing is written
    IS_UNWANTED = 128  # this rank has no use for the result
    IS_WITHOUT_SPLITS = 256  # nor for the row counts that an alltoall receives


cpdef allreduce(Arrays arrays, int flags, tensors, name, process_set, average, op, prescale, postscale)
cpdef reducescatter(Arrays arrays, int flags, tensors, name, process_set, op, prescale, postscale)
cpdef allgather(Arrays arrays, int flags, tensors, name, process_set)
cpdef alltoall(Arrays arrays, int flags, tensors, name, process_set, splits)
cpdef broadcast(Arrays arrays, int flags, tensors, name, process_set, root_rank)
cpdef int checked_root(root_rank, process_set) except -1
