// SSE2 on x86-64, NEON on Arm.
#define VECTOR_BYTES 16
#include "int8.hpp"
#include "vectors.hpp"

engine::Kernel engine::baseline_kernel(const Reduction& reduction) { return vector_kernel(reduction); }
const engine::Quantizer engine::baseline_quantizer{quantize_blocks, dequantize_blocks};
