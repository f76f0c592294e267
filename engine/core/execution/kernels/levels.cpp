#include "arithmetic.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace engine {

Level best_level() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return AVX512;
  }
  unsigned eax, ebx, ecx, edx;
  if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C)) {
    return AVX2;
  }
#endif
  return BASELINE;
}

static Kernel select_kernel(Level level, const Reduction& reduction) {
  Kernel kernel = nullptr;
  if (level == BASELINE) kernel = baseline_kernel(reduction);
#if defined(__x86_64__)
  if (level == AVX2) kernel = avx2_kernel(reduction);
  if (level == AVX512) kernel = avx512_kernel(reduction);
#endif
  return kernel ? kernel : portable_kernel(reduction);
}

const Quantizer* select_quantizer([[maybe_unused]] Level level) {
#if defined(__x86_64__)
  if (level == AVX2) return &avx2_quantizer;
  if (level == AVX512) return &avx512_quantizer;
#endif
  return &baseline_quantizer;
}

void select_kernels(Level level, Reduction* reduction) {
  reduction->kernel = reduction->partial_kernel = select_kernel(level, *reduction);
  reduction->widen = reduction->narrow = nullptr;
  if (reduction->dtype == FLOAT16 || reduction->dtype == BFLOAT16) {
    Reduction wide = *reduction;
    wide.dtype = FLOAT32;
    reduction->partial_kernel = select_kernel(level, wide);
    select_conversions(reduction);
  } else if (reduction->dtype < FLOAT16 && is_scaled(*reduction)) {
    reduction->partial_kernel = nullptr;
  }
}

}  // namespace engine
