// The description of a reduction. The core chooses the kernel, and a back end only applies it.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace engine {

enum DType {
  BOOL, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64,
  FLOAT16, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128,
  FLOAT8, LAST_FLOAT8 = FLOAT8 + 7,  // DLPack's eight formats, which can be copied but not reduced
};

// The values are Horovod's.
enum ReduceOp { AVERAGE, SUM, ADASUM, MIN, MAX, PRODUCT };

struct Reduction;

// One call of a kernel: `count` sources of `bytes` each, combined in order into `target`.
// Nothing needs to be aligned, and `target` may be one of the sources.
struct Operands {
  char* target;
  const char* const* sources;
  int count;
  int64_t bytes;
  // These are optional, and need exactly two sources, of which `spent` is one. As it is read, `spent` is
  // overwritten from `refill`, so a shared cache line moves between cores once and carries data in each
  // direction. If `refill` is null, the lines of `spent` are only prefetched for writing, because the next
  // operation will write them.
  char* spent;
  const char* refill;
};

using Kernel = void (*)(const Reduction&, const Operands&);
using Conversion = void (*)(const char* source, char* target, int64_t count);

// The result is postscale * op(prescale * source, ...) / divisor.
struct Reduction {
  DType dtype;
  ReduceOp op;
  double prescale;
  double postscale;
  int divisor;
  Kernel kernel;
  // The kernel for a reduction in stages, which takes partial results and any scale factors. It is null if
  // partial results would not fit the dtype. For half types it works in float32, with `widen` before it and
  // `narrow` after it.
  Kernel partial_kernel;
  Conversion widen;
  Conversion narrow;
};

// Returns the least power of two that is not below `count`. If that many values are each divided by it, their
// sum cannot overflow, and the division is exact except for values very close to zero.
inline int headroom_for(int count) { return count > 1 ? 1 << (32 - __builtin_clz(count - 1)) : 1; }

// Runs a kernel under the default floating-point mode. Frameworks let users flush denormals on
// one thread, and the bits must not depend on which thread of which rank did the work.
template <class Work>
inline void in_default_mode(Work work) {
#if defined(__x86_64__)
  constexpr unsigned kModeBits = 0xE040;  // flush to zero, rounding, denormals are zero
  const unsigned mode = _mm_getcsr();
  if (mode & kModeBits) _mm_setcsr(mode & ~kModeBits);
  work();
  if (mode & kModeBits) _mm_setcsr(mode);
#elif defined(__aarch64__)
  constexpr uint64_t kModeBits = 0x1C00000;  // flush to zero, rounding
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  if (mode & kModeBits) asm volatile("msr fpcr, %0" : : "r"(mode & ~kModeBits) : "memory");
  work();
  if (mode & kModeBits) asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
#else
  work();
#endif
}

inline void apply_reduction(const Reduction& reduction, const Operands& operands) {
  in_default_mode([&] { reduction.kernel(reduction, operands); });
}

}  // namespace engine
