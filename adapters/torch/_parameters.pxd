from engine.torch._guards cimport GradientGuard
from engine.training.adapter cimport Gradients, GradientTracker


cdef class ParameterRecord:
    cdef readonly object parameter
    cdef readonly object reducers  # a WeakSet
    cdef GradientGuard guard
    cdef bint is_counted  # whether it has an unreduced gradient from a pass outside no_sync()
    cdef object sent  # the gradient that was sent, until its window closes; or None
    # A weak reference to an averaged gradient that no other rank has, and the number of ranks; or None.
    # See shard_state.
    cdef public object owned
    cdef bint _was_shared
    cdef object __weakref__

    cdef bint is_shared(self) except -1


cdef class ParameterTable(Gradients):
    cdef readonly object optimizer
    cdef readonly GradientTracker tracker
    cdef readonly object options
    cdef readonly object number  # higher for a newer optimizer
    cdef readonly bint communicates  # whether it reduces gradients
    cdef readonly list _records  # by index
    cdef dict _indices  # by id(parameter)
    cdef set _dropped  # they keep their indices in the tracker until it is renumbered
    cdef dict _hooks  # by index
    cdef list _groups  # each is a list of records
    cdef dict _named  # the parameters by their keys
    cdef dict _keys  # by id(parameter)
    cdef set _taken_keys
    cdef bint _has_spare_keys
    cdef str _lost  # the key of a parameter that a newer optimizer took over, or None
    cdef object __weakref__

    cdef bint _is_at(self, Py_ssize_t index, parameter) except -1
