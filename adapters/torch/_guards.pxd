cdef class GradientGuard:
    cdef bint was_changed
    cdef bint was_used
    cdef object grad  # None unless the gradient is guarded
    cdef object _parameter
    cdef object _reference  # a weak one, to this guard
    cdef object _version  # None unless the gradient is final
    cdef object _grad_sums  # None if the version is enough to tell of a change
    cdef object _parameter_sums  # from when the gradient was first read, or None
    cdef object __weakref__

    cdef start(self, bint is_final)
    cdef stop(self, bint is_sent)
