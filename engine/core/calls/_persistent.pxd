from engine.core.calls._handles cimport Handle, Port
from engine.core.negotiation._signature cimport Head
from engine.core.tensors._layouts cimport Arrays


cdef void make_persistent(Handle handle) noexcept
cdef Handle restart(Port port, Arrays arrays, const Head* head, array, str name)
