"""A total order for the GPU operations of all communicators, which every process follows when it launches.

NCCL's kernels wait for their peers, so ranks that launch on two communicators in different orders can
deadlock. Process sets negotiate independently, so the order comes from Skeen's algorithm for atomic
multicast. Once an operation is ready on all its ranks, each rank proposes a timestamp from its logical clock,
and the greatest proposal becomes the operation's timestamp. An operation is *next* in a process when no other
operation there has a lower timestamp, whether agreed or only proposed. This module does no I/O: the back ends
exchange the proposals.

The state is global to the process, because `init()` and torch.distributed each have an engine of their own
and must share one order.
"""

from libcpp.mutex cimport mutex
from libcpp.unordered_set cimport unordered_set

import os


cdef mutex lock  # guards all the variables below
# Never freed, since threads may outlive static objects.
cdef unordered_set[Launch*]* queue = new unordered_set[Launch*]()
cdef int64_t clock = 0
cdef int64_t committed = 0  # the latest time that has been found next; new proposals must be later
cdef int communicators = 0
cdef uint64_t process = 0


def _choose_process_number():
    global process
    process = int.from_bytes(os.urandom(8), "little")


_choose_process_number()
os.register_at_fork(after_in_child=_choose_process_number)


cdef int64_t tick() noexcept nogil:
    """Advance the clock and return it.

    A call takes this time when it is submitted, and proposes it later if that is still allowed. The launch
    order therefore tends to be the order of the program's calls.
    """
    global clock
    lock.lock()
    clock += 1
    cdef int64_t now = clock
    lock.unlock()
    return now


cdef void count_communicators(int change) noexcept nogil:
    global communicators
    lock.lock()
    communicators += change
    lock.unlock()


cdef bint propose(Launch* launch, int64_t submitted_at, bint is_first_use) noexcept nogil:
    """Queue a launch with a timestamp. Return False if the caller must try again later.

    That happens while a queued launch has told its peers that nothing can overtake it (`is_alone`). Only a
    new communicator can run into such a promise, and a new one never makes it, so two launches cannot wait
    for each other.
    """
    global clock
    cdef Launch* other
    lock.lock()
    for other in queue[0]:
        if other.is_alone:
            break
    else:
        if submitted_at <= committed:
            clock += 1
            submitted_at = clock
        launch[0] = Launch(Timestamp(submitted_at, process), True, communicators == 1 and not is_first_use)
        queue.insert(launch)
    lock.unlock()
    return launch.is_queued


cdef void agree(Launch* launch, Timestamp greatest, bint all_alone) noexcept nogil:
    """Unless all ranks have promised that nothing can overtake the launch, this rank takes that back.

    A peer may now wait for an earlier launch of a new communicator, which needs this rank's proposal.
    """
    global clock
    lock.lock()
    launch.timestamp, launch.is_alone = greatest, all_alone
    clock = max(clock, greatest.time)
    lock.unlock()


cdef bint is_next(Launch* launch) noexcept nogil:
    """Whether the launch may go ahead. Once this is true, it stays true until `dequeue`."""
    global committed
    cdef bint is_lowest = True
    cdef Launch* other
    lock.lock()
    for other in queue[0]:
        is_lowest &= not precedes(other.timestamp, launch.timestamp)
    if is_lowest:
        committed = max(committed, launch.timestamp.time)
    lock.unlock()
    return is_lowest


cdef void dequeue(Launch* launch) noexcept nogil:
    lock.lock()
    launch.is_queued = False
    queue.erase(launch)
    lock.unlock()
