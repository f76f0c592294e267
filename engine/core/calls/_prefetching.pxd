# Fetching what the next calls will probably need, since computing has emptied the caches.
#
# A loop gives its names in one order, and mostly synchronizes them in that order too. Whatever is read here
# to find an address was itself fetched during the call before.

from cpython.object cimport PyObject
from libc.string cimport memcpy

from engine.backends._sync cimport prefetch_range
from engine.backends._views cimport View
from engine.core.calls._handles cimport Addresses, Handle
from engine.core.calls._lookup cimport Name
from engine.core.calls._overlap cimport Access
from engine.core.negotiation._signature cimport Head


cdef enum:
    NATIVE_ARRAY_BYTES = 192  # PyTorch's TensorImpl fits in these
    NATIVE_OWNER_BYTES = 64
    SHAPE_BYTES = 32  # in the signature of a tensor with two dimensions


cdef inline void note_held(Handle handle) noexcept:
    """A framework's Python object usually starts with a pointer to its native one."""
    cdef PyObject* held
    cdef size_t i
    for i in range(min(handle.held.size(), <size_t>2)):
        held = handle.held[i]
        handle.last_held[i] = Addresses(held, NULL)
        if held.ob_type.tp_basicsize >= <Py_ssize_t>(sizeof(PyObject) + sizeof(void*)):
            memcpy(&handle.last_held[i].native, held + 1, sizeof(void*))


cdef inline void prefetch_for_call(Name following) noexcept:
    cdef Handle handle = <Handle>following.inactive
    prefetch_range(<void*>following.text, 1)
    if following.next is not None:
        prefetch_range(<void*>following.next.next, sizeof(Name))
        prefetch_range(<void*>following.next.inactive, sizeof(Handle))
    if handle is not None:
        prefetch_holdings(handle)
        prefetch_range(handle.last_held[0].native, NATIVE_ARRAY_BYTES)
        prefetch_range(handle.last_held[1].native, NATIVE_OWNER_BYTES)
        prefetch_range(handle.request.signature.data(), sizeof(Head) + SHAPE_BYTES)
        prefetch_range(&handle.request.tensors[0].input, sizeof(View))
        prefetch_range(&handle.request.tensors[0].has_output, 1)


cdef inline void prefetch_for_synchronize(Name following) noexcept:
    if following.next is not None:
        prefetch_range(<void*>following.next.next, sizeof(Name))
        prefetch_range(<void*>following.next.holder, sizeof(Handle))
    if following.holder is not None:
        prefetch_holdings(<Handle>following.holder)


cdef inline void prefetch_holdings(Handle handle) noexcept:
    prefetch_range(handle.held.data(), 1)
    prefetch_range(handle.accesses.data(), sizeof(Access))
    prefetch_range(handle.last_held[0].python, sizeof(PyObject) + sizeof(void*))
    prefetch_range(handle.last_held[1].python, sizeof(PyObject) + sizeof(void*))
