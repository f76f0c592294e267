"""Requests that a graph's kernels make on the framework's threads.

A kernel fills in a `Call`, adds its inputs, and calls `accept`. If that succeeds, the kernel sets the outputs
and calls `launch`; otherwise it calls `finish`. XLA's kernels must return with the result, so they call
`run_for_xla` in place of `launch`, and then `finish`. The GIL is taken only to make an error message or to
report a long wait, so a graph's collectives go on while Python is busy.
"""

from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from engine.backends._interface cimport JOIN, REDUCESCATTER, Kind
from engine.backends._sync cimport add, load, wall_ns
from engine.backends._views cimport set_contiguous
from engine.core.calls._graph_checks cimport check, claim_name, encode, release_name
from engine.core.calls._graph_errors cimport attempt, error_of, fail, has_failed, label_of, why_no_member
from engine.core.calls._graph_request cimport INTERRUPTED, Described, is_member
from engine.core.calls._graph_streams cimport copy_results, mark_inputs, order_results, put_on_gpu
from engine.core.calls._handles cimport Port
from engine.core.calls._request cimport Request, Tensor
from engine.core.calls._set_registry cimport SetEntry, borrow, give_back, next_id
from engine.core.calls._stream_order cimport free_on_gpu
from engine.core.execution._communicator_table cimport crash
from engine.core.execution._kernels cimport itemsize_of
from engine.core.execution._progress cimport is_over
from engine.core.negotiation._signature cimport scattered_rows, set_sequence_key
from engine.core.tensors._memory cimport deallocate, prefer_huge_pages


cdef extern from "Python.h" nogil:
    void* PyGILState_GetThisThreadState()


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void*) except -1, void* argument)


ctypedef long long longlong


cdef vector[Call*] abandoned  # after Ctrl-C; the GIL guards it
cdef list interruptions = []


cdef void add_input(Call* call, DType dtype, const int64_t* shape, int ndim, char* data) noexcept nogil:
    """Add a contiguous tensor, whose memory must stay valid until the call is disposed of."""
    cdef int64_t bytes = itemsize_of(dtype)
    cdef size_t index = call.described.size()
    cdef int i
    call.described.push_back(Described(dtype, ndim, call.dimensions.size()))
    for i in range(ndim):
        call.dimensions.push_back(shape[i])
        bytes *= shape[i]
    call.request.tensors.resize(index + 1)
    set_contiguous(&call.request.tensors[index].input, data, bytes, itemsize_of(dtype))


cdef bint accept(Call* call) noexcept nogil:
    """Validate the call and reserve its name. If this returns False, the call has its fault."""
    call.request.kind = <Kind>call.head.kind
    call.entry = borrow(call.process_set_id)
    if not is_member(call):
        with gil:
            fail(call, why_no_member(call))
        return False
    if not check(call) or call.device_type and not attempt(put_on_gpu, call, fail):
        return False
    encode(call)
    if call.name.empty() or claim_name(call):
        return True
    with gil:
        forget_abandoned()
        if claim_name(call):
            return True
        fail(call, ValueError(f"{label_of(call)} is already in flight; give each its own name"))
    return False


cdef int64_t output_rows(const Call* call, int64_t input_rows) noexcept nogil:
    """The rows of an accepted call's result, for a collective where they do not depend on other ranks."""
    if call.head.kind != <int>REDUCESCATTER:
        return input_rows
    return scattered_rows(input_rows, (<SetEntry>call.entry).port.rank, (<SetEntry>call.entry).port.size)


cdef void set_output(Call* call, size_t index, char* data, int64_t bytes) noexcept nogil:
    """Set where a result goes, which may be the input's own memory."""
    cdef Tensor* tensor = &call.request.tensors[index]
    set_contiguous(&tensor.output, data, bytes, tensor.input.itemsize)
    call.request.in_place = data == tensor.input.data and (index == 0 or call.request.in_place)
    if data != tensor.input.data and not call.device_type:
        prefer_huge_pages(data, bytes)


cdef void launch(Call* call, bint may_block) noexcept nogil:
    """Submit the call. `may_block` says that a Python thread waits for it anyway.

    If that is the present thread, it runs the progress loop itself and so spares a hand-over.
    """
    call.span[0] = requests_planned(call)
    if call.device_type and not attempt(mark_inputs, call, fail):
        finish(call)
        return
    if call.name.empty():
        set_sequence_key(&call.request.key, add[uint64_t](&(<SetEntry>call.entry).port.next_sequence, 1) - 1)
    if may_block and PyGILState_GetThisThreadState() != NULL:
        with gil:
            wait(call, (<SetEntry>call.entry).port)
    else:
        call.unfinished = 1
        submit(call, <SetEntry>call.entry)


cdef void run_for_xla(Call* call) noexcept nogil:
    """Submit the call, and run the progress loop until it has its result or its fault.

    On a GPU, the result is there for any later work on the call's stream.
    """
    cdef uint64_t* counter = &(<SetEntry>call.entry).port.next_in_xla[call.request.tensors[0].device_index]
    if call.device_type and not attempt(mark_inputs, call, fail):
        return
    if call.name.empty():
        set_sequence_key(&call.request.key, add[uint64_t](counter, 1) - 1)
    add[longlong](&(<SetEntry>call.entry).port.comm.submitted, 1)
    (<SetEntry>call.entry).port.progress.submit((<SetEntry>call.entry).port.comm, &call.request, True)
    attempt(wait_for_a_while, call, crash_after)
    if not is_over((<SetEntry>call.entry).port.progress, &call.request):
        with gil:
            wait_to_the_end(call, (<SetEntry>call.entry).port)
    if call.fault == INTERRUPTED:
        pass
    elif has_failed(call):
        with gil:
            fail(call, error_of(call))
    elif call.device_type:
        attempt(order_results, call, fail)


cdef bint fill_outputs(Call* call) noexcept nogil:
    """Where rows vary on a GPU, the kernel sets the outputs once the call is over, and then calls this."""
    return attempt(copy_results, call, fail)


cdef void launch_join(Call* call) noexcept nogil:
    """Join in every process set that this rank is a member of."""
    cdef int number = 0
    cdef Call* part
    call.entry = borrow(0)
    if call.entry == NULL:
        with gil:
            fail(call, why_no_member(call))
        finish(call)
        return
    call.unfinished = 1
    while next_id(number) > 0:
        number = next_id(number)
        part = new Call()
        part.whole = call
        part.entry = borrow(number)
        if is_member(part):
            add[int](&call.unfinished, 1)
            submit_join(part)
        else:
            destroy(part)
    submit_join(call)


cdef void finish(Call* call) noexcept nogil:
    if is_member(call):
        call.span[1] = requests_planned(call)
    release_name(call)  # the operation's next run may start as soon as it is concluded
    if call.conclude != NULL:
        call.conclude(call)
    destroy(call)


def raise_interruption():
    """Raise what a signal handler raised while a call waited, if one did."""
    if interruptions:
        raise interruptions.pop()


cdef inline int64_t requests_planned(const Call* call) noexcept nogil:
    return load(&(<SetEntry>call.entry).port.comm.hits) + load(&(<SetEntry>call.entry).port.comm.misses)


cdef void submit(Call* call, SetEntry entry) noexcept nogil:
    call.request.on_over = on_over
    call.request.context = call
    add[longlong](&entry.port.comm.submitted, 1)
    if not entry.port.progress.submit_watched(entry.port.comm, &call.request):
        on_over(&call.request)


cdef void submit_join(Call* call) noexcept nogil:
    call.request.kind = JOIN
    call.request.submitted_at = wall_ns()
    (<SetEntry>call.entry).port.restart_sequences()
    submit(call, <SetEntry>call.entry)


cdef void on_over(Request* request) noexcept nogil:
    cdef Call* call = <Call*>request.context
    cdef Call* whole = call if call.whole == NULL else call.whole
    if has_failed(call):
        with gil:
            fail(whole, error_of(call))
    elif call == whole and request.kind == JOIN:
        call.last_joined = (<SetEntry>call.entry).ranks[request.last_joined]
    if call != whole:
        destroy(call)
    if add[int](&whole.unfinished, -1) == 0:
        finish(whole)


cdef void wait(Call* call, Port port) noexcept:
    forget_abandoned()
    add[longlong](&port.comm.submitted, 1)
    port.progress.submit(port.comm, &call.request, True)
    try:
        port.progress.wait(port.comm, &call.request)
    except BaseException as interruption:
        interruptions[:] = [interruption]
        call.fault = INTERRUPTED
        call.message = f"{label_of(call)} was interrupted".encode(errors="replace")
        call.conclude(call)
        abandoned.push_back(call)
        return
    if has_failed(call):
        fail(call, error_of(call))
    finish(call)


cdef int wait_for_a_while(Call* call) except -1 nogil:
    return (<SetEntry>call.entry).port.progress.wait_without_gil(&call.request)


cdef int crash_after(Call* call, error) except -1:
    return crash((<SetEntry>call.entry).port.progress, error)


cdef void wait_to_the_end(Call* call, Port port) noexcept:
    """XLA frees the tensors when its kernel returns, so an interruption has to halt the engine."""
    try:
        port.progress.wait(port.comm, &call.request)
    except BaseException as interruption:
        error = InterruptedError(f"{label_of(call)} was interrupted inside an XLA program")
        port.progress.fail(error)
        fail(call, error)
        interruptions[:] = [interruption]
        call.fault = INTERRUPTED


cdef void raise_interruption_later() noexcept nogil:
    """Have Python raise the interruption as soon as it runs any code. XLA could pass on only its text."""
    with gil:
        Py_AddPendingCall(raise_in_main_thread, NULL)


cdef int raise_in_main_thread(void* unused) except -1:
    raise_interruption()
    return 0


cdef int forget_abandoned() except -1:
    cdef vector[Call*] calls
    cdef Call* call
    calls.swap(abandoned)
    for call in calls:
        if (<SetEntry>call.entry).port.progress.poll(&call.request):
            release_name(call)
            destroy(call)
        else:
            abandoned.push_back(call)
    return 0


cdef void destroy(Call* call) noexcept nogil:
    cdef size_t i
    if call.dispose != NULL:
        call.dispose(call)
    for i in range(call.request.tensors.size()):
        if call.request.tensors[i].device_index:
            free_on_gpu(&call.request.tensors[i])
        else:
            deallocate(call.request.tensors[i].allocated)
    give_back(call.entry)
    del call
