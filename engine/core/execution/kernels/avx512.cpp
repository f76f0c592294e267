// AVX-512 F, BW, DQ and VL.
#define VECTOR_BYTES 64
#include "int8.hpp"
#include "vectors.hpp"

engine::Kernel engine::avx512_kernel(const Reduction& reduction) { return vector_kernel(reduction); }
const engine::Quantizer engine::avx512_quantizer{quantize_blocks, dequantize_blocks};
