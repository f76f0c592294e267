from libc.stdint cimport int64_t, intptr_t


ctypedef intptr_t Handle


cdef struct Status:  # larger than the MPI_Status of any implementation
    int64_t[16] words


cdef struct Api:
    int (*isend)(const void*, int, Handle, int, int, Handle, Handle*) noexcept nogil
    int (*irecv)(void*, int, Handle, int, int, Handle, Handle*) noexcept nogil
    int (*iallgatherv)(
        const void*, int, Handle, void*, const int*, const int*, Handle, Handle, Handle*
    ) noexcept nogil
    int (*ibcast)(void*, int, Handle, int, Handle, Handle*) noexcept nogil
    int (*iallreduce)(const void*, void*, int, Handle, Handle, Handle, Handle*) noexcept nogil
    int (*test)(Handle*, int*, Status*) noexcept nogil
    int (*get_count)(const Status*, Handle, int*) noexcept nogil
    int (*cancel)(Handle*) noexcept nogil
    int (*wait)(Handle*, Status*) noexcept nogil
    int (*request_free)(Handle*) noexcept nogil
    Handle byte, float32, float64, sum
    const void* in_place
    int any_source


cdef enum:
    DATA_TAG, SHUTDOWN_TAG, CONTROL_TAG


cdef Api api
cdef list still_in_use  # buffers that are kept for ever, because MPI cannot cancel a collective

cdef int load(MPI) except -1
cdef Handle handle_of(thing) except? -1
cdef int fail(int code) except -1 with gil
cdef void cancel(Handle request) noexcept nogil


cdef inline int check(int code) except -1 nogil:
    """Raising is left to `fail`, because a function with a Python variable takes the GIL on every call."""
    return fail(code) if code else 0
