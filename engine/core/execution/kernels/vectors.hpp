// The vector kernels. A file sets VECTOR_BYTES, includes this, and is compiled for its level.
#pragma once

#include <type_traits>

#include "arithmetic.hpp"
#include "engine/backends/processor.hpp"

#if VECTOR_BYTES > 16
#include <immintrin.h>
#endif

namespace engine {
namespace {

template <class T, int bytes = VECTOR_BYTES>
struct VectorOf {
  typedef T Type __attribute__((vector_size(bytes)));
};
using Floats = VectorOf<float>::Type;
using Words = VectorOf<uint32_t>::Type;
using Halves = VectorOf<uint16_t, VECTOR_BYTES / 2>::Type;

// A finite value less itself has no bit set.
template <class Reals>
bool are_finite(Reals values) {
#if VECTOR_BYTES == 64
  return !_mm512_test_epi32_mask((__m512i)(values - values), (__m512i)(values - values));
#elif VECTOR_BYTES == 32
  return _mm256_testz_si256((__m256i)(values - values), (__m256i)(values - values));
#else
  const auto bits = (VectorOf<uint64_t>::Type)(values - values);
  return !(bits[0] | bits[1]);
#endif
}

// Lanes say how a vector of a dtype is widened to the type that accumulates it, and narrowed back.
template <class Real>
struct FloatLanes : Scaling<Real> {
  static constexpr DType kDType = sizeof(Real) == 4 ? FLOAT32 : FLOAT64;
  using Stored = typename VectorOf<Real>::Type;
  using Scaling<Real>::Scaling;
  Stored widen(Stored value) const { return this->before(value); }
  Stored narrow(Stored total) const { return this->after(total); }
};

struct Float16Lanes : Scaling<float> {
  using Stored = Halves;
  using Scaling::Scaling;
#if VECTOR_BYTES == 64
  Floats widen(Stored value) const { return before<Floats>(_mm512_maskz_cvtph_ps(0xFFFF, (__m256i)value)); }
  Stored narrow(Floats total) const {
    return (Stored)_mm512_maskz_cvtps_ph(0xFFFF, after(total), _MM_FROUND_TO_NEAREST_INT);
  }
#elif VECTOR_BYTES == 32
  Floats widen(Stored value) const { return before<Floats>(_mm256_cvtph_ps((__m128i)value)); }
  Stored narrow(Floats total) const { return (Stored)_mm256_cvtps_ph(after(total), _MM_FROUND_TO_NEAREST_INT); }
#else
  Floats widen(Stored value) const {
    return before(widen_float16<Floats>(__builtin_convertvector(value, Words)));
  }
  Stored narrow(Floats total) const {
    return __builtin_convertvector(round_to_float16<Words>(after(total)), Stored);
  }
#endif
};

// A word holds two bfloat16. Masking and shifting separates them more cheaply than converting.
struct BFloat16Lanes : Scaling<float> {
  static constexpr DType kDType = BFLOAT16;
  using Stored = Words;
  struct Pair { Floats low, high; };
  using Scaling::Scaling;
  Pair widen(Stored value) const {
    return {before((Floats)(value << 16)), before((Floats)(value & 0xFFFF0000))};
  }
  Stored narrow(Pair total) const {
    return round_to_bfloat16((Words)after(total.low)) | round_to_bfloat16((Words)after(total.high)) << 16;
  }
};

template <ReduceOp op>
BFloat16Lanes::Pair combine(BFloat16Lanes::Pair a, BFloat16Lanes::Pair b) {
  return {combine<op>(a.low, b.low), combine<op>(a.high, b.high)};
}

inline bool are_finite(BFloat16Lanes::Pair pair) { return are_finite((pair.low - pair.low) + pair.high); }

template <class Int>
struct IntegerLanes {
  using Stored = typename VectorOf<Int>::Type;
  explicit IntegerLanes(const Reduction&) {}
  Stored widen(Stored value) const { return value; }
  Stored narrow(Stored total) const { return total; }
};

// The average of integers of up to 32 bits. Doubles hold their sum exactly.
template <class Int>
struct AverageLanes {
  using Doubles = VectorOf<double>::Type;
  using Stored = typename VectorOf<Int, VECTOR_BYTES / 8 * sizeof(Int)>::Type;
  using Words = typename VectorOf<std::conditional_t<(sizeof(Int) < 4), int32_t, Int>, VECTOR_BYTES / 2>::Type;
  explicit AverageLanes(const Reduction& reduction) : divisor(reduction.divisor) {}
  Doubles widen(Stored value) const {
    return __builtin_convertvector(__builtin_convertvector(value, Words), Doubles);
  }
  Stored narrow(Doubles total) const {
    return __builtin_convertvector(__builtin_convertvector(total / divisor, Words), Stored);
  }
  double divisor;
};

struct BoolLanes : IntegerLanes<uint8_t> {
  using IntegerLanes::IntegerLanes;
  Stored widen(Stored value) const { return (Stored)(value != 0) & 1; }
};

// With `op` AVERAGE, a vector whose sum is not finite is left to `average_elements`.
template <class Lanes, ReduceOp op>
struct Vectorised {
  using Stored = typename Lanes::Stored;
  static constexpr int64_t kStep = sizeof(Stored), kLeastHalved = 16384;
  static constexpr bool kHasScaling =
      std::is_base_of_v<Scaling<float>, Lanes> || std::is_base_of_v<Scaling<double>, Lanes>;

  // What the kernel was called with. The loops use a copy, which stores to the target cannot change.
  struct Call {
    const Reduction& reduction;
    const Operands& operands;
  };
  struct Sources { const char *first, *second; };

  // The loop that two ranks spend their time in. `end` is whole lines. Where prefetching helps, so does going
  // through both halves of a long range at once, which keeps more lines on their way.
  template <bool kRefills>
  __attribute__((always_inline)) static void reduce_two(const Call call, const Lanes lanes,
                                                        const Operands operands, int64_t end) {
    if (end == 0) return;  // there may be only one source
    const Sources sources{operands.sources[0], operands.sources[1]};
    const bool prefetches = gains_from_prefetching();
    const int64_t half = prefetches && end >= kLeastHalved ? end / (2 * kLine) * kLine : 0;
    for (int64_t line = 0; line < half; line += kLine) {
      reduce_line<kRefills>(call, lanes, operands, sources, line, 512);
      reduce_line<kRefills>(call, lanes, operands, sources, half + line, 512);
    }
    for (int64_t line = 2 * half; line < end; line += kLine) {
      reduce_line<kRefills>(call, lanes, operands, sources, line, prefetches ? 1024 : 0);
    }
  }

  // The peer's lines are asked for that many bytes `ahead`, with intent to write, and so is the next chunk of
  // the tensor, which comes from main memory.
  template <bool kRefills>
  __attribute__((always_inline)) static void reduce_line(const Call call, const Lanes& lanes,
                                                         const Operands& operands, const Sources sources,
                                                         int64_t line, int64_t ahead) {
    if (ahead) {
      if (kRefills || operands.spent) __builtin_prefetch(operands.spent + line + ahead, 1);
      if (kRefills) __builtin_prefetch(operands.refill + line + 2 * ahead, 0, 2);
      __builtin_prefetch(operands.target + line + ahead, 1);
    }
#pragma GCC unroll 2
    for (int64_t within = 0; within < kLine; within += kStep) {
      const int64_t at = line + within;
      const Stored next = kRefills ? load_as<Stored>(operands.refill + at) : Stored{};
      store(call, lanes, operands.target, at, kStep, pair(lanes, sources.first + at, sources.second + at));
      if (kRefills) store_as(operands.spent + at, next);
    }
  }

  __attribute__((always_inline)) static auto pair(const Lanes& lanes, const char* first, const char* second) {
    return combine<op>(lanes.widen(load_as<Stored>(first)), lanes.widen(load_as<Stored>(second)));
  }

  // `bytes` is a constant where these are inlined into a loop, and less than a vector for the tail.
  template <class Total>
  __attribute__((always_inline)) static void store(const Call call, const Lanes& lanes, char* target,
                                                   int64_t at, size_t bytes, Total total) {
    if constexpr (op == AVERAGE) {
      if (__builtin_expect(!are_finite(total), false)) {
        return average_elements(Lanes::kDType, call.reduction, call.operands, at, at + bytes);
      }
    }
    const Stored value = lanes.narrow(total);
    std::memcpy(target + at, &value, bytes);
  }

  __attribute__((always_inline)) static void reduce_one(const Call call, const Lanes& lanes,
                                                        const Operands& operands, int64_t at, size_t bytes) {
    Stored value{};
    std::memcpy(&value, operands.sources[0] + at, bytes);
    auto total = lanes.widen(value);
    for (int i = 1; i < operands.count; ++i) {
      std::memcpy(&value, operands.sources[i] + at, bytes);
      total = combine<op>(total, lanes.widen(value));
    }
    store(call, lanes, operands.target, at, bytes, total);
  }

  __attribute__((always_inline)) static void reduce_all(const Call call, const Lanes lanes) {
    const Operands operands = call.operands;
    const int64_t lines_end = operands.count == 2 ? operands.bytes / kLine * kLine : 0;
    const int64_t end = operands.bytes / kStep * kStep;
    if (operands.refill) {
      reduce_two<true>(call, lanes, operands, lines_end);
    } else {
      reduce_two<false>(call, lanes, operands, lines_end);
    }
    for (int64_t at = lines_end; at < end; at += kStep) reduce_one(call, lanes, operands, at, kStep);
    if (end < operands.bytes) reduce_one(call, lanes, operands, end, operands.bytes - end);
    if (operands.refill && lines_end < operands.bytes) {
      std::memcpy(operands.spent + lines_end, operands.refill + lines_end, operands.bytes - lines_end);
    }
  }

  // A plain sum or average gets loops in which the scaling's flags are constants, and so need no branches.
  static void run(const Reduction& reduction, const Operands& operands) {
    const Call call{reduction, operands};
    Lanes lanes(reduction);
    if constexpr ((op == SUM || op == AVERAGE) && kHasScaling) {
      if (!lanes.scales_inputs && !lanes.scales_result && lanes.inverse_is_exact) {
        lanes.scales_inputs = lanes.scales_result = lanes.divides = false;
        if (reduction.divisor == 1) return reduce_all(call, lanes);
        lanes.divides = lanes.inverse_is_exact = true;
        return reduce_all(call, lanes);
      }
    }
    reduce_all(call, lanes);
  }
};

// For the types whose sums can overflow the type that accumulates them.
template <class Lanes>
Kernel float_kernel(const Reduction& reduction) {
  return reduction.op == AVERAGE ? Vectorised<Lanes, AVERAGE>::run : for_op<Vectorised, Lanes>(reduction.op);
}

// Sums and products have the same bits whatever the sign, and only unsigned ones may wrap round.
template <class Int>
Kernel integer_kernel(const Reduction& reduction) {
  using Unsigned = IntegerLanes<std::make_unsigned_t<Int>>;
  if constexpr (sizeof(Int) < 8) {
    if (reduction.divisor != 1 && reduction.prescale == 1 && reduction.postscale == 1) {
      return Vectorised<AverageLanes<Int>, SUM>::run;
    }
  }
  if (is_scaled(reduction)) return nullptr;
  if (reduction.op == MIN) return Vectorised<IntegerLanes<Int>, MIN>::run;
  if (reduction.op == MAX) return Vectorised<IntegerLanes<Int>, MAX>::run;
  return for_op<Vectorised, Unsigned>(reduction.op);
}

Kernel vector_kernel(const Reduction& reduction) {
  const ReduceOp op = reduction.op;
  const bool adds = op == SUM || op == AVERAGE;
  switch (reduction.dtype) {
    case BOOL:
      if (is_scaled(reduction)) return nullptr;
      if (op == SUM || op == MAX) return Vectorised<BoolLanes, MAX>::run;
      return op == MIN || op == PRODUCT ? Vectorised<BoolLanes, MIN>::run : nullptr;
    case INT8: return integer_kernel<int8_t>(reduction);
    case UINT8: return integer_kernel<uint8_t>(reduction);
    case INT16: return integer_kernel<int16_t>(reduction);
    case UINT16: return integer_kernel<uint16_t>(reduction);
    case INT32: return integer_kernel<int32_t>(reduction);
    case UINT32: return integer_kernel<uint32_t>(reduction);
    case INT64: return integer_kernel<int64_t>(reduction);
    case UINT64: return integer_kernel<uint64_t>(reduction);
    case FLOAT16: return for_op<Vectorised, Float16Lanes>(op);
    case BFLOAT16: return float_kernel<BFloat16Lanes>(reduction);
    case FLOAT32: return float_kernel<FloatLanes<float>>(reduction);
    case FLOAT64: return float_kernel<FloatLanes<double>>(reduction);
    case COMPLEX64: return adds ? float_kernel<FloatLanes<float>>(reduction) : nullptr;
    case COMPLEX128: return adds ? float_kernel<FloatLanes<double>>(reduction) : nullptr;
    default: return nullptr;
  }
}

}  // namespace
}  // namespace engine
