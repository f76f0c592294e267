from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uint32_t, uint64_t


cdef extern from "<sys/epoll.h>" nogil:
    union epoll_data:
        int fd
    struct epoll_event:
        uint32_t events
        epoll_data data
    int EPOLLIN, EPOLLOUT, EPOLLONESHOT, EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD
    int epoll_create1(int flags)
    int epoll_ctl(int poller, int operation, int descriptor, epoll_event* event)
    int epoll_wait(int poller, epoll_event* events, int count, int timeout)


cdef extern from "<sys/eventfd.h>" nogil:
    int EFD_CLOEXEC, EFD_NONBLOCK
    int eventfd(unsigned int start, int flags)
    int eventfd_read(int descriptor, uint64_t* value)
    int eventfd_write(int descriptor, uint64_t value)


cdef inline int checked(int result) except -1:
    if result < 0:
        PyErr_SetFromErrno(OSError)
    return result


cdef inline int set_interest(int poller, int operation, int descriptor, int events, int tag) noexcept nogil:
    cdef epoll_event event
    event.events = events
    event.data.fd = tag
    return epoll_ctl(poller, operation, descriptor, &event)
