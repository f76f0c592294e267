from libc.stdint cimport int64_t


cdef extern from "engine/backends/quantizer.hpp" namespace "engine" nogil:
    enum:
        BLOCK_VALUES, BLOCK_BYTES

    struct Quantizer:
        pass

    void quantize(const Quantizer* kernels, const float* values, float* errors, char* blocks, int64_t count)
    void dequantize(const Quantizer* kernels, const char* blocks, float* values, int64_t count, bint adds)


cdef enum:
    WIDEST_BLOCK = 1024  # the bytes of a block's values in float64, and so whole blocks in any dtype


cdef inline int64_t in_whole_blocks(int64_t bytes) noexcept nogil:
    return (bytes + WIDEST_BLOCK - 1) // WIDEST_BLOCK * WIDEST_BLOCK
