"""Handles, which own a request from its submission until it gives a result or an error."""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_REFCNT, Py_XDECREF
from libc.stdint cimport int64_t

from engine.backends._gpu cimport NO_FAULT
from engine.backends._interface cimport ALLTOALL, BARRIER, BROADCAST, JOIN
from engine.backends._reduction cimport DType
from engine.backends._sync cimport add, replace, store
from engine.core.calls._lookup cimport MAX_IN_FLIGHT, Names, Numbers
from engine.core.calls._overlap cimport add_accesses, find_conflicts, may_conflict, remove_accesses
from engine.core.calls._prefetching cimport note_held, prefetch_for_synchronize
from engine.core.calls._request cimport Refusal, Submission, Tensor, clear_request, clear_state
from engine.core.calls._stream_order cimport (
    free_on_gpu, has_gpu_finished, order_results, retain, take_received,
)
from engine.core.execution._progress cimport hand_over
from engine.core.negotiation._signature cimport (
    COUNTER_BIT, NAMED_FORMS, TO_GATHER, TO_SCATTER, TO_SEND, Head, fields_of, form_of, head_of, is_unnamed,
    name_in, rows_vary, sequence_of, set_sequence_key,
)
from engine.core.tensors._layouts cimport is_plain
from engine.core.tensors._memory cimport deallocate
from engine.core.tensors._methods cimport call_method

from engine.core.calls._error_messages import (
    capture_error, joined_error, label, lone_capture_error, mismatch_error,
)


cdef enum:
    MOST_SPARES = 16384
    LARGEST_SPARE = 256  # bytes of a key


cdef Numbers handles = Numbers()  # asynchronous requests that nobody has synchronized
cdef list abandoned = []  # blocking requests whose caller was interrupted; the engine still needs them
cdef vector[PyObject*] spares  # emptied handles, whose containers save later calls their allocations
cdef uint64_t completions_seen = 0  # by the program
cdef object check_running = None


@cython.final
cdef class Port:
    """The entry through which calls on one process set reach its communicator."""

    def __cinit__(self, Progress progress, Communicator comm, list ranks, find_call_site=None):
        self.find_call_site = find_call_site
        self.progress = progress
        self.comm = comm
        self.ranks = ranks
        self.members = ranks
        self.rank = comm.backend.rank
        self.size = comm.backend.size
        self.names = [Names() for _ in range(NAMED_FORMS)]
        self.restart_sequences()

    cdef void restart_sequences(self) noexcept nogil:
        """A join does this, because the ranks' counts differ by then."""
        cdef uint64_t device_index
        store[uint64_t](&self.next_sequence, 0)
        for device_index in range(DEVICE_INDICES):
            store[uint64_t](&self.next_in_xla[device_index], (device_index + 1) << COUNTER_BIT)


@cython.final
@cython.no_gc
cdef class Handle:
    """Owns a request, and its tensors. It must outlive the engine's use of them."""

    def __dealloc__(self):
        release_tensors(self)

    cdef int describe(self, object array, bint is_written, Layout* layout) except -1:
        """Find the memory of an array that the request uses, and hold it."""
        hold(self, self.arrays.describe(array, is_written, layout))
        if layout.device_type:
            if self.on_gpu is None:
                self.on_gpu = []
            self.on_gpu.append(array)
        return 0

    cdef int hold_memory(self) except -1:
        """Keep the arrays' present memory alive. Call this before the program can run and replace it."""
        cdef size_t i
        cdef Arrays arrays = self.arrays
        if arrays is not None and arrays.owner is not None:
            for i in range(self.held.size()):
                array = <object>self.held[i]
                if is_plain(arrays, array):
                    hold(self, call_method(arrays.owner, arrays.owner_in_c, array))
        return 0

    cdef Handle find_predecessor(self):
        """A request in flight that must be over before this one may use the same memory, or None.

        Raises where the order of the two is no remedy.
        """
        cdef Handle earlier, predecessor = None
        for earlier, both_write in find_conflicts(&self.request) or ():
            if must_follow(self, earlier, both_write):
                predecessor = earlier
        return predecessor

    cdef Handle enroll(self):
        """Fix the request's position in the program's order, by its name or by a sequence number.

        A request with an `on_over` callback may queue behind another such request of the same name. That
        earlier request is returned.
        """
        cdef Handle holder = None
        cdef Name entry = self.entry
        if self.port.find_call_site is not None:
            self.call_site = self.port.find_call_site()
            if self.call_site is not None:
                self.request.call_site = self.call_site
        if self.name is not None:
            if entry is None or entry.is_swept:
                entry = (<Names>self.port.names[form_of(self.request.kind, self.grouped)]).entry(self.name)
            holder = <Handle>entry.holder
            if holder is not None and (self.request.on_over == NULL or holder.request.on_over == NULL):
                if not is_over(holder):
                    raise ValueError(
                        f"{label_of(self)} is already in flight; synchronize it first, or use another name"
                    )
                holder = None
            entry.holder, self.entry = self, entry
            self.request.slot, self.request.serial = entry.slot, entry.serial
        elif self.request.kind == JOIN:
            self.port.restart_sequences()
        else:
            set_sequence_key(&self.request.key, add[uint64_t](&self.port.next_sequence, 1) - 1)
        add(&self.port.comm.submitted, <long long>1)  # a graph's kernels count too, without the GIL
        return holder

    cdef int release_name(self) except -1:
        if self.entry is not None and self.entry.holder is self:
            if self.request.done:
                self.entry.slot, self.entry.serial = self.request.slot, self.request.serial
            self.entry.holder = None
        return 0

    cdef object error(self):
        """What a request that is over has failed with, or None."""
        if not has_failed(&self.request):
            return None
        if not self.request.done:
            return self.port.progress.error()
        if self.request.refusal.get() != NULL:
            return refusal_error(self, self.request.refusal.get())
        if self.request.capture_fault != NO_FAULT:
            return capture_error(label_of(self), self.request.capture_fault)
        return MemoryError(f"there is no memory for the result of {label_of(self)}")

    cdef object launch(self, bint blocking):
        """Submit the request. Returns its result or, unless blocking, its number."""
        if abandoned:
            forget_abandoned()
        if not blocking:
            check_room(handles.in_use, "pass every handle to synchronize()")
        if may_conflict(&self.request):
            wait_for_predecessors(self)
        self.enroll()
        if blocking or self.request.launches_at_call:
            run(self)
            return finish(self) if blocking else handles.add(self)
        note_accesses(self)
        number = <object>handles.add(self)
        self.port.progress.submit(self.port.comm, &self.request, False)
        return number


cdef int wait_for_predecessors(Handle handle) except -1:
    cdef Handle predecessor
    while (predecessor := handle.find_predecessor()) is not None:
        handle.hold_memory()
        predecessor.port.progress.wait(predecessor.port.comm, &predecessor.request)
    return 0


cdef int run(Handle handle) except -1:
    """Submit the request, and wait until it is over."""
    handle.port.progress.submit(handle.port.comm, &handle.request, True)
    try:
        if not handle.port.progress.wait_briefly(&handle.request):
            note_accesses(handle)
            handle.hold_memory()
            handle.port.progress.wait(handle.port.comm, &handle.request)
    except BaseException:
        abandoned.append(handle)
        hand_over(handle.port.progress)
        raise
    return 0


cdef void release_tensors(Handle handle) noexcept:
    cdef size_t i
    if not handle.accesses.empty():
        remove_accesses(&handle.accesses)
    for i in range(handle.request.tensors.size()):
        if handle.request.tensors[i].device_index:
            free_on_gpu(&handle.request.tensors[i])
        elif handle.request.tensors[i].allocated != NULL:
            deallocate(handle.request.tensors[i].allocated)
    handle.request.tensors.clear()
    release_held(handle)


cdef inline void release_held(Handle handle) noexcept:
    cdef size_t i
    for i in range(handle.held.size()):
        Py_XDECREF(handle.held[i])
    handle.held.clear()


cdef Handle new_handle():
    if spares.empty():
        return Handle.__new__(Handle)
    cdef Handle handle = <Handle>spares.back()
    spares.pop_back()
    Py_DECREF(handle)
    return handle


cdef int recycle(Handle handle) except -1:
    """Keep the handle for a later call, if the caller has the only reference to it."""
    cdef bint is_small = not handle.grouped and handle.request.key.size() < LARGEST_SPARE
    if Py_REFCNT(handle) != 1 or not is_small:
        return 0
    if handle.is_persistent and handle.request.serial:  # the cache has the name, so it has been repeated
        return deactivate(handle)
    if spares.size() >= MOST_SPARES:
        return 0
    release_tensors(handle)
    clear_request(&handle.request)
    handle.is_persistent = False
    handle.port = handle.arrays = handle.name = handle.call_site = None
    handle.entry = handle.output = handle.on_gpu = None
    spares.push_back(<PyObject*>handle)
    Py_INCREF(handle)
    return 0


cdef inline int deactivate(Handle handle) except -1:
    """Leave a persistent request that has succeeded with its name, holding nothing of the program's."""
    cdef Name entry = handle.entry
    note_held(handle)
    release_held(handle)
    clear_state(&handle.request)
    handle.port = handle.arrays = handle.call_site = handle.entry = handle.output = None
    entry.inactive = handle
    return 0


cdef inline bint has_failed(const Request* request) noexcept:
    """Of a request that is over."""
    cdef bint is_at_fault = request.capture_fault != NO_FAULT or request.out_of_memory
    return not request.done or request.refusal.get() != NULL or is_at_fault


cdef inline bint is_over(Handle handle) except -1:
    return handle.port.progress.poll(&handle.request)


cdef bint is_seen_over(Handle handle) except -1:
    global completions_seen
    cdef bint answer = is_over(handle)
    completions_seen += answer
    return answer


cdef int note_accesses(Handle handle) except -1:
    handle.completions_before = completions_seen
    return add_accesses(&handle.request, <PyObject*>handle, &handle.accesses)


cdef bint must_follow(Handle later, Handle earlier, bint both_write) except -1:
    """Whether the later request must wait for the earlier one, which uses the same memory."""
    cdef const Head* head = head_of(later.request.signature)
    cdef const Head* earlier_head = head_of(earlier.request.signature)
    cdef bint is_refused = both_write and not later.arrays.orders_writes()
    # If the program cannot know that it is over, the outcome must not depend on which rank was quickest.
    cdef bint may_be_known = earlier.completions_before != completions_seen or earlier.port.progress.halted
    if (may_be_known or not is_refused) and is_over(earlier):
        if not (earlier.request.on_gpu and earlier.request.done) or has_gpu_work_ended(earlier):
            remove_accesses(&earlier.accesses)
            return False
        if earlier.port is later.port:  # the process set's stream keeps them in order
            return False
        is_refused = True
    if head.purpose == earlier_head.purpose == TO_SEND:
        is_refused |= not both_write  # if both ends waited for their sends, neither would receive
    elif both_write and head.kind == earlier_head.kind == <int>BROADCAST:
        if head.root == earlier_head.root and head.purpose == earlier_head.purpose:
            return False  # they write the same values, as for a model's tied weights
    if is_refused:
        raise ValueError(
            f"{label_of(later)} and {label_of(earlier)}, which is in flight, have tensors that share memory; "
            "wait for that one first, or use a copy"
        )
    return True


cdef bint has_gpu_work_ended(Handle handle) except -1:
    return not handle.request.launches_at_call and has_gpu_finished(&handle.request)


cdef str label_of(Handle handle):
    cdef const Head* head = head_of(handle.request.signature)
    return label(<int>handle.request.kind, handle.grouped, handle.name, 0 if head == NULL else head.purpose)


cdef int check_room(Py_ssize_t in_flight, str advice) except -1:
    if in_flight >= MAX_IN_FLIGHT:
        raise ValueError(f"{in_flight:,} requests are in flight, which is the limit; {advice}")
    return 0


cdef int forget_abandoned() except -1:
    cdef Handle handle
    over = [handle for handle in abandoned if is_over(handle)]
    abandoned[:] = [handle for handle in abandoned if handle not in over]
    for handle in over:
        if handle.request.on_gpu:
            retain(handle, &handle.request, handle.port.comm.gpus)
        handle.release_name()
        remove_accesses(&handle.accesses)
    return 0


cdef object refusal_error(Handle handle, Refusal* refusal):
    cdef Submission submission
    ranks = handle.port.ranks
    if not refusal.joined.empty():
        return joined_error(label_of(handle), [ranks[rank] for rank in refusal.joined])
    submissions = []
    for submission in refusal.submissions:
        fields = fields_of(submission.signature.get())
        site = submission.call_site.get()[0].decode(errors="replace") if submission.call_site else ""
        submissions.append((ranks[submission.rank], fields | {"call_site": site}))
    if refusal.elsewhere.empty():
        return mismatch_error(label_of(handle), submissions)
    cdef size_t i
    waits = [
        (
            ranks[refusal.elsewhere[i].rank], name_in(refusal.elsewhere_keys[i]),
            fields_of(refusal.elsewhere[i].signature.get()),
        )
        for i in range(refusal.elsewhere.size())
    ]
    cdef uint64_t sequence
    if is_unnamed(handle.request.key):  # the other ranks have not used this sequence number
        sequence = sequence_of(handle.request.key)
        replace[uint64_t](&handle.port.next_sequence, sequence + 1, sequence)
    return lone_capture_error(label_of(handle), [rank for rank, _ in submissions], waits)


cdef object received(Handle handle, size_t index):
    """Make an array of the memory that the engine allocated. If the caller gave one, return the row counts.
    """
    cdef Tensor* tensor = &handle.request.tensors[index]
    cdef char* memory = tensor.allocated
    cdef int64_t rows = 0, each
    cdef const Head* head = head_of(handle.request.signature)
    if tensor.has_output:
        return tensor.rows
    if head.purpose == TO_GATHER and handle.port.ranks[handle.port.rank] != head.root:
        return None
    like, dtype, trailing = <tuple>(handle.output[index] if handle.grouped else handle.output)
    for each in tensor.rows:
        rows += each
    shape = (rows,) + <tuple>trailing
    if tensor.output.bytes and not tensor.device_index:
        tensor.allocated = NULL
        array = handle.arrays.take(memory, tensor.output.bytes, like, <DType><int>dtype, shape)
    else:
        array = handle.arrays.make(like, <DType><int>dtype, shape)
        if tensor.device_index:
            take_received(tensor, handle.arrays, array)
    if handle.request.kind == ALLTOALL and head.purpose not in (TO_GATHER, TO_SCATTER):
        return array, None if handle.without_splits else handle.arrays.splits(tensor.rows)
    return array


cdef inline object finish(Handle handle):
    global completions_seen
    completions_seen += 1
    handle.release_name()
    if not handle.accesses.empty():
        remove_accesses(&handle.accesses)
    return finish_on_gpu(handle) if handle.request.on_gpu else result_of(handle)


cdef object finish_on_gpu(Handle handle):
    cdef bint is_released = False
    cdef size_t i
    try:
        if handle.request.done:
            is_released = order_results(&handle.request, handle.port.comm.gpus, handle.arrays, handle.on_gpu)
        return result_of(handle)
    finally:
        for i in range(handle.request.tensors.size()):
            is_released &= handle.request.tensors[i].allocated == NULL
        if not is_released:
            retain(handle, &handle.request, handle.port.comm.gpus)


cdef inline object result_of(Handle handle):
    cdef Request* request = &handle.request
    if has_failed(request):
        raise handle.error()
    if request.kind == JOIN:
        return handle.port.ranks[request.last_joined]
    if request.kind == BARRIER:
        return None
    if not rows_vary(request.kind):
        return handle.output
    if handle.grouped:
        return [received(handle, index) for index in range(request.tensors.size())]
    return received(handle, 0)


cdef int64_t checked_number(handle) except? -1:
    cdef int overflow
    if not isinstance(handle, int):
        raise TypeError(f"expected the handle that an _async call returned, not {type(handle).__name__}")
    return PyLong_AsLongLongAndOverflow(handle, &overflow)  # then -1, which no handle has


def on_unknown_handle(check):
    """Set the function that is called for an unknown handle. It raises if no engine is running."""
    global check_running
    check_running = check


def poll(number):
    """Whether the request is over; None for a number that is not in use."""
    cdef Handle handle = <Handle>handles.find(checked_number(number))
    return None if handle is None else is_seen_over(handle)


def is_finished(number):
    """Like `poll`, but a GPU must also have run the operation. No stream is made to wait."""
    cdef Handle handle = <Handle>handles.find(checked_number(number))
    if handle is None or not is_seen_over(handle):
        return None if handle is None else False
    return not (handle.request.on_gpu and handle.request.done) or bool(has_gpu_finished(&handle.request))


@cython.binding(True)
def synchronize(handle):
    """Wait for an asynchronous call, free its handle, and return its result. An unknown handle gives None."""
    cdef int64_t number = checked_number(handle)
    cdef Handle found = <Handle>handles.find(number)
    if found is not None:
        if found.entry is not None and found.entry.next is not None:
            prefetch_for_synchronize(found.entry.next)
        found.port.progress.wait(found.port.comm, &found.request)
        if handles.remove(number):  # else another thread has taken the result
            result = finish(found)
            recycle(found)
            return result
    check_running()
