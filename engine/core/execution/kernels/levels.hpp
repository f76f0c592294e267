// The instruction sets that kernels are compiled for. All of them give the same bits.
#pragma once

#include "engine/backends/quantizer.hpp"
#include "engine/backends/reduction.hpp"

namespace engine {

enum Level { PORTABLE, BASELINE, AVX2, AVX512 };

// The highest level that this processor runs.
Level best_level();

// Fills in the kernels and conversions. `kernel` is null if the operation is not defined on the dtype.
void select_kernels(Level level, Reduction* reduction);

// The portable level has the baseline's.
const Quantizer* select_quantizer(Level level);
extern const Quantizer baseline_quantizer, avx2_quantizer, avx512_quantizer;

// Sets `widen` and `narrow`, for a half type.
void select_conversions(Reduction* reduction);

// Averages the operands from byte `start` to `end`, one element at a time, without refilling. The vector kernels
// call it where a sum is not finite. `dtype` is FLOAT32, FLOAT64 or BFLOAT16.
__attribute__((cold)) void average_elements(DType dtype, const Reduction& reduction, const Operands& operands,
                                            int64_t start, int64_t end);

// Each is null for what its level leaves to the portable code.
Kernel portable_kernel(const Reduction& reduction);
Kernel baseline_kernel(const Reduction& reduction);
Kernel avx2_kernel(const Reduction& reduction);
Kernel avx512_kernel(const Reduction& reduction);

}  // namespace engine
