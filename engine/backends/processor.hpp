// The copies that depend on the processor.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace engine {

// AMD's processors have a last-level cache for each group of cores, which a virtual machine does not show.
__attribute__((always_inline)) inline bool has_cache_per_core_group() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// AMD's processors find our loops' streams by themselves, and explicit prefetches only slow them down.
__attribute__((always_inline)) inline bool gains_from_prefetching() { return !has_cache_per_core_group(); }

constexpr int64_t kLine = 64, kBlock = 4 * kLine;
typedef long long Vector16 __attribute__((vector_size(16)));
typedef long long Vector32 __attribute__((vector_size(32)));

// A load that follows a non-temporal store to the same offset of another page waits for it, and tensors mostly
// start at about the same offset. Loading a whole block first makes that rare. The compiler must not reorder
// the stores: on Intel's processors, a non-temporal copy that goes to and fro between lines is several times
// slower at some offsets.
template <class Vector, bool kNonTemporal>
__attribute__((always_inline)) inline void copy_block(char* target, const char* source) {
  constexpr size_t kCount = kBlock / sizeof(Vector);
  Vector values[kCount];
#pragma GCC unroll 16
  for (size_t i = 0; i < kCount; ++i) {
    Vector value;
    std::memcpy(&value, source + i * sizeof value, sizeof value);
    values[i] = value;
  }
#pragma GCC unroll 16
  for (size_t i = 0; i < kCount; ++i) {
    const Vector value = values[i];
    std::atomic_signal_fence(std::memory_order_seq_cst);
#if defined(__x86_64__)
    if constexpr (kNonTemporal) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(target) + i, value);
      continue;
    }
#endif
    std::memcpy(target + i * sizeof value, &value, sizeof value);
  }
}

template <bool kNonTemporal>
void copy_by_lines(char* target, const char* source, int64_t bytes) {
#if defined(__x86_64__)
  if (bytes >= kBlock) {
    const int64_t head = -reinterpret_cast<uintptr_t>(target) % kLine;
    std::memcpy(target, source, head);
    target += head, source += head, bytes -= head;
    for (; bytes >= kBlock; target += kBlock, source += kBlock, bytes -= kBlock) {
      copy_block<Vector16, kNonTemporal>(target, source);
    }
  }
#endif
  std::memcpy(target, source, bytes);
}

// AMD's `rep movsb`, which memcpy uses, runs at a fraction of its speed if the target's offset in its page is
// just past the source's. That is so between a page-aligned buffer and a large block from malloc.
inline void copy_bytes(char* target, const char* source, int64_t bytes) {
  const uintptr_t distance = (uintptr_t(target) - uintptr_t(source)) % 4096;
  if (0 < distance && distance < 32 && has_cache_per_core_group()) {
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

// Three copies of one length, which two ranks make together: `shared` goes to `received`, `next` then goes to
// `shared`, and `own` goes to `kept`. One loop is faster than three, because each shared cache line moves
// between the cores only once, and the local copies run while it is on its way.
struct Swap {
  char* received;
  char* shared;
  const char* next;  // or null
  char* kept;  // or null
  const char* own;
};

// A result's lines are seldom in this core's cache, so they are asked for well before the stores.
__attribute__((always_inline)) inline void prefetch_later_block(char* target) {
#pragma GCC unroll 4
  for (int64_t line = 0; line < kBlock; line += kLine) __builtin_prefetch(target + 4 * kBlock + line, 1);
}

template <class Vector, bool kNonTemporal>
__attribute__((always_inline)) inline void swap_lines(const Swap swap, int64_t bytes) {
  const bool prefetches = !kNonTemporal && gains_from_prefetching();
  for (int64_t at = 0; at < bytes; at += kBlock) {
    if (prefetches) prefetch_later_block(swap.received + at);
    if (prefetches && swap.kept) prefetch_later_block(swap.kept + at);
    copy_block<Vector, kNonTemporal>(swap.received + at, swap.shared + at);
    if (swap.next) copy_block<Vector, false>(swap.shared + at, swap.next + at);
    if (swap.kept) copy_block<Vector, kNonTemporal>(swap.kept + at, swap.own + at);
  }
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) inline void swap_lines_with_avx2(const Swap& swap, int64_t bytes) {
  swap_lines<Vector32, false>(swap, bytes);
}
#endif

// Copies whole blocks only, and returns their bytes. Non-temporal stores, which are for the two results,
// are several times slower where a block ends within a line, so then nothing is copied.
inline int64_t swap_bytes(const Swap& swap, int64_t bytes, bool is_non_temporal) {
  bytes -= bytes % kBlock;
  if (is_non_temporal) {
    if ((uintptr_t(swap.received) | uintptr_t(swap.kept)) % kLine) return 0;
    swap_lines<Vector16, true>(swap, bytes);
    finish_non_temporal();
#if defined(__x86_64__)
  } else if (__builtin_cpu_supports("avx2")) {
    swap_lines_with_avx2(swap, bytes);
#endif
  } else {
    swap_lines<Vector16, false>(swap, bytes);
  }
  return bytes;
}

}  // namespace engine
