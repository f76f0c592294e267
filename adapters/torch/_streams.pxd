cdef class GradientStreams:
    cdef dict _unsent  # the GPU and stream of each gradient, by index

    cdef note(self, index, gpu)
    cdef wait_for(self, list indices)
