"""Finding an array's memory through DLPack or the buffer protocol, with no framework linked."""

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer
from cpython.exc cimport PyErr_Clear
from cpython.memoryview cimport PyMemoryView_FromObject, PyMemoryView_GET_BUFFER
from cpython.object cimport PyObject, PyObject_CallObject
from cpython.pycapsule cimport PyCapsule_CheckExact, PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdlib cimport llabs
from libc.string cimport strchr, strcmp

from engine.backends._reduction cimport (
    BFLOAT16, BOOL, COMPLEX128, COMPLEX64, FLOAT16, FLOAT32, FLOAT64, FLOAT8, INT8, LAST_FLOAT8,
)
from engine.core.execution._kernels cimport itemsize_of
from engine.core.tensors._dlpack cimport (
    DL_BFLOAT, DL_BOOL, DL_COMPLEX, DL_COPIED, DL_CPU, DL_CUDA, DL_CUDA_HOST, DL_CUDA_MANAGED, DL_FLOAT,
    DL_FLOAT8, DL_INT, DL_READ_ONLY, DL_ROCM, DL_ROCM_HOST, DL_UINT, DLTensor, DLVersionedTensor,
)
from engine.core.tensors._memory cimport as_buffer, import_memory
from engine.core.tensors._methods cimport call_method, function_of

import sys

import numpy

from engine.core.execution._kernels import DTYPES


cdef tuple dtype_names = DTYPES
cdef const char* NATIVE_ORDERS = b"@=<"
if sys.byteorder == "big":
    NATIVE_ORDERS = b"@=>!"


cdef class Arrays:
    """What the core needs to know about a family of arrays. Each adapter has a subclass.

    Arrays of exactly the `plain_types` are read through DLPack's C table, if they have one, without
    running any Python code. Complex ones, and those for which `is_negated` is true, still go through
    `export`, because DLPack does not show a sign that is changed lazily. `owner` gives what keeps such an
    array's memory alive, where the array itself may be given other memory in the meantime.
    `new_empty` takes such an array and the lengths of its axes, and stands in for `empty`.
    Those of exactly the `buffer_type` go through `export` only if their buffer will not do. A reference to
    such an array must be enough to keep its memory where it is.
    """

    def __init__(self, tuple plain_types=(), is_negated=None, owner=None, buffer_type=None, new_empty=None):
        cdef DLExchangeTable* table = NULL
        capsule = getattr(plain_types[0], "__dlpack_c_exchange_api__", None) if plain_types else None
        if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
            table = <DLExchangeTable*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
        self.table = table if table != NULL and table.major == 1 and table.describe != NULL else NULL
        self.plain_types = () if self.table == NULL else plain_types
        self.is_negated, self.is_negated_in_c = is_negated, function_of(is_negated, plain_types)
        self.owner, self.owner_in_c = owner, function_of(owner, plain_types)
        self.buffer_type = buffer_type
        self.new_empty = new_empty

    def export(self, array, in_place):
        """Something that shows the array's memory, or an error that says why nothing can.

        That is an object with the buffer protocol, a DLPack capsule, or a pair of one of those and
        the name of the dtype that it really has. DLPack's device type and number may follow those.
        """
        raise NotImplementedError

    def empty(self, like, dtype, shape):
        """A new contiguous array, for the result of a call on `like`."""
        raise NotImplementedError

    def adopt(self, memory, like, dtype, shape):
        """The same over a buffer, which is not empty, without copying it."""
        raise NotImplementedError

    def stream(self, array, gpu):
        """The address of this thread's stream on that GPU, or NO_STREAM or UNKNOWN_STREAM.

        `array` is None when the result is taken of arrays that had an address.
        """
        raise NotImplementedError

    def can_release(self, arrays, gpu):
        """Whether the allocator will reuse these arrays' memory only after what the current stream has.

        The stream has just been made to wait for their operation. If not, they are held until that is over.
        """
        return False

    def orders_writes(self):
        """Whether a call waits for one in flight that writes the same memory. If not, it is refused."""
        return False

    def splits(self, rows):
        """The rows that an alltoall received from each rank, as an array."""
        raise NotImplementedError

    cdef object describe(self, object array, bint in_place, Layout* layout):
        """Fill in `layout`, and return the object that keeps it valid."""
        cdef DLTensor tensor
        layout.read_only = False
        layout.device_type = 0
        if is_plain(self, array):
            if describe_plain(self, array, &tensor):
                read_dlpack(&tensor, layout)
                return array
        elif type(array) is self.buffer_type:
            try:
                read_unpinned(array, layout)
                return array
            except ValueError:
                pass
        return read_exported(self.export(array, in_place), layout)

    cdef object make(self, object like, DType dtype, tuple shape):
        """`empty`, with no Python code where that can be."""
        if shape and self.new_empty is not None and is_plain(self, like):
            return PyObject_CallObject(self.new_empty, (like,) + shape)
        return self.empty(like, dtype_names[<int>dtype], shape)

    cdef object take(self, char* data, int64_t bytes, object like, DType dtype, tuple shape):
        """`adopt` for memory from `allocate`, which is freed even if this fails."""
        cdef DLTensor given
        if is_plain(self, like) and self.table.import_managed != NULL:
            if self.table.describe(<PyObject*>like, &given):
                PyErr_Clear()
            elif dtype_of(given.code, given.bits) == <int>dtype:
                return import_memory(self.table, data, given.code, given.bits, shape)
        return self.adopt(as_buffer(data, bytes), like, dtype_names[<int>dtype], shape)


cdef inline bint describe_plain(Arrays arrays, object array, DLTensor* tensor) except -1:
    """Returns False if the array needs `export`."""
    if arrays.table.describe(<PyObject*>array, tensor):
        PyErr_Clear()  # `export` has better words for it
        return False
    if not is_reachable(tensor.device_type) or tensor.code == DL_COMPLEX:
        return False
    return arrays.is_negated is None or not call_method(arrays.is_negated, arrays.is_negated_in_c, array)


cdef char* find_contiguous(
    Arrays arrays, object array, DType dtype, const int64_t* lengths, int ndim
) except? NULL:
    """The address of a plain, contiguous array of the CPU that has this dtype and shape; else NULL."""
    cdef DLTensor tensor
    cdef int64_t count = 1
    cdef int i
    if not is_plain(arrays, array) or not describe_plain(arrays, array, &tensor):
        return NULL
    if tensor.device_type != DL_CPU or tensor.data == NULL or tensor.ndim != ndim:
        return NULL
    if tensor.lanes != 1 or dtype_of(tensor.code, tensor.bits) != <int>dtype:
        return NULL
    for i in range(ndim - 1, -1, -1):
        if tensor.shape[i] != lengths[i] or tensor.strides and tensor.strides[i] != count and lengths[i] != 1:
            return NULL
        count *= lengths[i]
    return tensor.data + tensor.byte_offset if count else NULL


cdef int read_unpinned(object array, Layout* layout) except -1:
    cdef Py_buffer buffer
    PyObject_GetBuffer(array, &buffer, PyBUF_RECORDS_RO)
    try:
        return read_buffer(&buffer, layout)
    finally:
        PyBuffer_Release(&buffer)


cdef object read_exported(object exported, Layout* layout):
    if PyObject_CheckBuffer(exported):
        exported = PyMemoryView_FromObject(exported)
        read_buffer(PyMemoryView_GET_BUFFER(exported), layout)
    elif PyCapsule_CheckExact(exported):
        read_capsule(exported, layout)
    else:
        array, dtype, *device = exported
        exported = read_exported(array, layout)
        layout.dtype = <DType><int>DTYPES.index(dtype)
        if device:
            layout.device_type, layout.device_number = device
    return exported


cdef int read_capsule(object capsule, Layout* layout) except -1:
    """The capsule is left unconsumed, so it frees its tensor when the last reference to it goes."""
    if not PyCapsule_IsValid(capsule, "dltensor_versioned"):
        return read_dlpack(<DLTensor*>PyCapsule_GetPointer(capsule, "dltensor"), layout)
    versioned = <DLVersionedTensor*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
    if versioned.major != 1:
        raise ValueError(f"the array uses DLPack {versioned.major}, and only version 1 is supported")
    layout.read_only = versioned.flags & (DL_READ_ONLY | DL_COPIED)
    return read_dlpack(&versioned.tensor, layout)


cdef inline int dtype_of(int code, int bits) noexcept:
    """-1 if there is none."""
    if (code == DL_INT or code == DL_UINT) and bits in (8, 16, 32, 64):
        return <int>INT8 + 2 * (0 if bits == 8 else 1 if bits == 16 else 2 if bits == 32 else 3) + code
    if code == DL_FLOAT and bits in (16, 32, 64):
        return FLOAT16 if bits == 16 else FLOAT32 if bits == 32 else FLOAT64
    if code == DL_COMPLEX and bits in (64, 128):
        return COMPLEX64 if bits == 64 else COMPLEX128
    if code == DL_BFLOAT and bits == 16:
        return BFLOAT16
    if 0 <= code - <int>DL_FLOAT8 <= <int>LAST_FLOAT8 - <int>FLOAT8 and bits == 8:
        return <int>FLOAT8 + code - <int>DL_FLOAT8
    return <int>BOOL if code == DL_BOOL and bits == 8 else -1


def too_many_dimensions(int ndim):
    return f"the tensor has {ndim} dimensions, and the limit is {<int>MAX_DIMENSIONS}"


cdef int set_ndim(Layout* layout, int ndim) except -1:
    if ndim > MAX_DIMENSIONS:
        raise ValueError(too_many_dimensions(ndim))
    layout.ndim = ndim
    return 0


cdef tuple lengths_from(const Layout* layout, int first_axis):
    cdef tuple lengths = PyTuple_New(layout.ndim - first_axis)
    cdef int i
    for i in range(first_axis, layout.ndim):
        length = <object>layout.axes[i].length
        Py_INCREF(length)
        PyTuple_SET_ITEM(lengths, i - first_axis, length)
    return lengths


cdef object unsupported(str dtype):
    return ValueError(f"the tensor's dtype ({dtype}) is not supported; use one of {', '.join(DTYPES)}")


cpdef inline bint is_gpu(int device_type) noexcept:
    return device_type in (DL_CUDA, DL_CUDA_MANAGED, DL_ROCM)


cdef inline bint is_reachable(int device_type) noexcept:
    return device_type in (DL_CPU, DL_CUDA_HOST, DL_ROCM_HOST) or is_gpu(device_type)


cdef int read_dlpack(const DLTensor* tensor, Layout* layout) except -1:
    if not is_reachable(tensor.device_type):
        raise ValueError(
            f"the tensor is on a device of DLPack type {tensor.device_type}, "
            "and only CPU, CUDA and ROCm tensors are supported"
        )
    if is_gpu(tensor.device_type):
        layout.device_type, layout.device_number = tensor.device_type, tensor.device_id
    cdef int dtype = dtype_of(tensor.code, tensor.bits), i
    if dtype < 0 or tensor.lanes != 1:
        raise unsupported(f"DLPack type code {tensor.code}, {tensor.bits * tensor.lanes} bits")
    set_ndim(layout, tensor.ndim)
    layout.dtype = <DType>dtype
    cdef int64_t itemsize = tensor.bits // 8, count = 1
    for i in range(tensor.ndim - 1, -1, -1):
        layout.axes[i] = Axis(tensor.shape[i], itemsize * (tensor.strides[i] if tensor.strides else count))
        count *= tensor.shape[i]
    if tensor.data == NULL and count:
        raise ValueError("the tensor has elements, but no memory of its own")
    layout.data = tensor.data + tensor.byte_offset if count else NULL
    return 0


cdef int read_buffer(const Py_buffer* buffer, Layout* layout) except -1:
    cdef const char* letters = buffer.format
    cdef int code = -1, dtype, i
    if letters[0] and strchr(NATIVE_ORDERS, letters[0]):
        letters += 1
    if strcmp(letters, "Zf") == 0 or strcmp(letters, "Zd") == 0:
        code = DL_COMPLEX
    elif letters[0] and not letters[1]:
        code = (
            DL_FLOAT if strchr("efd", letters[0]) else DL_INT if strchr("bhilqn", letters[0])
            else DL_UINT if strchr("BHILQNc", letters[0]) else DL_BOOL if letters[0] == b"?" else -1
        )
    dtype = dtype_of(code, 8 * buffer.itemsize)
    if dtype < 0:
        raise unsupported(f"buffer format {buffer.format.decode('ascii', 'replace')!r}")
    if buffer.suboffsets != NULL:
        raise ValueError("the buffer is indirect (it has suboffsets); copy it to an array first")
    set_ndim(layout, buffer.ndim)
    layout.data = <char*>buffer.buf
    layout.dtype = <DType>dtype
    layout.read_only = buffer.readonly
    for i in range(buffer.ndim):
        layout.axes[i] = Axis(buffer.shape[i], buffer.strides[i])
    return 0


cdef int check_writable(const Layout* layout) except -1:
    if layout.read_only:
        raise ValueError("the tensor is read-only, so the result cannot be written to it in place")
    if not is_nested(layout) and overlaps(layout):
        raise ValueError(
            "some of the tensor's elements share memory, as after expand() or broadcast_to(), "
            "so the result cannot be written to it in place"
        )
    return 0


cdef bint is_nested(const Layout* layout) noexcept:
    """Whether each axis steps over all that the axes with smaller strides span. Slices always do."""
    cdef int64_t span, stride
    cdef int i, j
    for i in range(layout.ndim):
        if layout.axes[i].length == 0:
            return True
    for i in range(layout.ndim):
        stride = llabs(layout.axes[i].stride)
        span = itemsize_of(layout.dtype)
        for j in range(layout.ndim):
            if j != i and llabs(layout.axes[j].stride) <= stride:
                span += (layout.axes[j].length - 1) * llabs(layout.axes[j].stride)
        if layout.axes[i].length > 1 and stride < span:
            return False
    return True


cdef bint overlaps(const Layout* layout) except -1:
    cdef int i
    for i in range(layout.ndim):
        if layout.axes[i].length > 1 and layout.axes[i].stride == 0:
            return True
    offsets = numpy.zeros(1, numpy.int64)
    for i in range(layout.ndim):
        steps = numpy.arange(layout.axes[i].length) * layout.axes[i].stride
        offsets = numpy.add.outer(offsets, steps).ravel()
    return (numpy.diff(numpy.sort(offsets)) < itemsize_of(layout.dtype)).any()
