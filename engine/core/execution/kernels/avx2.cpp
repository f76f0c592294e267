// AVX2 with F16C.
#define VECTOR_BYTES 32
#include "int8.hpp"
#include "vectors.hpp"

engine::Kernel engine::avx2_kernel(const Reduction& reduction) { return vector_kernel(reduction); }
const engine::Quantizer engine::avx2_quantizer{quantize_blocks, dequantize_blocks};
