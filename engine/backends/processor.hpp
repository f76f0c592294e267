// The copies that depend on the processor.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace engine {

// AMD's processors have a last-level cache for each group of cores, which a virtual machine does not show.
inline bool has_cache_per_core_group() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

template <bool kNonTemporal>
void copy_by_lines(char* target, const char* source, int64_t bytes) {
#if defined(__x86_64__)
  constexpr int64_t kLine = 64;
  if (bytes >= 4 * kLine) {
    const int64_t head = -reinterpret_cast<uintptr_t>(target) % kLine;
    std::memcpy(target, source, head);
    target += head, source += head, bytes -= head;
    for (; bytes >= kLine; target += kLine, source += kLine, bytes -= kLine) {
      __m128i line[4];
      auto* out = reinterpret_cast<__m128i*>(target);
      for (int i = 0; i < 4; ++i) line[i] = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source) + i);
      for (int i = 0; i < 4; ++i) {
        kNonTemporal ? _mm_stream_si128(out + i, line[i]) : _mm_store_si128(out + i, line[i]);
      }
    }
  }
#endif
  std::memcpy(target, source, bytes);
}

// AMD's `rep movsb`, which memcpy uses, runs at a fraction of its speed if the target's offset in its page is
// just past the source's. That is so between a page-aligned buffer and a large block from malloc.
inline void copy_bytes(char* target, const char* source, int64_t bytes) {
  const uintptr_t distance = (uintptr_t(target) - uintptr_t(source)) % 4096;
  if (0 < distance && distance < 32) {
    copy_by_lines<false>(target, source, bytes);
  } else {
    std::memcpy(target, source, bytes);
  }
}

// Copies without fetching the target's cache lines, and leaves them in memory. `finish_non_temporal` must
// follow before another thread is told of the data.
inline void copy_non_temporal(char* target, const char* source, int64_t bytes) {
  copy_by_lines<true>(target, source, bytes);
}

inline void finish_non_temporal() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace engine
