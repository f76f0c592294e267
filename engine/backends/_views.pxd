from libc.stdint cimport int64_t, uint32_t
from libcpp.vector cimport vector


cdef enum:
    MAX_DIMENSIONS = 32


cdef struct Axis:
    int64_t length
    int64_t stride  # in bytes


# The memory of one tensor. Offsets into a view count bytes in row-major order, whatever the strides are.
cdef cppclass View:
    char* data  # If this is NULL, reads give zeros and writes are discarded.
    int64_t bytes
    int64_t itemsize
    vector[Axis] axes  # outermost first; empty when contiguous


cdef inline void set_contiguous(View* view, char* data, int64_t bytes, int64_t itemsize) noexcept nogil:
    view.data = data
    view.bytes = bytes
    view.itemsize = itemsize
    view.axes.clear()


cdef int set_strided(View* view, char* data, int64_t itemsize, const Axis* axes, int ndim) except -1 nogil
cdef uint32_t dense_layout(int64_t itemsize, const Axis* axes, int ndim) noexcept nogil
cdef void read_view(const View* view, int64_t offset, int64_t bytes, char* target) noexcept nogil
cdef void write_view(const View* view, int64_t offset, int64_t bytes, const char* source) noexcept nogil
