"""Memory for results whose size is not known until the ranks have met."""

from cpython.buffer cimport PyBuffer_FillInfo
from cpython.object cimport PyObject
from cpython.ref cimport Py_XDECREF
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc
from posix.mman cimport MADV_FREE, MADV_HUGEPAGE, madvise

from engine.backends._sync cimport exchange
from engine.core.tensors._dlpack cimport DL_CPU, DLTensor, DLVersionedTensor


cdef enum:
    ALIGNMENT = 64
    HUGE_PAGE = 2 << 20
    # malloc() reuses smaller blocks. For a larger one, the kernel would first clear new pages.
    SMALLEST_SPARE = 32 << 20
    LARGEST_SPARE = 256 << 20


# This lies just before the data. Aligning a block here is several times faster than posix_memalign().
cdef struct BlockHeader:
    void* block
    int64_t bytes


cdef char* spare = NULL  # the last large block to be given back


cdef inline BlockHeader* header_of(char* data) noexcept nogil:
    return <BlockHeader*>data - 1


cdef char* allocate(int64_t bytes) noexcept nogil:
    """NULL if there is no memory. `deallocate` releases it."""
    cdef char* data = exchange(&spare, <char*>NULL) if bytes >= SMALLEST_SPARE else NULL
    if data != NULL:
        if bytes <= header_of(data).bytes <= bytes + bytes // 4:
            return data
        free(header_of(data).block)
    cdef char* block = <char*>malloc(<size_t>bytes + sizeof(BlockHeader) + ALIGNMENT) if bytes >= 0 else NULL
    if block == NULL:
        return NULL
    data = block + sizeof(BlockHeader)
    data += -<uintptr_t>data % ALIGNMENT
    header_of(data)[0] = BlockHeader(block, bytes)
    prefer_huge_pages(data, bytes)
    return data


cdef void deallocate(char* data) noexcept nogil:
    """The kernel may take a spare block's pages whenever it needs them."""
    if data != NULL and SMALLEST_SPARE <= header_of(data).bytes <= LARGEST_SPARE:
        advise(data, header_of(data).bytes, MADV_FREE)
        data = exchange(&spare, data)
    if data != NULL:
        free(header_of(data).block)


cdef void advise(char* data, int64_t bytes, int advice) noexcept nogil:
    cdef int64_t skipped = -<uintptr_t>data % HUGE_PAGE
    madvise(data + skipped, (bytes - skipped) // HUGE_PAGE * HUGE_PAGE, advice)


cdef void prefer_huge_pages(char* data, int64_t bytes) noexcept nogil:
    """Faulting in a large, fresh output page by page takes longer than the collective that fills it."""
    if bytes >= 2 * HUGE_PAGE:
        advise(data, bytes, MADV_HUGEPAGE)


cdef class Memory:
    """Owns an allocation, and lends it to an array through the buffer protocol."""

    cdef char* data
    cdef int64_t bytes

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        PyBuffer_FillInfo(buffer, self, self.data, self.bytes, False, flags)

    def __dealloc__(self):
        deallocate(self.data)


cdef object as_buffer(char* data, int64_t bytes):
    cdef Memory memory = Memory.__new__(Memory)
    memory.data, memory.bytes = data, bytes
    return memory


cdef void free_imported(void* tensor) noexcept nogil:
    deallocate(<char*>(<DLVersionedTensor*>tensor).context)
    free(tensor)


cdef object import_memory(DLExchangeTable* table, char* data, int code, int bits, tuple shape):
    """A contiguous array of the table's framework, which takes the allocation over."""
    cdef int ndim = len(shape), i
    cdef DLVersionedTensor* tensor = <DLVersionedTensor*>malloc(sizeof(DLVersionedTensor) + 16 * ndim)
    if tensor == NULL:
        deallocate(data)
        raise MemoryError
    cdef int64_t* lengths = <int64_t*>(tensor + 1)
    cdef int64_t* strides = lengths + ndim
    cdef PyObject* made = NULL
    for i in range(ndim - 1, -1, -1):
        lengths[i] = shape[i]
        strides[i] = 1 if i == ndim - 1 else strides[i + 1] * lengths[i + 1]
    tensor[0] = DLVersionedTensor(
        1, 0, data, free_imported, 0,
        DLTensor(data, DL_CPU, 0, ndim, code, bits, 1, lengths, strides, 0),
    )
    table.import_managed(tensor, &made)
    array = <object>made
    Py_XDECREF(made)
    return array
