from libc.stdint cimport int64_t

from engine.backends._interface cimport Operation
from engine.backends._quantizer cimport BLOCK_VALUES, Quantizer
from engine.backends._reduction cimport FLOAT32, FLOAT64, Reduction
from engine.backends._segment_lists cimport SegmentList


# Floating-point values that are sent as int8. Positions and lengths count blocks.
cdef struct Blocks:
    const Quantizer* quantizer
    Reduction reduction  # for the dtype, its conversions and the scale factors
    SegmentList* source
    SegmentList* target
    int64_t start  # in those two
    SegmentList* errors
    int64_t errors_start


cdef inline int64_t block_bytes(const Reduction* reduction) noexcept nogil:
    """The size of a block's values before they are quantized."""
    return BLOCK_VALUES * (4 if reduction.dtype == FLOAT32 else 8 if reduction.dtype == FLOAT64 else 2)


cdef void encode(
    Blocks* blocks, int64_t first, int64_t count, const char* addends, int addend_count, char* encoded
) noexcept nogil
cdef void decode(Blocks* blocks, int64_t first, int64_t count, const char* encoded) noexcept nogil
cdef void round_inputs(Operation* op) noexcept nogil
