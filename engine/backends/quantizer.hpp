// Quantization to int8. The core chooses the kernels, and a back end only applies them.
//
// A block is a float32 scale followed by 128 codes, and a code stands for itself times the scale. A block with
// an infinity or a NaN has a scale with the sign bit set, and reserves three codes for those.
#pragma once

#include "engine/backends/reduction.hpp"

namespace engine {

enum { BLOCK_VALUES = 128, BLOCK_BYTES = sizeof(float) + BLOCK_VALUES };

// Both work on `count` whole blocks. Nothing needs to be aligned.
struct Quantizer {
  // Unless `errors` is null, it holds what earlier calls have rounded away. That is added to the values, and
  // replaced by what this call rounds away.
  void (*quantize)(const float* values, float* errors, char* blocks, int64_t count);
  // Sets the values to those of the blocks, or adds those.
  void (*dequantize)(const char* blocks, float* values, int64_t count, bool adds);
};

inline void quantize(const Quantizer* kernels, const float* values, float* errors, char* blocks, int64_t count) {
  in_default_mode([&] { kernels->quantize(values, errors, blocks, count); });
}

inline void dequantize(const Quantizer* kernels, const char* blocks, float* values, int64_t count, bool adds) {
  in_default_mode([&] { kernels->dequantize(blocks, values, count, adds); });
}

}  // namespace engine
