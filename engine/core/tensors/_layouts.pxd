from cpython.object cimport Py_TYPE, PyObject
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libc.stdint cimport int64_t

from engine.backends._reduction cimport DType
from engine.backends._views cimport MAX_DIMENSIONS, Axis
from engine.core.tensors._dlpack cimport DLExchangeTable
from engine.core.tensors._methods cimport Function


# What `Arrays.stream` says where the host must wait for the result.
cpdef enum:
    NO_STREAM = -1  # the framework starts the request when its tensors are ready
    UNKNOWN_STREAM = -2  # the export has ordered the default stream after it


cdef struct Layout:
    char* data
    int device_type  # DLPack's, if it is a GPU's; else 0
    int device_number
    DType dtype
    bint read_only
    int ndim
    Axis[MAX_DIMENSIONS] axes


cdef class Arrays:
    cdef DLExchangeTable* table  # of the plain types
    cdef tuple plain_types
    cdef object is_negated
    cdef object owner
    cdef Function is_negated_in_c, owner_in_c
    cdef object buffer_type
    cdef object new_empty

    cdef object make(self, object like, DType dtype, tuple shape)
    cdef object take(self, char* data, int64_t bytes, object like, DType dtype, tuple shape)
    cdef object describe(self, object array, bint in_place, Layout* layout)


cdef inline bint is_plain(Arrays arrays, object array) noexcept:
    cdef Py_ssize_t i
    for i in range(PyTuple_GET_SIZE(arrays.plain_types)):
        if PyTuple_GET_ITEM(arrays.plain_types, i) == <PyObject*>Py_TYPE(array):
            return True
    return False


cdef char* find_contiguous(
    Arrays arrays, object array, DType dtype, const int64_t* lengths, int ndim
) except? NULL
cdef int set_ndim(Layout* layout, int ndim) except -1
cdef int check_writable(const Layout* layout) except -1
cdef tuple lengths_from(const Layout* layout, int first_axis)
