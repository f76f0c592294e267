// What the shared-memory back end needs to know of the processor, and its non-temporal copy.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace engine {

// These are 0 where the C library does not know them.
inline int64_t core_cache_bytes() { return sysconf(_SC_LEVEL2_CACHE_SIZE); }
inline int64_t last_cache_bytes() { return sysconf(_SC_LEVEL3_CACHE_SIZE); }

// AMD's processors have a last-level cache for each group of cores, which a virtual machine does not show.
inline bool has_cache_per_core_group() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Copies without fetching the target's cache lines, and leaves them in memory. `finish_non_temporal` must
// follow before another thread is told of the data.
inline void copy_non_temporal(char* target, const char* source, int64_t bytes) {
#if defined(__x86_64__)
  constexpr int64_t kLine = 64;
  if (bytes >= 4 * kLine) {
    const int64_t head = -reinterpret_cast<uintptr_t>(target) % kLine;
    std::memcpy(target, source, head);
    target += head, source += head, bytes -= head;
    for (; bytes >= kLine; target += kLine, source += kLine, bytes -= kLine) {
      __m128i line[4];
      for (int i = 0; i < 4; ++i) line[i] = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source) + i);
      for (int i = 0; i < 4; ++i) _mm_stream_si128(reinterpret_cast<__m128i*>(target) + i, line[i]);
    }
  }
#endif
  std::memcpy(target, source, bytes);
}

inline void finish_non_temporal() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace engine
