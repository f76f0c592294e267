"""What a back end for GPU tensors gives the core, beyond the operations of any other.

Its operations are DONE once they are enqueued on its own stream. Fences order that stream after the
ones that produce the tensors, and before the ones that consume them.
"""


cdef class Gpu:
    """One device. It lives as long as the process, and any thread may use it."""

    cdef Fence* mark(self, void* stream) except NULL nogil:
        """A fence after all that the stream has been given, with the caller as its user."""
        with gil:
            raise NotImplementedError

    cdef int order_after(self, void* stream, Fence* fence) except -1 nogil:
        """Make the stream wait for the fence. The host does not."""
        raise NotImplementedError

    cdef void drop(self, Fence* fence) noexcept nogil:
        """The fence may be NULL."""

    cdef int is_capturing(self, void* stream) except -1 nogil:
        raise NotImplementedError

    cdef int hand_over(
        self, char* memory, char* target, int64_t bytes, void* stream, bint wait
    ) except -1 nogil:
        """On the stream, copy what a back end has allocated into a framework's array, and free it."""
        raise NotImplementedError

    cdef void free(self, char* memory) noexcept nogil:
        """For such memory that nobody has asked for. This may wait for the GPU."""


cdef class GpuBackend(Backend):
    """It has no rounds. Where its ranks must talk, they use the process set's CPU back end."""

    cdef int attach(self, Gpu gpu) except -1:
        """Name this rank's GPU. Until then it can only add zeros to the others' allreduces."""
        raise NotImplementedError

    cdef int follow(self, Fence* fence) except -1 nogil:
        """Later operations wait for the fence."""
        raise NotImplementedError

    cdef char* allocate(self, int64_t bytes) noexcept nogil:
        """For a result of the next operation. NULL if there is no memory."""
        return NULL

    cdef int is_at_work(self) noexcept nogil:
        """Whether an operation is under way, or was not yet through the GPU at the last inspection."""
        return False

    cdef int inspect(self) except -1 nogil:
        """Bring `has_failed` and the fences up to date. Returns whether any has passed since last time."""
        return False

    cdef void abort(self) noexcept nogil:
        """Begin to end all work, for the peers will never do their part."""

    cdef void drain(self, int64_t deadline_ns) noexcept nogil:
        """After an abort: wait until the GPU has let go of the tensors, or until the deadline."""

    def news(self):
        """Why the tensors are staged through the host, or why it has failed."""
        raise NotImplementedError
