// The kernels that quantize to int8. A file sets VECTOR_BYTES, includes this, and is compiled for its level.
#pragma once

#include <limits>

#include "vectors.hpp"

namespace engine {
namespace {

using Ints = VectorOf<int32_t>::Type;
using Codes = VectorOf<int8_t, VECTOR_BYTES / 4>::Type;
constexpr int kLanes = VECTOR_BYTES / 4, kVectors = BLOCK_VALUES / kLanes;
constexpr int kLargestCode = 127, kInfinityCode = 127, kNanCode = -128;
constexpr int32_t kMagnitudeBits = 0x7FFFFFFF, kInfinityBits = 0x7F800000;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The bits of the largest magnitude in a block. As integers, those of a NaN are above those of an infinity.
inline int32_t largest_bits(const void* block) {
  Ints largest{};
  for (int i = 0; i < kVectors; ++i) {
    const Ints bits = load_as<Ints>(static_cast<const char*>(block) + i * VECTOR_BYTES) & kMagnitudeBits;
    largest = bits > largest ? bits : largest;
  }
  int32_t result = 0;
  for (int i = 0; i < kLanes; ++i) result = largest[i] > result ? largest[i] : result;
  return result;
}

// The scale is just below the quotient, so that the largest code times the scale cannot overflow.
inline float scale_for(float largest, int largest_code) {
  const int32_t bits = bits_as<int32_t>(largest / largest_code);
  return bits_as<float>(bits > 1 ? bits - 1 : 1);
}

inline void store_codes(char* to, Ints codes) {
#if VECTOR_BYTES == 32  // the compiler would extract each lane
  const __m128i low = _mm256_castsi256_si128((__m256i)codes), high = _mm256_extracti128_si256((__m256i)codes, 1);
  const __m128i words = _mm_packs_epi32(low, high);
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(words, words));
#else
  store_as(to, __builtin_convertvector(codes, Codes));
#endif
}

inline Floats load_codes(const char* from) {
#if VECTOR_BYTES == 32
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#elif VECTOR_BYTES == 64
  return __builtin_convertvector((Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, load_as<__m128i>(from)), Floats);
#else
  return __builtin_convertvector(__builtin_convertvector(load_as<Codes>(from), Ints), Floats);
#endif
}

// The nearest code. Adding 1.5 * 2^23 leaves no bits for a fraction. Only a denormal scale needs the limits.
template <class Reals>
Reals nearest_code(Reals values, float scale, float limit) {
  const Reals codes = (values / scale + 12582912.0f) - 12582912.0f;
  return codes > limit ? limit : codes < -limit ? -limit : codes;
}

__attribute__((cold)) void quantize_with_specials(const float* values, char* block) {
  float largest = 0;
  for (int i = 0; i < BLOCK_VALUES; ++i) {
    const float magnitude = __builtin_fabsf(load_as<float>(values + i));
    if (magnitude > largest && magnitude < kInfinity) largest = magnitude;
  }
  const float scale = scale_for(largest, kLargestCode - 1);
  store_as(block, -scale);
  for (int i = 0; i < BLOCK_VALUES; ++i) {
    const float value = load_as<float>(values + i);
    const int code = value != value        ? kNanCode
                     : value == kInfinity  ? kInfinityCode
                     : value == -kInfinity ? -kInfinityCode
                                           : static_cast<int>(nearest_code(value, scale, kLargestCode - 1));
    store_as(block + sizeof(float) + i, static_cast<int8_t>(code));
  }
}

__attribute__((cold)) void dequantize_with_specials(const char* block, float* values, bool adds) {
  const float scale = -load_as<float>(block);
  for (int i = 0; i < BLOCK_VALUES; ++i) {
    const int code = load_as<int8_t>(block + sizeof(float) + i);
    const float value = code == kNanCode                                  ? __builtin_nanf("")
                        : code == kInfinityCode || code == -kInfinityCode ? code * kInfinity
                                                                          : code * scale;
    store_as(values + i, adds ? load_as<float>(values + i) + value : value);
  }
}

// `values` are finite. A zero keeps its error for a later call, so that it stays zero.
template <bool has_errors>
void quantize_finite(const float* values, int32_t largest, float* errors, char* block) {
  const float scale = scale_for(bits_as<float>(largest), kLargestCode);
  store_as(block, largest ? scale : 0.0f);
  for (int at = 0; at < BLOCK_VALUES; at += kLanes) {
    const Floats value = load_as<Floats>(values + at);
    const Floats codes = nearest_code(value, largest ? scale : 1.0f, kLargestCode);
    store_codes(block + sizeof(float) + at, __builtin_convertvector(codes, Ints));
    if constexpr (has_errors) store_as(errors + at, load_as<Floats>(errors + at) + (value - codes * scale));
  }
}

// Errors that are larger than all of a block's new values come from a spike, such as a step that loss scaling
// skipped or that was clipped. They would drown the next gradient, so they are dropped.
inline void quantize_with_errors(const float* values, int32_t largest, float* errors, char* block) {
  constexpr int32_t kHalfOfLargestBits = 0x7EFFFFFF;  // two values up to this have a finite sum
  if (largest_bits(errors) > largest || largest > kHalfOfLargestBits) {
    std::memset(errors, 0, BLOCK_VALUES * sizeof(float));
  }
  float corrected[BLOCK_VALUES];
  for (int at = 0; at < BLOCK_VALUES; at += kLanes) {
    const Floats value = load_as<Floats>(values + at), error = load_as<Floats>(errors + at);
    store_as(corrected + at, value != 0 ? value + error : value);
    store_as(errors + at, value != 0 ? Floats{} : error);
  }
  quantize_finite<true>(corrected, largest_bits(corrected), errors, block);
}

void quantize_blocks(const float* values, float* errors, char* blocks, int64_t count) {
  for (int64_t index = 0; index < count; ++index, values += BLOCK_VALUES, blocks += BLOCK_BYTES) {
    const int32_t largest = largest_bits(values);
    if (largest >= kInfinityBits) {
      quantize_with_specials(values, blocks);
    } else if (errors && largest) {
      quantize_with_errors(values, largest, errors + index * BLOCK_VALUES, blocks);
    } else {
      quantize_finite<false>(values, largest, nullptr, blocks);
    }
  }
}

void dequantize_blocks(const char* blocks, float* values, int64_t count, bool adds) {
  for (; count; --count, values += BLOCK_VALUES, blocks += BLOCK_BYTES) {
    if (load_as<int32_t>(blocks) < 0) {
      dequantize_with_specials(blocks, values, adds);
      continue;
    }
    const float scale = load_as<float>(blocks);
    for (int at = 0; at < BLOCK_VALUES; at += kLanes) {
      const Floats value = load_codes(blocks + sizeof(float) + at) * scale;
      store_as(values + at, adds ? load_as<Floats>(values + at) + value : value);
    }
  }
}

}  // namespace
}  // namespace engine
