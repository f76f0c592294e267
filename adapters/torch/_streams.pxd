cdef class GradientStreams:
    cdef dict _unsent  # by index: the GPU, and the address and object of the stream
    cdef tuple _latest  # of those, or None

    cdef note(self, index, gpu)
    cdef wait_for(self, list indices)
