from engine.backends.network._wire cimport Group, Wire


cdef class PairGroup(Group):
    cdef Wire wire
    cdef int done
