"""Ordering a request's GPU work between the framework's streams and the back end's stream.

The back end's stream waits for the work that the caller's stream had at the time of the call. The caller's
stream waits for the back end's when the result is taken. The host waits for neither, unless the caller's
stream is unknown. If that stream is capturing a graph, the same two waits make the operation a branch of the
graph.
"""

from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libcpp.deque cimport deque
from posix.unistd cimport usleep

from engine.backends._gpu cimport Gpu, GpuBackend, GpuEvent, shared
from engine.backends._launch_order cimport tick
from engine.backends._sync cimport exchange, load, store
from engine.core.execution._gpus cimport open_gpu
from engine.core.execution._kernels cimport itemsize_of
from engine.core.negotiation._signature cimport TO_SEND, Head
from engine.core.tensors._layouts cimport NO_STREAM, UNKNOWN_STREAM

from engine._errors import warn
from engine.core.calls._error_messages import OUTSIDE_CAPTURE


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void*) noexcept, void* argument) nogil


# Keeps a request's tensors alive until the GPU has passed the event.
cdef struct Retained:
    PyObject* owner
    PyObject* gpu
    GpuEvent* event


cdef deque[Retained] retained
cdef int release_is_pending = False
cdef bint has_warned = False


cdef int check_aligned(const Layout* layout) except -1:
    cdef uintptr_t addresses = <uintptr_t>layout.data
    cdef int axis
    for axis in range(layout.ndim):
        if layout.axes[axis].length > 1:
            addresses |= <uintptr_t>layout.axes[axis].stride
    if addresses % min(itemsize_of(layout.dtype), 8):
        raise ValueError("the tensor's elements are not aligned in the GPU's memory; copy it first")
    return 0


cdef int put_on_gpu(
    Request* request, Tensor* tensor, Gpus gpus, const Layout* layout, object stream
) except -1:
    check_aligned(layout)
    cdef Gpu gpu = open_gpu(layout.device_type, layout.device_number)
    tensor.stream = stream
    tensor.capture = gpu.capture_of(<void*>max(tensor.stream, 0))
    tensor.device_index = gpus.index_of(gpu)
    tensor.gpu = <void*>gpu
    tensor.gpu_number = layout.device_number
    request.on_gpu = True
    request.awaited |= tensor.stream < 0
    return 0


cdef int mark_inputs(Request* request, Gpus gpus) except -1:
    """Record an event on each caller's stream.

    Call this after the outputs have been allocated, because earlier work may still use their memory.
    """
    cdef Head* head = <Head*>request.signature.data()
    cdef Tensor* last = NULL
    cdef Tensor* tensor
    cdef size_t i
    release_finished(NULL)
    request.tick = tick()
    head.captured = request.tensors[0].capture != 0
    for i in range(request.tensors.size()):
        tensor = &request.tensors[i]
        if tensor.capture != request.tensors[0].capture:
            raise ValueError("only some of the tensors are on a stream that is capturing a graph")
        if not tensor.device_index or tensor.stream == NO_STREAM:
            continue
        if last != NULL and last.gpu == tensor.gpu and last.stream == tensor.stream:
            tensor.ready = shared(last.ready)
        else:
            tensor.ready = (<Gpu>tensor.gpu).record_event(
                NULL if tensor.stream == UNKNOWN_STREAM else <void*>tensor.stream, tensor.capture
            )
        last = tensor
        # The engine cannot see a replay, so it might launch this before one on some ranks and after it on
        # others. A message must not wait, since the other rank may be about to send too.
        if load(&(<Gpu>tensor.gpu).graphs) and not head.captured and head.purpose != TO_SEND:
            request.launches_at_call = True
    return warn_if_staged(request, gpus)


cdef int order_results(Request* request, Gpus gpus, Arrays arrays, list used) except -1:
    """Make the caller's stream wait for the results.

    Returns whether the framework's allocator may now take the `used` arrays back at any time.
    """
    cdef bint is_on_same_stream = not request.awaited
    cdef GpuEvent* last = NULL
    cdef int64_t stream = 0
    cdef int gpu = -1
    cdef Tensor* tensor
    cdef size_t i
    for i in range(0 if request.awaited else request.tensors.size()):
        tensor = &request.tensors[i]
        if tensor.done == NULL:
            continue
        if tensor.gpu_number != gpu:
            is_on_same_stream &= gpu < 0
            gpu = tensor.gpu_number
            stream = arrays.stream(None, gpu)
        is_on_same_stream &= stream == tensor.stream
        if tensor.done != last and not load(&tensor.done.passed):
            wait_on(<Gpu>tensor.gpu, <void*>stream, tensor.done)
            last = tensor.done
    warn_if_staged(request, gpus)
    return last != NULL and is_on_same_stream and bool(arrays.can_release(used, gpu))


cdef int wait_on(Gpu gpu, void* stream, GpuEvent* event) except -1:
    """Fused requests share an event, for which the default stream waits only once.

    Any other address may belong to a new stream by the next call.
    """
    if stream == NULL and event.holds_default_stream:
        return 0
    cdef uint64_t capture = gpu.capture_of(stream)
    if capture == event.capture:
        gpu.order_after(stream, event)
        event.holds_default_stream |= stream == NULL
        return 0
    if event.capture:
        raise ValueError(OUTSIDE_CAPTURE)
    with nogil:  # a graph cannot depend on work outside it, so that must be over
        while not gpu.has_passed(event):
            usleep(100)
    return 0


cdef int take_received(Tensor* tensor, Arrays arrays, object array) except -1:
    """Fill the framework's new array from the memory that the back end allocated."""
    cdef Layout layout
    cdef char* memory = tensor.allocated
    owner = arrays.describe(array, True, &layout)  # no-cython-lint
    cdef int64_t stream = arrays.stream(array, tensor.gpu_number)
    if (<Gpu>tensor.gpu).capture_of(<void*>max(stream, 0)) != tensor.capture:
        raise ValueError("a result from before a graph capture cannot be made in it; synchronize it first")
    tensor.allocated = NULL
    with nogil:
        (<Gpu>tensor.gpu).copy_result(
            memory, layout.data, tensor.output.bytes, <void*>max(stream, 0), stream < 0
        )
    return 0


cdef int has_gpu_finished(Request* request) except -1:
    """Whether the GPU has run a request that the engine has completed. It never has if captured."""
    cdef Tensor* tensor
    cdef size_t i
    for i in range(request.tensors.size()):
        tensor = &request.tensors[i]
        if tensor.done != NULL and not load(&tensor.done.passed):
            if tensor.done.capture or not (<Gpu>tensor.gpu).has_passed(tensor.done):
                return False
            store[int](&tensor.done.passed, True)
    return True


cdef int warn_if_staged(Request* request, Gpus gpus) except -1:
    global has_warned
    cdef int device_index = request.tensors.back().device_index or 1
    if not has_warned and (<GpuBackend>gpus.backends[device_index]).has_warning:
        has_warned = True
        warn(
            "GPU tensors are staged through host memory, which is slow: "
            + (<GpuBackend>gpus.backends[device_index]).explain()
        )
    return 0


cdef int retain(object owner, Request* request, Gpus gpus) except -1:
    """Keep `owner` alive until the GPU has finished with the request's tensors."""
    cdef Tensor* tensor
    cdef GpuEvent* event
    cdef size_t i
    for i in range(request.tensors.size()):
        tensor = &request.tensors[i]
        event = tensor.done
        if tensor.device_index and not request.done:  # the engine has halted, perhaps in the middle of it
            event = (<GpuBackend>gpus.backends[tensor.device_index]).latest()
        if event != NULL and not event.capture and not load(&event.passed):
            if (
                retained.empty() or retained.back().owner != <PyObject*>owner
                or retained.back().event != event
            ):
                retained.push_back(Retained(<PyObject*>owner, <PyObject*>tensor.gpu, shared(event)))
                Py_INCREF(owner)
    return 0


cdef void free_on_gpu(Tensor* tensor) noexcept nogil:
    (<Gpu>tensor.gpu).release_event(tensor.ready)
    (<Gpu>tensor.gpu).release_event(tensor.done)
    if tensor.allocated != NULL:
        (<Gpu>tensor.gpu).free(tensor.allocated)


cdef int release_finished(void* whole) noexcept:
    """Release retained tensors: the oldest finished ones or, unless `whole` is NULL, all finished ones.

    Freeing a tensor may call into the engine, so the queue can change meanwhile.
    """
    cdef Retained first
    cdef size_t left = retained.size()
    if whole != NULL:
        store[int](&release_is_pending, False)
    while left and not retained.empty() and (whole != NULL or load(&retained.front().event.passed)):
        left -= 1
        first = retained.front()
        retained.pop_front()
        if load(&first.event.passed):
            (<Gpu>first.gpu).release_event(first.event)
            Py_XDECREF(first.owner)
        else:
            retained.push_back(first)
    return 0


cdef void release_soon() noexcept nogil:
    """Have Python's main thread release them, so that memory comes back without a further call."""
    if not exchange[int](&release_is_pending, True) and Py_AddPendingCall(release_finished, &retained):
        store[int](&release_is_pending, False)
