"""The GPU streams on which gradients were computed.

A gradient is often sent from another one's hook. Autograd may have computed the two on different streams.
"""

cimport cython

from engine.torch._tensors import stream_object


@cython.final
cdef class GradientStreams:
    def __cinit__(self):
        self._unsent = {}

    cdef note(self, index, gpu):
        """Note that the current stream has just added to that gradient."""
        self._unsent[index] = gpu, stream_object(gpu)

    cdef wait_for(self, list indices):
        """Order the current streams after those that computed the gradients."""
        if self._unsent:
            for gpu, stream in {self._unsent.pop(index) for index in indices if index in self._unsent}:
                if stream is not (current := stream_object(gpu)):
                    current.wait_stream(stream)
