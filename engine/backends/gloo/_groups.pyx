"""Gloo's collectives, run over one of our transports.

Import this module only through `_loading`, which keeps it from binding to the copy of Gloo in PyTorch.
"""

cimport cython
from libc.stdint cimport int64_t
from libcpp.memory cimport shared_ptr, unique_ptr
from libcpp.vector cimport vector

from engine.backends._reduction cimport FLOAT32, Reduction
from engine.backends.network._transport cimport Group, Transport


cdef extern from "engine/backends/gloo/transport.hpp" namespace "gloo" nogil:
    cppclass Context:
        pass

    cppclass AllgathervOptions:
        AllgathervOptions(shared_ptr[Context]) except +
        void setOutput(char*, vector[size_t]) except +

    cppclass BroadcastOptions:
        BroadcastOptions(shared_ptr[Context]) except +
        void setOutput(char*, size_t) except +
        void setRoot(int)

    cppclass Function "gloo::AllreduceOptions::Func":
        pass

    ctypedef enum Algorithm "gloo::AllreduceOptions::Algorithm":
        RING "gloo::AllreduceOptions::Algorithm::RING"
        BCUBE "gloo::AllreduceOptions::Algorithm::BCUBE"

    cppclass AllreduceOptions:
        AllreduceOptions(shared_ptr[Context]) except +
        void setOutput[T](T*, size_t) except +
        void setReduceFunction(Function) except +
        void setAlgorithm(Algorithm)

    void allgatherv(AllgathervOptions&) except +
    void broadcast(BroadcastOptions&) except +
    void allreduce(AllreduceOptions&) except +


cdef extern from "engine/backends/gloo/transport.hpp" namespace "engine" nogil:
    struct Hooks:
        void* group
        int (*send)(void*, int, const char*, int64_t, int*) except -1 nogil
        int (*receive)(void*, int, char*, int64_t, int*) except -1 nogil
        int (*wait)(void*, const int*, int) except -1 nogil

    shared_ptr[Context] make_context(Hooks, int rank, int size) except +
    Function adding_with[T](const Reduction*)


cdef enum:
    RING_FROM_BYTES = 256 << 10  # Below this size latency dominates, and BCUBE takes fewer steps.


@cython.final
cdef class GlooGroup(Group):
    cdef Transport transport
    cdef vector[int] members
    cdef shared_ptr[Context] context

    def __cinit__(self, Transport transport, list members, int rank):
        self.transport = transport
        self.members = members
        self.rank = rank
        self.size = len(members)
        self.context = make_context(Hooks(<void*>self, send, receive, wait), rank, self.size)

    cdef int allgather(self, char* data, const int64_t* counts) except -1 nogil:
        cdef unique_ptr[AllgathervOptions] options
        cdef vector[size_t] sizes
        sizes.assign(counts, counts + self.size)
        options.reset(new AllgathervOptions(self.context))
        options.get().setOutput(data, sizes)
        allgatherv(options.get()[0])
        return 0

    cdef int broadcast(self, char* data, int64_t bytes, int root) except -1 nogil:
        cdef unique_ptr[BroadcastOptions] options
        options.reset(new BroadcastOptions(self.context))
        options.get().setOutput(data, bytes)
        options.get().setRoot(root)
        broadcast(options.get()[0])
        return 0

    cdef int sum(self, char* data, int64_t bytes, const Reduction* reduction) except -1 nogil:
        cdef unique_ptr[AllreduceOptions] options
        options.reset(new AllreduceOptions(self.context))
        if reduction.dtype == FLOAT32:
            options.get().setOutput(<float*>data, bytes // sizeof(float))
            options.get().setReduceFunction(adding_with[float](reduction))
        else:
            options.get().setOutput(<double*>data, bytes // sizeof(double))
            options.get().setReduceFunction(adding_with[double](reduction))
        options.get().setAlgorithm(<Algorithm>(RING if bytes >= RING_FROM_BYTES else BCUBE))
        allreduce(options.get()[0])
        return 0


cdef int send(void* group, int peer, const char* data, int64_t bytes, int* done) except -1 nogil:
    return (<GlooGroup>group).transport.send((<GlooGroup>group).members[peer], data, bytes, done)


cdef int receive(void* group, int peer, char* data, int64_t bytes, int* done) except -1 nogil:
    return (<GlooGroup>group).transport.receive((<GlooGroup>group).members[peer], data, bytes, done)


cdef int wait(void* group, const int* done, int count) except -1 nogil:
    return (<GlooGroup>group).transport.wait(done, count)
