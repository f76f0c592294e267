from libc.stdint cimport int64_t


cdef extern from * nogil:
    """
    #include <errno.h>
    static inline void clear_errno() { errno = 0; }
    """
    void clear_errno()


cdef class Socket:
    cdef readonly object socket
    cdef readonly int descriptor  # -1 if it cannot be polled

    # Each returns the bytes that it has moved, 0 if it would block, or -1 if the connection has ended.
    cdef int64_t read(self, char* data, int64_t bytes) noexcept nogil
    cdef int64_t write(self, const char* data, int64_t bytes) noexcept nogil
