"""The GPU streams on which gradients were computed.

A gradient is often sent from another one's hook. Autograd may have computed the two on different streams.
"""

cimport cython

from engine.torch._tensors import current_stream, stream_object


@cython.final
cdef class GradientStreams:
    def __cinit__(self):
        self._unsent = {}

    cdef note(self, index, gpu):
        """Note that the current stream has just added to that gradient."""
        address = current_stream(gpu)
        if self._latest is None or self._latest[0] != gpu or self._latest[1] != address:
            self._latest = gpu, address, stream_object(gpu)
        self._unsent[index] = self._latest

    cdef wait_for(self, list indices):
        """Order the current streams after those that computed the gradients."""
        for index in indices:
            if index in self._unsent:
                gpu, address, stream = self._unsent.pop(index)
                if current_stream(gpu) != address:
                    stream_object(gpu).wait_stream(stream)
