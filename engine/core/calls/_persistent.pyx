"""Persistent requests, as MPI calls them: a name keeps its request, and the next call starts that again.

They are for named calls in place on one contiguous tensor of the CPU, which is how a training loop reduces
its gradients. A call with the same signature passes the same checks, so only its tensor's address is new.
"""

from engine.backends._interface cimport Kind
from engine.backends._views cimport View, set_strided
from engine.core.calls._handles cimport hold, recycle
from engine.core.calls._lookup cimport Name, Names
from engine.core.calls._prefetching cimport prefetch_for_call
from engine.core.negotiation._signature cimport Shape, form_of, has_head, only_shape
from engine.core.tensors._layouts cimport Layout, find_contiguous


cdef void make_persistent(Handle handle) noexcept:
    """The call must be in place, and on one tensor."""
    if handle.name is not None and not handle.request.on_gpu:
        handle.is_persistent = handle.request.tensors[0].input.axes.empty()


cdef Handle restart(Port port, Arrays arrays, const Head* head, array, str name):
    """The name's handle, ready to be launched on this array; or None if the call needs a new request."""
    cdef Name entry = (<Names>port.names[form_of(<Kind>head.kind, False)]).find(name)
    if entry is None or entry.inactive is None:
        return None
    if entry.next is not entry and entry.next is not None:
        prefetch_for_call(entry.next)
    cdef Handle handle = <Handle>entry.inactive
    entry.inactive = None
    handle.port, handle.arrays, handle.entry = port, arrays, entry
    handle.request.kind = <Kind>head.kind
    handle.request.in_place = handle.request.writes_inputs = True
    if has_head(handle.request.signature, head) and take_array(handle, array):
        return handle
    handle.is_persistent = False
    recycle(handle)
    return None


cdef inline bint take_array(Handle handle, array) except -1:
    cdef Shape shape = only_shape(handle.request.signature)
    cdef char* data = find_contiguous(handle.arrays, array, shape.dtype, shape.lengths, shape.ndim)
    if data != NULL:
        handle.request.tensors[0].input.data = data
        hold(handle, array)
    elif not describe_again(handle, array, shape):
        return False
    handle.output = array
    return True


cdef bint describe_again(Handle handle, array, Shape shape) except -1:
    """Whether an array of any type is contiguous, writable and on the CPU, and has this shape."""
    cdef View* view = &handle.request.tensors[0].input
    cdef Layout layout
    cdef int i
    try:
        handle.describe(array, True, &layout)
    except (TypeError, ValueError):
        return False  # making the new request raises it again, with the call's label
    if layout.device_type or layout.read_only or layout.dtype != shape.dtype or layout.ndim != shape.ndim:
        return False
    for i in range(shape.ndim):
        if layout.axes[i].length != shape.lengths[i]:
            return False
    set_strided(view, layout.data, view.itemsize, layout.axes, layout.ndim)
    return view.axes.empty()
