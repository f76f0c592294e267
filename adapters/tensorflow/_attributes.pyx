"""Reading an operation's attributes when TensorFlow constructs its kernel."""

from libc.stdint cimport int32_t
from libc.string cimport memset

from engine.training.adapter cimport DL_CUDA, DL_ROCM, set_op
from engine.tensorflow._api cimport StringView, api


cdef int integer(void* construction, const char* name, void* status) noexcept nogil:
    """0 if the operation has no such attribute."""
    cdef int32_t value = 0
    api.int_attribute(construction, name, &value, status)
    return 0 if api.code(status) else value


cdef bint flag(void* construction, const char* name, void* status) noexcept nogil:
    cdef unsigned char value = 0
    api.bool_attribute(construction, name, &value, status)
    return not api.code(status) and value


cdef void* create(void* construction) noexcept nogil:
    cdef Kernel* kernel = new Kernel()
    cdef void* status = api.new_status()
    cdef StringView node = api.node_name(construction)
    memset(&kernel.head, 0, sizeof(Head))
    kernel.head.kind = integer(construction, "kind", status)
    kernel.head.grouped = flag(construction, "grouped", status)
    set_op(&kernel.head, integer(construction, "reduction", status))
    kernel.head.root = integer(construction, "root_rank", status)
    kernel.head.prescale = kernel.head.postscale = 1
    kernel.process_set_id = integer(construction, "process_set_id", status)
    kernel.question = integer(construction, "question", status)
    kernel.device_type = 0
    kernel.eager = flag(construction, "eager", status)
    kernel.even = flag(construction, "even", status)
    kernel.overwrites = flag(construction, "overwrites", status)
    kernel.by_iteration = flag(construction, "by_iteration", status)
    kernel.has_span = integer(construction, "spans", status) > 0
    cdef size_t own_name = integer(construction, "own_name_length", status)
    if 0 < own_name < node.length:
        kernel.caller.assign(node.data, node.length - own_name)
    api.delete_status(status)
    return kernel


cdef void* create_for_cuda(void* construction) noexcept nogil:
    cdef Kernel* kernel = <Kernel*>create(construction)
    kernel.device_type = DL_CUDA
    return kernel


cdef void* create_for_rocm(void* construction) noexcept nogil:
    cdef Kernel* kernel = <Kernel*>create(construction)
    kernel.device_type = DL_ROCM
    return kernel


cdef void destroy(void* kernel) noexcept nogil:
    cdef Kernel* typed = <Kernel*>kernel
    del typed
