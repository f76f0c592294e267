"""The background thread, which drives progress while requests are outstanding and no caller waits."""

from libc.stdint cimport int64_t, uint32_t
from posix.time cimport nanosleep, timespec

from engine.backends._sync cimport doorbell_arm, doorbell_ring, doorbell_wait, load, monotonic_ns
from engine.core.execution._advancing cimport progress_once
from engine.core.execution._communicator_table cimport crash
from engine.core.execution._progress cimport Progress, drive, is_over


cdef enum:
    WATCH_NS = 20_000_000  # between checks of GPUs that are at work
    BUSY_REQUESTS = 16  # that arrive within one pause, after which the thread pauses again
    MOST_PAUSES = 3  # each twice as long as the one before


def run(Progress progress, on_started):
    """Serve until `progress.stop()`. Peers count this rank as alive for as long as this call lasts."""
    progress.fabric.mark_alive()
    try:
        on_started()
        while not load(&progress.stopping):
            try:
                with nogil:
                    serve(progress)
            except Exception as error:
                crash(progress, error)
    finally:
        progress.fabric.mark_left()


cdef inline int64_t submitted(Progress progress) noexcept nogil:
    """The count is only rough while another thread completes requests."""
    return load(&progress.completed) + load(&progress.outstanding)


cdef void gather(Progress progress) noexcept nogil:
    """Pause while requests keep arriving, since a round would only hold up the thread that makes them."""
    cdef timespec pause = timespec(0, progress.gather_ns)
    cdef int64_t before
    for _ in range(MOST_PAUSES):
        before = submitted(progress)
        nanosleep(&pause, NULL)
        if submitted(progress) < before + BUSY_REQUESTS:
            break
        pause.tv_nsec *= 2


cdef int serve(Progress progress) except -1 nogil:
    cdef int64_t idle_since = 0, watch_at = 0
    cdef uint32_t ticket
    while True:
        if not is_over(progress, NULL):
            if progress.gather_ns:
                gather(progress)
            drive(progress, NULL, progress.background_policy, &idle_since)
            doorbell_ring(progress.fabric.doorbell)  # a caller may have gone to sleep while we had the lock
            continue
        ticket = doorbell_arm(&progress.work_doorbell)
        if load(&progress.stopping):
            return 0
        if not is_over(progress, NULL):
            continue
        if load(&progress.halted) or not load(&progress.watches_gpus):
            doorbell_wait(&progress.work_doorbell, ticket, -1)
        elif monotonic_ns() < watch_at:
            doorbell_wait(&progress.work_doorbell, ticket, WATCH_NS)
        else:
            watch_at = monotonic_ns() + WATCH_NS
            progress_once(progress, True)
            doorbell_ring(progress.fabric.doorbell)
