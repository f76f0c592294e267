"""The life of an NCCL communicator whose calls do not block. The thread must have entered its device."""

cimport cython
from posix.unistd cimport usleep

from engine.backends._sync cimport monotonic_ns
from engine.backends.nccl._api cimport NCCL_IN_PROGRESS, SUCCESS, Config, Guard


cdef extern from "<pthread.h>" nogil:
    int pthread_create(pthread_t* thread, void* attributes, void* (*run)(void*) noexcept nogil, void* given)
    int pthread_tryjoin_np(pthread_t thread, void** result)


cdef enum:
    # An aborted kernel runs on, and may feed rubbish to the peers'. They get this long to hear of the loss.
    GRACE_US = 250 * 1000


@cython.final
cdef class Communicator:
    cdef int start(self, UniqueId* id, int rank, int size) except -1 nogil:
        cdef Config config
        return self.settle(self.nccl.start(&self.handle, size, id[0], rank, &config))

    cdef void note(self, int status) noexcept nogil:
        """Keep the first failure."""
        cdef const char* detail
        if status != SUCCESS and status != NCCL_IN_PROGRESS and not self.failed_at:
            self.failed_at = monotonic_ns()
            self.failure.append(self.nccl.error_text(status))
            detail = self.nccl.last_error(self.handle)
            if detail != NULL and detail[0]:
                self.failure.append(<const char*>": ").append(detail)

    cdef int is_busy(self) noexcept nogil:
        """Whether NCCL is still at the last call. This also notices an asynchronous error."""
        cdef int status = SUCCESS
        if self.handle != NULL and not self.aborting:
            self.note(self.nccl.state(self.handle, &status))
            self.note(status)
        return status == NCCL_IN_PROGRESS

    cdef int settle(self, int status) except -1 nogil:
        """On the fiber: wait until a call's work is on the stream. After a failure, that is for ever."""
        self.note(status)
        while (status == NCCL_IN_PROGRESS and self.is_busy()) or self.failed_at:
            self.fiber.pause()
        return 0

    cdef void abort(self, bint at_work) noexcept nogil:
        """On a thread of its own: it may wait for the kernels of another communicator, which is next."""
        if self.handle != NULL and not self.aborting:
            self.was_at_work = at_work
            self.aborting = pthread_create(&self.thread, NULL, run_abort, <void*>self) == 0
            if not self.aborting:
                run_abort(<void*>self)

    cdef int has_ended(self) noexcept nogil:
        if self.aborting and pthread_tryjoin_np(self.thread, NULL) == 0:
            self.aborting = False
        return not self.aborting and self.handle == NULL

    cdef void finish(self, int64_t deadline_ns) noexcept nogil:
        """Let the last sends reach the peers. NCCL may also want the peers to finish, which they need not."""
        if self.handle == NULL or self.aborting:
            return
        self.note(self.nccl.finalize(self.handle))
        while not self.failed_at and self.is_busy() and monotonic_ns() < deadline_ns:
            usleep(500)
        if self.failed_at or self.is_busy():
            self.abort(False)
        else:
            self.nccl.destroy(self.handle)
            self.handle = NULL


cdef void* run_abort(void* communicator) noexcept nogil:
    cdef Guard guard
    if (<Communicator>communicator).was_at_work:
        usleep(GRACE_US)
    (<Communicator>communicator).device.enter(&guard)
    (<Communicator>communicator).nccl.abort((<Communicator>communicator).handle)
    (<Communicator>communicator).handle = NULL
    return NULL
