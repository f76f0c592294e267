// The double's driver, apart from the names that CUDA and HIP give its functions.
#pragma once

#include <cstdlib>
#include <cstring>

#include "streams.hpp"

namespace stand_in {

using Kernel = std::function<void()> (*)(void* arguments, unsigned blocks, unsigned threads);
Kernel kernel_named(const std::string& name);

struct Event {
  int gpu;
  Point point;
  int queries = 0;
};

inline std::map<void*, size_t> allocations;
inline thread_local int capture_mode = 0, switches = 0;

inline void make_context(int gpu) { state.counts["context on " + std::to_string(gpu)] = 1; }

inline void switch_to(int gpu) {
  ++switches;
  current_gpu = gpu;
  if (gpu >= 0) make_context(gpu);
}

inline void* create_stream(bool is_urgent_and_non_blocking) {
  require(current_gpu >= 0, "a stream was made on a thread with no GPU");
  state.counts["urgent streams"] += is_urgent_and_non_blocking;
  return &state.streams.emplace_back(Stream{current_gpu});
}

inline void finish(Call& call, void* handle) {
  const Point end = end_of(stream_of(handle));
  state.progressed.wait(call, [&] { return want(end); });
}

inline void record(void* handle, void* stream) {
  Event* event = static_cast<Event*>(handle);
  require(event->gpu == stream_of(stream)->gpu, "an event was recorded on another GPU's stream");
  event->point = end_of(stream_of(stream));
  event->queries = 0;
}

// To ask again and again is to wait.
inline bool has_passed(void* handle) {
  Event* event = static_cast<Event*>(handle);
  require(capture_mode == 2, "an event was queried in a mode that would spoil a graph capture");
  const Point point = event->point;
  return ++event->queries > 2 ? want(point) : !point.stream || point.stream->finished >= point.position;
}

inline void wait_for(void* stream, void* event) {
  enqueue(stream_of(stream), [point = static_cast<Event*>(event)->point] { return want(point); });
}

// Memory is filled with rubbish before and after its life.
inline bool allocate(void** data, size_t bytes) {
  require(current_gpu >= 0, "memory was allocated on a thread with no GPU");
  if (state.counts["refused allocations"] > 0) return !state.counts["refused allocations"]--;
  if (posix_memalign(data, 256, bytes)) return false;
  std::memset(*data, 0x5A, std::min<size_t>(bytes, 1 << 20));
  allocations[*data] = bytes;
  state.counts["bytes"] += bytes;
  return true;
}

inline bool release(void* data) {
  if (!require(allocations.count(data), "memory was freed that was not allocated")) return true;
  std::memset(data, 0x3C, std::min<size_t>(allocations[data], 1 << 20));
  asm volatile("" ::: "memory");  // or the compiler drops that
  state.counts["bytes"] -= allocations[data];
  allocations.erase(data);
  std::free(data);
  return true;
}

inline void release_on(void* stream, void* data) {
  enqueue(stream_of(stream), [=] { return release(data); });
}

inline void copy(void* stream, void* target, const void* source, size_t bytes) {
  enqueue(stream_of(stream), [=] { return std::memcpy(target, source, bytes), true; });
}

inline void launch(void* kernel, unsigned blocks, unsigned threads, void* stream, void** arguments) {
  require(blocks > 0, "a kernel was launched with no blocks");
  ++state.counts["launches"];
  enqueue(stream_of(stream),
          [run = reinterpret_cast<Kernel>(kernel)(arguments[0], blocks, threads)] { return run(), true; });
}

}  // namespace stand_in
