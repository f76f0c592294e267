"""The errors of a graph's calls, as the fault and the message that a kernel hands to its framework."""

from engine.core.calls._graph_request cimport BAD_ARGUMENT, ENGINE_FAILURE, MISMATCH, NO_MEMORY
from engine.core.calls._handles cimport Handle
from engine.core.calls._set_registry cimport SetEntry

from engine._errors import MismatchError
from engine.core.calls._error_messages import label
from engine.core.session._process_set import global_process_set, not_initialized


cdef extern from "Python.h" nogil:
    void* PyGILState_GetThisThreadState()
    int PyGILState_Ensure()
    void* PyEval_SaveThread()


ctypedef int (*UncheckedStep)(Call*) noexcept nogil


cdef bint attempt(Step step, Call* call, Rescue rescue) noexcept nogil:
    """Run a step that may raise. If it does, this passes the exception to `rescue` and returns False."""
    # An exception is kept in its thread's state. A framework's thread has none, and the one that it gets
    # for taking the GIL would be gone, with the exception, when it releases the GIL.
    if PyGILState_GetThisThreadState() == NULL:
        PyGILState_Ensure()
        PyEval_SaveThread()
    if (<UncheckedStep><void*>step)(call) >= 0:
        return True
    with gil:
        try:
            raise_pending()
        except Exception as error:
            rescue(call, error)
    return False


cdef int raise_pending() except -1:
    return -1


cdef object name_of(const Call* call):
    return call.name.decode(errors="replace") or None


cdef str label_of(const Call* call):
    return label(call.head.kind, call.head.grouped, name_of(call), call.head.purpose)


cdef object error_of(Call* call):
    cdef Handle handle = Handle()
    handle.port = (<SetEntry>call.entry).port
    handle.name = name_of(call)
    handle.grouped = call.head.grouped
    handle.request.kind = call.request.kind
    handle.request.done = call.request.done
    handle.request.refusal = call.request.refusal
    handle.request.out_of_memory = call.request.out_of_memory
    return handle.error()


cdef object why_no_member(Call* call):
    if call.entry != NULL:
        return (<SetEntry>call.entry).process_set._why_unusable()
    if global_process_set._port is None:
        return not_initialized()
    return ValueError(f"{label_of(call)}: no process set has the id {call.process_set_id}")


cdef int fail(Call* call, error) except -1:
    call.fault = (
        MISMATCH if isinstance(error, MismatchError) else NO_MEMORY if isinstance(error, MemoryError)
        else BAD_ARGUMENT if isinstance(error, (TypeError, ValueError)) else ENGINE_FAILURE
    )
    call.message = str(error).encode(errors="replace")
    return 0
