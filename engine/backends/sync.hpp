// Atomics and futexes on plain integers, which may lie in memory shared between processes.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdint>

namespace engine {

// These are sequentially consistent, because a sleeper and a waker each store one word and then load another,
// and at least one of them must see the other's store.
template <class T> T load(T* at) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }
template <class T> void store(T* at, T value) { __atomic_store_n(at, value, __ATOMIC_SEQ_CST); }
template <class T> T add(T* at, T value) { return __atomic_add_fetch(at, value, __ATOMIC_SEQ_CST); }
template <class T> T exchange(T* at, T value) { return __atomic_exchange_n(at, value, __ATOMIC_SEQ_CST); }
template <class T> bool replace(T* at, T expected, T value) {
  return __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

// A release store is cheaper, and is enough for a flag that no thread sleeps on.
template <class T> void release(T* at, T value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// On x86, compilers turn __builtin_prefetch for writing into one for reading unless they target a newer
// processor, so the instruction is given explicitly.
inline void prefetch_for_write(const void* at) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(at));
#else
  __builtin_prefetch(at, 1);
#endif
}

// For writing. The range need not be valid memory.
inline void prefetch_range(const void* start, size_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(start);
#pragma GCC unroll 8
  for (size_t at = 0; at < bytes - 1; at += 64) prefetch_for_write(reinterpret_cast<void*>(first + at));
  prefetch_for_write(reinterpret_cast<void*>(first + bytes - 1));
}

inline int64_t clock_ns(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}
inline int64_t monotonic_ns() { return clock_ns(CLOCK_MONOTONIC); }
// Cheaper, but only as fine as a jiffy.
inline int64_t coarse_ns() { return clock_ns(CLOCK_MONOTONIC_COARSE); }
inline int64_t wall_ns() { return clock_ns(CLOCK_REALTIME); }

// A doorbell is a futex counter that is odd while a thread may be asleep on it. A sleeper arms it, checks
// once more for work, and then waits with the ticket that arming returned. Ringing a doorbell that nobody has
// armed costs only one load.
inline uint32_t doorbell_arm(uint32_t* doorbell) { return __atomic_or_fetch(doorbell, 1u, __ATOMIC_SEQ_CST); }

// A negative time-out means no limit. Returns false if a signal interrupted the sleep.
inline bool doorbell_wait(uint32_t* doorbell, uint32_t ticket, int64_t timeout_ns) {
  timespec timeout{timeout_ns / 1000000000, timeout_ns % 1000000000};
  return syscall(SYS_futex, doorbell, FUTEX_WAIT, ticket, timeout_ns < 0 ? nullptr : &timeout) == 0 ||
         errno != EINTR;
}

inline void doorbell_ring(uint32_t* doorbell) {
  const uint32_t ticket = load(doorbell);
  if ((ticket & 1) && replace(doorbell, ticket, ticket + 1)) syscall(SYS_futex, doorbell, FUTEX_WAKE, INT_MAX);
}

}  // namespace engine
