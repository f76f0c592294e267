"""Choosing a reduction kernel for this processor."""

from libcpp.vector cimport vector

from engine.backends._reduction cimport ADASUM, AVERAGE, FLOAT16, Operands, apply_reduction


cdef extern from "engine/core/execution/kernels/levels.hpp" namespace "engine" nogil:
    enum Level:
        pass
    Level best_level()
    void select_kernels(Level level, Reduction* reduction)
    const Quantizer* select_quantizer(Level level)


# In the order of the C++ enumerations.
REDUCIBLE_DTYPES = (
    "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
)
DTYPES = REDUCIBLE_DTYPES + tuple(
    f"float8_{each}" for each in "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu".split()
)
OPS = ("Average", "Sum", "Adasum", "Min", "Max", "Product")
LEVELS = ("portable", "baseline", "avx2", "avx512")[:<int>best_level() + 1]  # that run here


cdef Reduction make_reduction(
    int level, DType dtype, ReduceOp op, double prescale, double postscale, int ranks
) noexcept nogil:
    """Its kernel is NULL if the operation is not defined on the dtype."""
    cdef int divisor = ranks if op == AVERAGE else 1
    cdef Reduction reduction = Reduction(dtype, op, prescale, postscale, divisor, NULL, NULL, NULL, NULL)
    select_kernels(<Level>level, &reduction)
    return reduction


cdef const Quantizer* quantizer_for(int level) noexcept nogil:
    return select_quantizer(<Level>level)


cdef bint can_reduce(DType dtype, ReduceOp op, double prescale, double postscale) noexcept nogil:
    if op == ADASUM:
        return FLOAT16 <= dtype <= FLOAT64
    if FLOAT16 <= dtype <= FLOAT64:
        return True
    # The rank count is any above 1, so that a program is refused at every size or at none.
    return make_reduction(0, dtype, op, prescale, postscale, 2).kernel != NULL


def run_kernel(
    str level, str dtype, int op, double prescale, double postscale, list sources, bytes refill=None
):
    """Reduce `sources`, bytearrays of one length, and overwrite the last from `refill`. For tests."""
    cdef Reduction reduction = make_reduction(
        LEVELS.index(level), <DType><int>DTYPES.index(dtype), <ReduceOp>op, prescale, postscale, len(sources)
    )
    if reduction.kernel == NULL:
        raise ValueError(f"{OPS[op]} is not defined on {dtype}")
    cdef bytearray source, target = bytearray(len(sources[0]))
    cdef vector[const char*] pointers
    for source in sources:
        pointers.push_back(source)
    cdef Operands operands = Operands(target, pointers.data(), len(sources), len(target), NULL, NULL)
    if refill is not None:
        operands.spent = <char*>pointers.back()
        operands.refill = refill
    apply_reduction(reduction, operands)
    return target
