cdef class Transfer:
    cpdef wait(self)
    cpdef deliver(self, list forms)


cdef class Gradients:
    cdef int form(self, index) except -1
    cdef Transfer send(self, str name, list indices, list forms)
    cdef Transfer send_zeros(self, str name, list indices, list forms)
    cdef dict remainder_forms(self)
    cdef Transfer send_remainder(self, str name, list indices, list forms)


ctypedef Transfer (*Send)(Gradients gradients, str name, list indices, list forms)


cdef class GradientTracker:
    cdef readonly object namespace
    cdef readonly object passes  # in a window
    cdef public bint counts_passes  # if not, passes only add up and nothing is sent
    cdef Py_ssize_t expected  # how many parameters can get a gradient
    cdef object _process_set
    cdef object _last_outcome  # or None

    # These have an entry for each parameter.
    cdef list _keys
    cdef list _bytes
    cdef list _units
    cdef list _names  # of its unit's request

    cdef set _repeated  # the gradients that one pass has ever added to twice

    # The rest is for the open window.
    cdef dict _passes_made
    cdef set _in_pass  # the gradients that the pass under way has added to
    cdef set _ready  # the gradients that have had all their passes
    cdef list _queue  # the ready gradients that wait for their bucket to fill
    cdef long long _queued_bytes
    cdef list _deferred  # the ready gradients that wait for the end of the pass
    cdef dict _arrived  # how many of each group's gradients are due, by its first index
    cdef dict _transfers  # by a unit's first index
    cdef list _remainders  # their transfers
    cdef dict _forms  # the form that each sent gradient had when it was sent
    cdef object _used  # the used-parameter map once its allreduce has started, or None
    cdef list _declared  # the forms that this rank put in the map

    cdef bint is_ready(self, index) except -1
    cdef bint takes_remainder(self, index) except -1
    cdef bint record_pass(self, index, bint can_overlap) except -1
    cdef Transfer _start(self, Send send, Gradients gradients, str name, list unit, list forms)
    cdef send_queued(self, Gradients gradients)
