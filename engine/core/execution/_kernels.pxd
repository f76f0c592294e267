from libc.stdint cimport int64_t

from engine.backends._quantizer cimport Quantizer
from engine.backends._reduction cimport (
    BOOL, COMPLEX128, COMPLEX64, FLOAT32, FLOAT64, FLOAT8, INT32, INT64, INT8, UINT32, UINT64, UINT8, DType,
    ReduceOp, Reduction,
)


cdef inline int64_t itemsize_of(DType dtype) noexcept nogil:
    if dtype in (FLOAT32, INT32, UINT32):
        return 4
    if dtype in (FLOAT64, INT64, UINT64, COMPLEX64):
        return 8
    if dtype in (BOOL, INT8, UINT8) or dtype >= FLOAT8:
        return 1
    return 16 if dtype == COMPLEX128 else 2


cdef Reduction make_reduction(
    int level, DType dtype, ReduceOp op, double prescale, double postscale, int ranks
) noexcept nogil
cdef const Quantizer* quantizer_for(int level) noexcept nogil
cdef bint can_reduce(DType dtype, ReduceOp op, double prescale, double postscale) noexcept nogil
