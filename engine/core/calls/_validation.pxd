from libc.stdint cimport int64_t
from libcpp.string cimport string
from libcpp.vector cimport vector

from engine.backends._reduction cimport DType
from engine.core.negotiation._signature cimport Head


cdef int check_name(const char* name, size_t length, string* why) except -1 nogil
cdef int check_op(const Head* head, string* why) except -1 nogil
cdef int check_factors(const Head* head, string* why) except -1 nogil
cdef int check_root(int64_t root, const vector[int]& ranks, string* why) except -1 nogil
cdef int check_owner(int64_t owner, int size, string* why) except -1 nogil
cdef int check_tensor(const Head* head, DType dtype, int ndim, string* why) except -1 nogil
cdef int split_rows(
    int64_t rows, const vector[int64_t]* splits, int size, vector[int64_t]* shares, string* why
) except -1 nogil
cdef str unknown_op(op)
cdef str unknown_root(root, ranks)
