"""MPI's functions, looked up at run time in the library that mpi4py uses, so that one build suits any MPI.

A handle is an int in MPICH and a pointer in Open MPI. Either can be passed as a machine word, and either can
be returned into a word that was zeroed first.
"""

from libc.stdint cimport uintptr_t
from posix.dlfcn cimport dlopen, dlsym

import os

still_in_use = []


cdef void* find(void* library, const char* name) except NULL:
    cdef void* function = dlsym(library, name)
    if function == NULL:
        raise ValueError(f"the MPI library has no {name.decode()}; it must implement MPI 3")
    return function


cdef Handle handle_of(thing) except? -1:
    return <Handle><uintptr_t>thing.handle


cdef int load(MPI) except -1:
    cdef void* library = dlopen(os.fsencode(MPI.__file__), os.RTLD_NOW | os.RTLD_NOLOAD)
    (<void**>&api.isend)[0] = find(library, "MPI_Isend")
    (<void**>&api.irecv)[0] = find(library, "MPI_Irecv")
    (<void**>&api.iallgatherv)[0] = find(library, "MPI_Iallgatherv")
    (<void**>&api.ibcast)[0] = find(library, "MPI_Ibcast")
    (<void**>&api.iallreduce)[0] = find(library, "MPI_Iallreduce")
    (<void**>&api.test)[0] = find(library, "MPI_Test")
    (<void**>&api.get_count)[0] = find(library, "MPI_Get_count")
    (<void**>&api.cancel)[0] = find(library, "MPI_Cancel")
    (<void**>&api.wait)[0] = find(library, "MPI_Wait")
    (<void**>&api.request_free)[0] = find(library, "MPI_Request_free")
    api.byte, api.sum = handle_of(MPI.BYTE), handle_of(MPI.SUM)
    api.float32, api.float64 = handle_of(MPI.FLOAT), handle_of(MPI.DOUBLE)
    api.in_place = <void*><uintptr_t>(int(MPI.IN_PLACE) & <uintptr_t>-1)
    api.any_source = MPI.ANY_SOURCE
    return 0


cdef int fail(int code) except -1 with gil:
    from mpi4py import MPI
    raise MPI.Exception(code)


cdef void cancel(Handle request) noexcept nogil:
    cdef Status status
    if api.cancel(&request) == 0:
        api.wait(&request, &status)
