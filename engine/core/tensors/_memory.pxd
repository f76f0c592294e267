from libc.stdint cimport int64_t

from engine.core.tensors._dlpack cimport DLExchangeTable


cdef object as_buffer(char* data, int64_t bytes)
cdef object import_memory(DLExchangeTable* table, char* data, int code, int bits, tuple shape)
cdef char* allocate(int64_t bytes) noexcept nogil
cdef void deallocate(char* data) noexcept nogil
cdef void prefer_huge_pages(char* data, int64_t bytes) noexcept nogil
