from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t
from libcpp.mutex cimport mutex
from libcpp.unordered_set cimport unordered_set
from libcpp.vector cimport vector

from engine.backends._interface cimport Fabric, PeerFailure
from engine.core.calls._request cimport Request


cdef class CommunicatorTable:
    cdef Fabric fabric
    cdef public object explain  # makes the error for a peer failure, from its kind, its rank and any detail
    cdef list comms
    cdef vector[PyObject*] borrowed_comms

    cdef int driving  # the lock on the communicators; never held while waiting
    cdef int queued  # threads that must have that lock

    cdef int64_t outstanding  # requests
    cdef int64_t completed
    cdef uint32_t work_doorbell  # the background thread sleeps here while it is not needed
    # The latest pass of the progress loop sets these three.
    cdef int in_round  # whether any communicator is in a round
    cdef int watches_gpus  # whether the background thread must check on any communicator's GPUs
    cdef int polls_gpu  # whether any communicator waits for a GPU

    cdef int halted  # once set, no request is touched again
    cdef PeerFailure failure
    cdef object reason  # of a halt that was not a peer failure

    cdef mutex listing  # held, as well as the lock on the communicators, to change `borrowed_comms`
    cdef mutex watching  # guards `watched`
    cdef unordered_set[Request*] watched  # submitted, and still owed their `on_over`

    cdef object error(self)


cdef void lock(CommunicatorTable self) noexcept
cdef void unlock(CommunicatorTable self) noexcept nogil
cdef void halt(CommunicatorTable self, bint aborting) noexcept nogil
cdef int halt_for(CommunicatorTable self, str reason, bint aborting) except -1
cdef int crash(CommunicatorTable self, error) except -1
cdef void call_back_all(CommunicatorTable self) noexcept nogil
